"""A blocking BLS call lends an array from `pb_utils.empty`, and the model gets it back whole."""

import numpy as np
import pytest

from core.cases import LARGE, run, used, write_cases
from support import wait_until, write_model

CALLERS = f"""
def filled(value):
    array = pb_utils.empty({LARGE}, np.float32)
    array[:] = value
    return array

def call(case, array, model="callee", **options):
    inputs = [pb_utils.Tensor("x", array)]
    return pb_utils.InferenceRequest(case, inputs=inputs, requested_output_names=[],
                                     model_name=model, **options)

def output(response, name="x"):
    assert not response.has_error(), response.error().message()
    return pb_utils.get_output_tensor_by_name(response, name).as_numpy()

def blocking(request):
    array = filled(1)
    return answer(here=place(array), there=output(call("locate", array).exec()))

def sliced(request):
    part = filled(1)[{LARGE} // 4 :][: {LARGE} // 4]
    return answer(here=place(part), there=output(call("locate", part).exec()))

def decoupled(request):
    array = filled(1)
    [response] = call("locate", array).exec(decoupled=True)
    return answer(here=place(array), there=output(response))

def reuse(request):
    array = filled(1)
    case = tensor(request).as_numpy().item().decode()
    first = call(case, array).exec()
    after_call = array.copy()
    array[:] = 2
    kept = call("kept", array).exec()
    return answer(first=output(first), after_call=after_call, kept=output(kept))

def through(request):
    array = filled(1)
    model, case, gate = tensor(request).as_numpy().item().decode().split()
    there = output(call(case + " " + gate, array, model).exec())
    array[:] = 2
    open(gate, "w").close()
    return answer(here=place(array), there=there)

def sequence(request):
    array = filled(1)
    call("remember", array, "stateful", correlation_id=1, flags=1).exec()
    array[:] = 2
    last = call("remember", array, "stateful", correlation_id=1, flags=2).exec()
    return answer(y=output(last, "y"))
"""
PLACE = """
def place(array):
    "The file and the offset at which an array is mapped, which are the same in every process."
    for line in open("/proc/self/maps"):
        span, _, offset, _, inode = line.split()[:5]
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= array.ctypes.data < end:
            return [int(inode), int(offset, 16) + array.ctypes.data - start]
"""
CALLEES = """
last = []

def locate(request):
    return answer(x=place(tensor(request).as_numpy(copy=False)))

def pass_on(request):
    last[:] = [tensor(request)]
    return forward(request)

def view(request):
    last[:] = [tensor(request)]
    return answer(x=tensor(request).as_numpy(copy=False))

def scribble(request):
    last[:] = [pb_utils.Tensor("x", tensor(request).as_numpy().copy())]
    tensor(request).as_numpy()[:] = 9
    return pb_utils.InferenceResponse(last)

def kept(request):
    return answer(x=last.pop().as_numpy())

def remember(request):
    before = tensor(request, "before").as_numpy()
    return answer(y=before, state=tensor(request).as_numpy(copy=False))
"""
# Each passes its input on to `late`, which reads it only once the first caller has changed it.
RELAYS = """
import asyncio, os, threading, time

def onward(request, case):
    return pb_utils.InferenceRequest(case, inputs=request.inputs(), requested_output_names=[],
                                     model_name="late" if case != "locate" else "callee")

def arrived(gate):
    while not os.path.exists(gate + ".reached"):
        time.sleep(0.002)
    return [pb_utils.InferenceResponse([pb_utils.Tensor("x", np.zeros(2))])]

def start(request):
    case, gate = request.request_id().split()
    return case, gate, onward(request, gate)
"""
PLAIN_RELAY = """
def execute(requests):
    case, gate, call = start(requests[0])
    if case == "waited":
        return [onward(requests[0], "locate").exec()]
    if case == "thread":
        threading.Thread(target=call.exec).start()
    if case == "sender":
        sender = requests[0].get_response_sender()
        threading.Thread(target=lambda: sender.send(*arrived(gate), flags=1)).start()
        call.exec()
        return None
    return arrived(gate)
"""
ASYNC_RELAY = """
tasks = []

class TritonPythonModel:
    async def execute(self, requests):
        _, gate, call = start(requests[0])
        tasks.append(asyncio.ensure_future(call.async_exec()))
        return await asyncio.to_thread(arrived, gate)
"""
LATE = """
import os, time

def execute(requests):
    gate = requests[0].request_id()
    open(gate + ".reached", "w").close()
    while not os.path.exists(gate):
        time.sleep(0.002)
    np.save(gate + ".part.npy", requests[0].inputs()[0].as_numpy())
    os.rename(gate + ".part.npy", gate + ".npy")
    return [pb_utils.InferenceResponse([])]
"""
STATE = """sequence_batching { max_sequence_idle_microseconds: 60000000
    state { input_name: "before" output_name: "state" data_type: TYPE_FP32 dims: -1 } }"""


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, open_module_runtime):
    root = tmp_path_factory.mktemp("models")
    write_cases(root, PLACE + CALLERS)
    write_cases(root, PLACE + CALLEES, "callee")
    write_cases(root, CALLEES, "stateful", STATE)
    write_model(root, "relay", RELAYS + PLAIN_RELAY)
    write_model(root, "async_relay", RELAYS + ASYNC_RELAY)
    write_model(root, "late", LATE)
    return open_module_runtime(root)


@pytest.mark.parametrize(
    ("case", "is_lent"), [("blocking", True), ("sliced", True), ("decoupled", False)]
)
def test_only_a_call_that_the_model_waits_out_gets_its_very_memory(runtime, case, is_lent):
    result = run(runtime, case)
    assert np.array_equal(result["here"], result["there"]) == is_lent


@pytest.mark.parametrize("case", ["pass_on", "view", "scribble"])
def test_the_model_may_write_to_its_array_once_the_call_has_returned(runtime, case):
    result = run(runtime, "reuse", x=case)
    assert {name: set(values) for name, values in result.items()} == {
        "first": {1},
        "after_call": {1},
        "kept": {1},
    }
    del result
    wait_until(lambda: used(runtime) == 0)


def test_a_callees_state_is_not_the_models_array(runtime):
    assert set(run(runtime, "sequence")["y"]) == {1}


def test_a_callee_that_waits_for_its_own_call_passes_the_memory_on(runtime, tmp_path):
    result = run(runtime, "through", x=f"relay waited {tmp_path / 'gate'}")
    assert np.array_equal(result["here"], result["there"])


@pytest.mark.parametrize("lender", ["model", "program"])
@pytest.mark.parametrize(
    ("model", "case"),
    [("relay", "thread"), ("relay", "sender"), ("async_relay", "task")],
)
def test_a_call_that_outlasts_the_answer_does_not_see_the_lenders_next_values(
    runtime, tmp_path, lender, model, case
):
    gate = tmp_path / "gate"
    if lender == "model":
        run(runtime, "through", x=f"{model} {case} {gate}")
    else:
        array = runtime.empty(LARGE, np.float32)
        array[:] = 1
        runtime.infer(model, {"x": array}, request_id=f"{case} {gate}")
        array[:] = 2
        gate.touch()
    wait_until(gate.with_suffix(".npy").exists)
    assert set(np.load(gate.with_suffix(".npy"))) == {1}
