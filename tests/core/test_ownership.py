"""Who may write what, what is copied, and how long an array lives."""

import gc
import os
import signal

import numpy as np
import pytest

from core.cases import LARGE, MIB, SMALL, pid_of, run, used, write_cases
from pb_runtime import InferenceError
from support import wait_until, write_model

pytestmark = pytest.mark.usefixtures("collector_off")

CASES = """
kept = {}

def place(array):
    address = array.ctypes.data
    for line in open("/proc/self/maps"):
        span, _, _, _, inode, *name = line.split()
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= address < end and "memfd" in "".join(name):
            return [int(inode), address - start]
    return [0, 0]

def scribble(request):
    x = tensor(request).as_numpy()
    x += 1
    return answer(x=x, place=place(x), same=x is tensor(request).as_numpy())

def peek(request):
    x = tensor(request).as_numpy(copy=False)
    return answer(x=x, place=place(x), writable=x.flags.writeable)

def fill(request):
    y = pb_utils.empty(tensor(request).shape(), np.float32)
    y[:] = 7
    return answer(x=y, place=place(y))

def twice(request):
    x = tensor(request).as_numpy()
    return answer(a=x, b=x)

def keep_array(request):
    kept["x"] = x = tensor(request).as_numpy()
    return answer(x=x)

def keep_slice(request):
    x = tensor(request).as_numpy()
    kept["x"] = x[:][::1]
    return answer(x=x)

def keep_dlpack(request):
    kept["x"] = np.from_dlpack(tensor(request))
    return forward(request)

def keep_tensor(request):
    kept["x"] = tensor(request)
    return forward(request)

def keep_heap(request):
    kept["x"] = tensor(request).as_numpy().copy()
    return answer(x=kept["x"])

def keep_empty(request):
    kept["x"] = y = pb_utils.empty(tensor(request).shape(), np.float32)
    y[:] = tensor(request).as_numpy()
    return answer(x=y)

def give_up(request):
    x = kept.pop("x")
    x = x.as_numpy() if isinstance(x, pb_utils.Tensor) else x
    response = answer(x=x.copy())
    if x.flags.writeable:
        x[:] = -1
    return response

def fail(request):
    x = tensor(request).as_numpy()
    raise ValueError(x.shape)
"""

each_size = pytest.mark.parametrize("size", [SMALL, LARGE])
ON_THE_HEAP = [0, 0]


def place(array):
    """The shared file and the offset in it where an array lies: the same in every process."""
    address = array.ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, _, _, inode, *name = line.split()
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end and "memfd" in "".join(name):
                return [int(inode), address - start]
    return ON_THE_HEAP


def ones(runtime, size, home="heap"):
    if home == "result":
        return run(runtime, "forward", x=np.ones(size, np.float32))["x"]
    x = (np.empty if home == "heap" else runtime.empty)(size, np.float32)
    x[:] = 1
    return x


def churn(runtime):
    """Overwrite whatever memory is free."""
    return [run(runtime, "copy", x=np.full(LARGE, 99, np.float32)) for _ in range(4)]


@each_size
@pytest.mark.parametrize("home", ["heap", "arena", "result"])
def test_a_model_may_write_to_its_input_unseen_by_the_caller(runtime, home, size):
    x = ones(runtime, size, home)
    result = run(runtime, "scribble", x=x)
    assert (x == 1).all() and (result["x"] == 2).all()
    assert result["same"]


def test_an_input_that_nobody_else_holds_is_viewed_and_moved_back(runtime):
    result = run(runtime, "scribble", x=ones(runtime, LARGE))
    assert place(result["x"]) == result["place"].tolist() != ON_THE_HEAP


def test_runtime_empty_reaches_the_model_as_a_read_only_view(runtime):
    x = ones(runtime, LARGE, "arena")
    result = run(runtime, "peek", x=x)
    assert result["place"].tolist() == place(x) == place(result["x"]) != ON_THE_HEAP
    assert not result["writable"]


def test_a_tensor_passed_on_untouched_travels_by_handle(runtime):
    x = ones(runtime, LARGE, "arena")
    assert np.shares_memory(run(runtime, "forward", x=x)["x"], x)


def test_pb_utils_empty_reaches_the_caller_without_a_copy(runtime):
    result = run(runtime, "fill", x=ones(runtime, LARGE))
    assert place(result["x"]) == result["place"].tolist() != ON_THE_HEAP
    assert (result["x"] == 7).all()


