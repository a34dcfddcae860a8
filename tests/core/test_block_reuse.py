"""Large blocks are reused and moved, and the arena needs no room for more than that."""

import numpy as np
import pytest

from core.cases import MIB, run, used, write_cases
from pb_runtime import Runtime
from support import write_model

NEGATE = """
def execute(requests):
    x = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", -x)])]
"""


def test_an_input_and_its_output_need_not_fit_the_arena_together(tmp_path):
    write_model(tmp_path, "negate", NEGATE)
    x = np.arange(10 * MIB // 4, dtype=np.int32)
    with Runtime(tmp_path, arena_limit=16 * MIB) as runtime:
        assert np.array_equal(runtime.infer("negate", {"X": x})["Y"], -x)


SCRIBBLE = """
def execute(requests):
    x = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()
    x += 1
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
"""


def test_a_large_private_copy_leaves_the_callers_array_alone(tmp_path):
    write_model(tmp_path, "scribble", SCRIBBLE)
    with Runtime(tmp_path) as runtime:
        x = runtime.empty(5 * MIB, np.uint8)
        x[:] = 1
        first, second = (runtime.infer("scribble", {"X": x})["Y"] for _ in range(2))
        assert [np.unique(each).tolist() for each in (x, first, second)] == [[1], [2], [2]]
        assert not np.shares_memory(first, second)


KEEP_A_SUM = """
def execute(requests):
    x = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()
    x += 1
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x.sum(keepdims=True))])]
"""


def test_a_private_copy_needs_no_room_in_the_arena(tmp_path):
    write_model(tmp_path, "total", KEEP_A_SUM)
    with Runtime(tmp_path, arena_limit=8 * MIB) as runtime:
        x = runtime.empty(5 * MIB, np.uint8)
        x[:] = 1
        assert runtime.infer("total", {"X": x})["Y"].tolist() == [10 * MIB]
        assert x.max() == 1


CROP = """
def crop(request):
    return answer(x=tensor(request).as_numpy()[:20_000])

def crop_a_view(request):
    return answer(x=tensor(request).as_numpy(copy=False)[-20_000:])

def crop_its_own(request):
    y = pb_utils.empty(4 << 20, np.uint8)
    y[:] = 1
    return answer(x=y[100:20_100])
"""


@pytest.mark.parametrize("case", ["crop", "crop_a_view", "crop_its_own"])
def test_a_small_slice_does_not_pin_its_large_block(tmp_path, open_runtime, case):
    runtime, kept = open_runtime(write_cases(tmp_path, CROP)), []
    for make in (np.empty, runtime.empty) * 3:
        x = make(4 * MIB, np.uint8)
        x[:] = 1
        kept.append(run(runtime, case, x=x)["x"])
    del x
    assert all(crop.sum() == 20_000 for crop in kept)
    assert used(runtime) == len(kept) * 32 * 1024
