"""A failure of the stub's own code ends it and says why, and a model's reaches the log."""

import logging

import pytest

from api.puppets import COUNTER, DECOUPLED, PATIENCE, fails, x
from pb_runtime import StubCrashed
from support import wait_until, write_model

pytestmark = pytest.mark.usefixtures("collector_off")

# It breaks the function of ours that the request's id names, and then makes a BLS call.
SABOTEUR = """
import pb_stub.execution, pb_stub.bls

def broken(*arguments):
    raise ZeroDivisionError("our own bug")

def call(request):
    owner, _, method = request.request_id().partition(".")
    if method:
        setattr(getattr(pb_stub.bls, owner, pb_stub.execution.Execution), method, broken)
    return pb_utils.InferenceRequest("", 0, request.inputs(), ["Y"], "counter")
"""
PLAIN = "def execute(requests): return [next(call(requests[0]).exec(True))]"
ASYNC = "async def execute(requests): return [next(await call(requests[0]).async_exec(True))]"

# The profile hook makes the reading thread pause between its steps, as on a busy machine.
OVERLAPPING = """
import asyncio, threading, time

def pause(frame, event, _):
    if event == "call" and frame.f_globals.get("__name__") == "contextlib":
        time.sleep(0.0005)

threading.setprofile(pause)

async def count(request):
    call = pb_utils.InferenceRequest("", 0, request.inputs(), ["Y"], "counter")
    return sum(len(part.output_tensors()) for part in await call.async_exec(decoupled=True))

async def execute(requests):
    counts = await asyncio.gather(*(count(requests[0]) for _ in range(30)))
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array(counts))])]
"""
RAISES = """
def execute(requests):
    raise ValueError("bad batch")
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("own_failures")


@pytest.fixture(scope="module")
def runtime(root, open_module_runtime):
    write_model(root, "counter", COUNTER, DECOUPLED)
    write_model(root, "plain", SABOTEUR + PLAIN)
    write_model(root, "async", SABOTEUR + ASYNC)
    write_model(root, "overlapping", OVERLAPPING)
    write_model(root, "raises", RAISES)
    return open_module_runtime(root)


@pytest.mark.parametrize("model", ["plain", "async"])
@pytest.mark.parametrize("function", ["BlsCall.file", "Execution.finish"])
def test_an_exception_in_our_code_ends_the_stub_and_says_why(runtime, model, function):
    with pytest.raises(StubCrashed) as caught:
        runtime.infer(model, x(1, 1), request_id=function, timeout=PATIENCE)
    assert "the runtime's own code raised ZeroDivisionError: our own bug" in caught.value.message
    assert "in broken" in caught.value.traceback
    assert runtime.infer(model, x(1, 1), timeout=PATIENCE)["Y"].tolist() == [0]


def test_overlapping_async_streams_all_end(runtime):
    for _ in range(5):
        assert runtime.infer("overlapping", x(5, 1), timeout=PATIENCE)["Y"].tolist() == [5] * 30


def test_an_exception_in_execute_reaches_the_log_with_its_traceback(runtime, caplog):
    with fails("bad batch"):
        runtime.infer("raises", {})
    ((name, level, text),) = wait_until(
        lambda: [record for record in caplog.record_tuples if "bad batch" in record[2]]
    )
    assert (name, level) == ("pb_runtime.model.raises", logging.ERROR)
    assert 'model.py", line 5, in execute' in text


def test_a_failed_load_reaches_the_log_with_its_traceback(runtime, root, caplog):
    write_model(root, "broken", RAISES + "def initialize(args): open('no weights')")
    with fails("no weights"):
        runtime.load("broken")
    (text,) = wait_until(lambda: [text for text in caplog.messages if "no weights" in text])
    assert text.startswith("failed to load 'broken'") and "line 6, in initialize" in text