@each_size
@pytest.mark.parametrize("home", ["heap", "arena", "result"])
@pytest.mark.parametrize("what", ["array", "slice", "dlpack", "tensor", "heap", "empty"])
def test_what_a_model_keeps_is_private_to_it(runtime, what, home, size):
    x = ones(runtime, size, home)
    result = run(runtime, f"keep_{what}", x=x)["x"]
    assert (result == 1).all()
    x[:] = result[:] = 5
    churn(runtime)
    assert (run(runtime, "give_up")["x"] == 1).all()
    assert (result == 5).all() and (x == 5).all()


@each_size
@pytest.mark.parametrize("case", ["forward", "peek"])
def test_a_result_sent_back_in_does_not_alias_the_next_one(runtime, case, size):
    x = ones(runtime, size, "result")
    run(runtime, case, x=x)["x"][:] = 5
    assert (x == 1).all()


@each_size
def test_two_outputs_of_one_array_are_independent(runtime, size):
    result = run(runtime, "twice", x=ones(runtime, size))
    result["a"][:] = 5
    assert (result["b"] == 1).all()


def test_an_input_is_taken_when_the_call_starts(runtime, gate):
    blocker = runtime.stream("cases", **gate.call)
    x = ones(runtime, LARGE)
    queued = runtime.stream("cases", {"x": x})
    x[:] = 5
    gate.open()
    assert (next(queued)["x"] == 1).all()
    assert len(list(blocker)) == 1


@each_size
@pytest.mark.parametrize("maker", ["np", "pb_utils"])
def test_a_streamed_buffer_is_copied_at_each_send(tmp_path, open_runtime, maker, size):
    source = f"""
    def execute(requests):
        sender, buffer = requests[0].get_response_sender(), {maker}.empty({size}, np.float32)
        for value in range(3):
            buffer[:] = value
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", buffer)]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    write_model(tmp_path, "m", source, "model_transaction_policy { decoupled: true }")
    parts = list(open_runtime(tmp_path).stream("m", {}))
    assert [np.unique(part["y"]).tolist() for part in parts] == [[0], [1], [2]]


@pytest.mark.parametrize("view", [lambda x: x[5:][::2], memoryview, np.from_dlpack])
def test_any_view_keeps_its_block(runtime, view):
    kept = view(ones(runtime, LARGE, "result"))
    churn(runtime)
    assert (np.asarray(kept) == 1).all()


def test_every_block_returns_without_a_garbage_collection(runtime):
    gc.collect()
    wait_until(lambda: used(runtime) == 0)
    for home in ("heap", "arena", "result"):
        for case in ("forward", "copy", "scribble", "peek", "fill", "twice", "keep_tensor"):
            run(runtime, case, x=ones(runtime, LARGE, home))
        run(runtime, "give_up")
        try:
            run(runtime, "fail", x=ones(runtime, LARGE, home))
        except InferenceError as error:
            assert "ValueError" in error.message
    assert used(runtime) == 0


def test_arrays_outlive_growth_restart_unload_and_close(tmp_path, open_runtime):
    write_cases(tmp_path, CASES)
    runtime = open_runtime(tmp_path)
    arrays = [ones(runtime, size, home) for size in (SMALL, LARGE) for home in ("arena", "result")]
    arrays.append(run(runtime, "copy", x=ones(runtime, LARGE))["x"])

    grown = runtime.empty(65 * MIB, np.uint8)
    grown[-1] = 3
    assert place(grown)[0] != place(arrays[-1])[0]
    assert run(runtime, "copy", x=grown[-1:])["x"] == 3
    os.kill(pid_of(runtime), signal.SIGKILL)
    wait_until(lambda: runtime.status()["models"]["cases"]["restarts"])
    churn(runtime)
    runtime.unload("cases")
    runtime.close()
    gc.collect()

    for array in arrays:
        array += 1
        assert (array == 2).all()


def test_an_array_of_one_runtime_can_be_sent_to_another(runtime, tmp_path, open_runtime):
    other = open_runtime(write_cases(tmp_path))
    x = ones(runtime, LARGE, "arena")
    result = run(other, "forward", x=x)["x"]
    assert (result == 1).all() and not np.shares_memory(result, x)


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [(-1, "f4", ValueError), (1.5, "f4", TypeError), (1, "O", TypeError)],
)
def test_empty_refuses_what_the_arena_cannot_hold(runtime, shape, dtype, error):
    with pytest.raises(error):
        runtime.empty(shape, dtype)
