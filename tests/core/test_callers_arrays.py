"""An array from `runtime.empty` is shared with nobody but the call that it was given to."""

import numpy as np
import pytest

from core.cases import LARGE, write_cases

CASES = """
def swap(requests):
    return [forward(request) for request in reversed(requests)]

def swap_views(requests):
    return [answer(x=tensor(request).as_numpy(copy=False)) for request in reversed(requests)]

def swap_by_bls(requests):
    calls = [pb_utils.InferenceRequest("", 0, r.inputs(), ["x"], "cases") for r in requests]
    return [call.exec() for call in reversed(calls)]

def remember(request):
    kept = tensor(request, "before").as_numpy()
    return answer(y=kept, state=tensor(request).as_numpy(copy=False))
"""
PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 20000000 }"
STATE = """sequence_batching { max_sequence_idle_microseconds: 60000000
    state { input_name: "before" output_name: "state" data_type: TYPE_FP32 dims: -1 } }"""


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, open_module_runtime):
    root = tmp_path_factory.mktemp("models")
    write_cases(root)
    batchwise = "def execute(requests): return globals()[requests[0].request_id()](requests)"
    write_cases(root, CASES + batchwise, "pairs", PAIRS)
    write_cases(root, CASES, "stateful", STATE)
    return open_module_runtime(root)


@pytest.mark.parametrize("case", ["swap", "swap_views", "swap_by_bls"])
@pytest.mark.parametrize("is_one_pool", [False, True])
def test_a_result_never_aliases_another_callers_array(runtime, case, is_one_pool):
    pool = runtime.empty((2, 1, LARGE), np.float32)
    mine, yours = pool if is_one_pool else [runtime.empty((1, LARGE), np.float32) for _ in "ab"]
    mine[:], yours[:] = 1, 2
    calls = [runtime.stream("pairs", {"x": x}, request_id=case) for x in (mine, yours)]
    first = next(calls[0])["x"]
    mine[:] = 5  # my call has ended, and yours has not been read yet
    second = next(calls[1])["x"]
    yours[:] = 5
    assert (first == 2).all() and (second == 1).all()


def test_a_sequences_state_never_aliases_the_callers_array(runtime):
    x = runtime.empty(LARGE, np.float32)
    call = {"request_id": "remember", "sequence_id": 1}
    x[:] = 1
    runtime.infer("stateful", {"x": x}, sequence_start=True, **call)
    x[:] = 2
    assert (runtime.infer("stateful", {"x": x}, sequence_end=True, **call)["y"] == 1).all()
