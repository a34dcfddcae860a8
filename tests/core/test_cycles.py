"""No failure leaves a reference cycle that pins a block. A collection may never come."""

import gc

import numpy as np
import pytest

from core.cases import LARGE, MIB, run, used, write_cases
from pb_runtime import InferenceError, StubCrashed
from support import wait_until, write_model

pytestmark = pytest.mark.usefixtures("collector_off")

ARENA_LIMIT = 16 * MIB
CASES = """
import gc
from contextlib import suppress

gc.collect = lambda generation=2: 0  # a stub collects when the arena is full

def collects(request):
    return answer(x=gc.isenabled())

def too_large():
    return pb_utils.Tensor("y", np.zeros(32 << 20, np.uint8))

def call(request, model, *more, **options):
    return pb_utils.InferenceRequest(
        model_name=model, inputs=[tensor(request), *more], requested_output_names=[], **options
    ).exec()

def raises(request):
    x = tensor(request).as_numpy()
    raise ValueError(x[0])

def raises_anew(request):
    try:
        raises(request)
    except ValueError as error:
        raise pb_utils.TritonModelException("anew") from error

def returns_nonsense(request):
    return tensor(request)

def returns_too_much(request):
    return pb_utils.InferenceResponse([tensor(request), too_large()])

def sends_too_much(request):
    request.get_response_sender().send(returns_too_much(request), flags=1)

def sends_twice(request):
    sender = request.get_response_sender()
    sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("first")), flags=1)
    with suppress(pb_utils.TritonModelException):
        sender.send(forward(request))

def asks_for_too_much(request):
    pb_utils.empty(32 << 20, np.uint8)

def calls_nobody(request):
    return call(request, "absent")

def calls_with_too_much(request):
    return call(request, "other", too_large())

def calls_one_that_raises(request):
    return call(request, "other", request_id="raises")

def loads_nobody(request):
    pb_utils.load_model("absent")

def crashes(request):
    os._exit(1)
"""
FAILURES = [
    "raises",
    "raises_anew",
    "returns_nonsense",
    "returns_too_much",
    "sends_too_much",
    "sends_twice",
    "asks_for_too_much",
    "calls_nobody",
    "calls_with_too_much",
    "calls_one_that_raises",
    "loads_nobody",
]


@pytest.fixture(scope="module")
def runtime(collector_off, tmp_path_factory, open_module_runtime):
    root = tmp_path_factory.mktemp("models")
    for name in ("cases", "other"):
        write_cases(root, CASES, name)
    return open_module_runtime(root, arena_limit=ARENA_LIMIT)


@pytest.fixture(autouse=True)
def every_block_returns(runtime, monkeypatch):
    def nothing_is_used():
        for model in ("cases", "other"):  # releases ride on a stub's next doorbell
            runtime.infer(model, {})
        return used(runtime) == 0

    gc.collect()
    monkeypatch.setattr(gc, "collect", lambda generation=2: 0)
    yield
    wait_until(nothing_is_used, 5)


def fail_holding_a_block(runtime, action, kind=InferenceError):
    """A cycle through the error's traceback would keep this frame, and so the array."""
    x = runtime.empty(LARGE, np.float32)
    with pytest.raises(kind):
        action(x)


def test_the_collector_is_off_on_both_sides(runtime):
    assert not gc.isenabled() and not run(runtime, "collects")["x"]


@pytest.mark.parametrize("case", FAILURES)
def test_a_request_that_fails_pins_nothing(runtime, case):
    fail_holding_a_block(runtime, lambda x: run(runtime, case, x=x))
    fail_holding_a_block(runtime, lambda x: run(runtime, case, x=x.copy()))
    fail_holding_a_block(
        runtime, lambda x: list(runtime.stream("cases", {"x": x}, request_id=case))
    )


def test_a_request_that_is_refused_pins_nothing(runtime):
    for other in (np.zeros(32 * MIB, np.uint8), np.zeros(1, complex)):
        fail_holding_a_block(runtime, lambda x, y=other: run(runtime, "forward", x=x, y=y))
    fail_holding_a_block(runtime, lambda x: runtime.infer("absent", {"x": x}))


def test_a_request_that_times_out_pins_nothing(runtime, gate):
    def hold(x):
        runtime.infer("cases", gate.call["inputs"] | {"x": x}, request_id="hold", timeout=0.05)

    fail_holding_a_block(runtime, hold)
    gate.open()


def test_a_crash_pins_nothing(runtime):
    fail_holding_a_block(runtime, lambda x: run(runtime, "crashes", x=x), StubCrashed)


def test_a_load_that_fails_pins_nothing(tmp_path, open_runtime):
    runtime = open_runtime(write_cases(tmp_path).parent)
    sample = f'{{ key: "x" value {{ data_type: TYPE_FP32 dims: {LARGE} zero_data: true }} }}'
    config = f"""
        input {{ name: "x" data_type: TYPE_FP32 dims: -1 }}
        model_warmup {{ name: "sample" inputs {sample} }}
    """
    write_model(tmp_path, "cold", "def execute(requests): 1 / 0", config)
    write_model(tmp_path, "broken", "1 / 0")
    for model in ("cold", "broken", "absent"):
        fail_holding_a_block(runtime, lambda x, name=model: runtime.load(name))
        wait_until(lambda: used(runtime) == 0, 5)
