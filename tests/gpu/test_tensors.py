"""Device tensors between a caller and its models, and who may write to them."""

import asyncio
import ctypes
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from pb_runtime import InferenceError, to_numpy

X = np.arange(12, dtype=np.float32).reshape(4, 3)
TYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16]


def address(array):
    return array.__cuda_array_interface__["data"][0]


def only_interface(array):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


@pytest.fixture
def shared(runtime, xp):
    """An array that reaches a model by handle, with its values still on their way."""
    array = runtime.empty(X.shape, X.dtype, device=0)
    xp.put(xp.wrap(array), X)
    return array


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_arrives_and_comes_back(run, device, xp, dtype):
    y = run("tail", xp.array(X.astype(dtype)))["Y"]
    assert (y.shape, y.dtype) == ((3, 3), np.dtype(dtype))
    assert device.get(y).tobytes() == X[1:].astype(dtype).tobytes()


@pytest.mark.parametrize("shape", [(), (0, 3), (1 << 20,)])
def test_scalars_empty_and_large_tensors_arrive(run, device, xp, shape):
    x, y = np.full(shape, 7, np.int32), np.full(shape, 8, np.int32)
    for do in ("add", "own"):
        np.testing.assert_array_equal(device.get(run(do, xp.array(x))["Y"]), y, strict=True)


@pytest.mark.parametrize("offer", [only_interface, lambda array: array.__dlpack__()])
def test_an_input_may_be_an_array_interface_or_a_capsule(run, device, xp, offer):
    assert np.array_equal(device.get(run("add", offer(xp.array(X)))["Y"]), X + 1)


@pytest.mark.parametrize("offer", [only_interface, lambda array: array])
@pytest.mark.parametrize("cut", [lambda a: a.T, lambda a: a[::2], lambda a: a[:, 1:]])
def test_a_strided_input_is_gathered(run, device, xp, offer, cut):
    assert np.array_equal(device.get(run("add", offer(cut(xp.array(X))))["Y"]), cut(X) + 1)
    seen = run("describe", offer(cut(xp.array(X))), "cpu_inputs").parameters
    assert seen["values"] == str(cut(X).tolist())


def test_what_no_tensor_can_hold_is_refused_by_name(run, xp):
    with pytest.raises(InferenceError, match=r"input 'X'.*complex64") as caught:
        run("add", xp.array(X.astype(np.complex64)))
    assert caught.value.code == "INVALID_ARG"
    with pytest.raises(InferenceError, match="no GPU holds"):
        run("add", SimpleNamespace(__cuda_array_interface__=X.__array_interface__))


def test_a_model_sees_a_device_tensor_as_in_triton(run, xp):
    assert run("describe", xp.array(X)).parameters == {
        "is_cpu": False,
        "device": "(2, 0)",
        "repr": "Tensor('X', FP32, [4, 3])",
        "values": str(X.tolist()),
    }
    with pytest.raises(InferenceError, match="stored in GPU and cannot be converted to NumPy"):
        run("as_numpy", xp.array(X))


def test_a_strided_output_is_packed(run, device, xp):
    assert np.array_equal(device.get(run("strided", xp.array(X))["Y"]), X[::2])


@pytest.mark.parametrize("size", [3, 100_000])
def test_inputs_come_on_the_cpu_unless_the_config_says_otherwise(run, xp, size):
    x = np.arange(size, dtype=np.int32)
    assert np.array_equal(run("as_numpy", xp.array(x), "cpu_inputs")["Y"], x)
    through_bls = run("call", xp.array(x), "caller", callee="cpu_inputs", there="as_numpy")
    assert np.array_equal(through_bls["Y"], x)


def test_a_response_may_mix_cpu_and_device_tensors(run, device):
    result = run("mixed", X)
    assert np.array_equal(result["CPU"], np.arange(10_000))
    assert np.array_equal(device.get(result["Y"]), X + 1)
    assert np.array_equal(device.get(result["Z"]), X + 1)
    assert np.array_equal(device.get(run("capsule", X)["Y"]), X + 1)


def test_a_result_offers_both_protocols_and_no_way_to_a_crash(run, device, xp):
    y = run("own", X)["Y"]
    assert np.array_equal(xp.get(xp.wrap_interface(y)), X + 1)
    assert repr(y) == "DeviceArray(FP32, [4, 3], device=0)"
    copy = xp.wrap(y.__dlpack__(copy=True))
    assert address(copy) != address(y)
    assert np.array_equal(xp.get(copy), X + 1)
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        assert np.array_equal(np.from_dlpack(y, device="cpu"), X + 1)
    with pytest.raises(TypeError, match="on GPU 0"):
        np.asarray(y)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(y)


@pytest.mark.parametrize("dtype", ["f4", "i8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 3), (1 << 16,)])
def test_to_numpy_copies_a_device_tensor_in_a_model_and_in_a_caller(run, xp, dtype, shape):
    x = np.full(shape, 7, dtype)
    result = run("to_numpy", xp.array(x))
    assert to_numpy(result["Y"]) is result["Y"]
    assert result["Y"].tobytes() == np.full(shape, 8, dtype).tobytes()
    copy = to_numpy(result["X"])
    assert (copy.shape, copy.dtype, copy.tobytes()) == (shape, x.dtype, x.tobytes())
    copy[...] = 0
    assert to_numpy(result["X"]).tobytes() == x.tobytes()


def test_to_numpy_waits_for_the_device_and_allocates_nothing_there(run, device, shared):
    assert np.array_equal(to_numpy(shared), X)
    with device.failing("malloc", "stub") as allocation:
        result = run("to_numpy", shared)
    assert allocation["failed"] is None
    assert np.array_equal(result["Y"], X + 1) and address(result["X"]) == address(shared)


def test_to_numpy_reads_a_bls_result_and_a_cpu_tensor(run):
    seen = run("call_and_read", X, "caller").parameters
    assert seen == {"is_cpu": False, "values": str((X + 1).tolist())}
    assert np.array_equal(run("to_numpy", X)["Y"], X + 1)


def test_to_numpy_says_why_it_fails(run, device, xp):
    result, x = run("own", X), xp.array(X)
    with pytest.raises(TypeError, match="one array of a result, not Result"):
        to_numpy(result)
    with pytest.raises(TypeError, match=r"a pb_utils\.Tensor, not NoneType"):
        pb_utils.to_numpy(None)
    with device.failing("memcpy"), pytest.raises(InferenceError, match="cannot copy 48 bytes"):
        to_numpy(result["Y"])
    failure = "TritonModelException: cannot copy 48 bytes"
    with device.failing("memcpy", "stub"), pytest.raises(InferenceError, match=failure):
        run("to_numpy", x)


@pytest.mark.parametrize("do", ["untouched", "read_only"])
def test_an_empty_array_travels_by_handle_both_ways(run, device, xp, shared, do):
    with device.failing("memcpy") as copy:
        y = run(do, shared)["Y"]
        part = run(do, xp.wrap(shared)[2:])["Y"]
    assert copy["failed"] is None
    assert (address(y), address(part)) == (address(shared), address(shared) + 24)
    assert np.array_equal(device.get(y), X)


def test_a_model_sees_what_the_caller_had_only_started_to_write(run, shared):
    assert run("describe", shared).parameters["values"] == str(X.tolist())


def test_an_input_changed_in_place_moves_without_a_copy(run, device, xp):
    with device.failing("memcpy", "stub") as copy:
        y = run("add", xp.array(X))["Y"]
    assert copy["failed"] is None
    assert np.array_equal(device.get(y), X + 1)


def test_a_models_writes_do_not_reach_the_callers_array(run, device, xp, shared):
    for x in (shared, xp.array(X), run("untouched", xp.array(X))["Y"]):
        assert np.array_equal(device.get(run("add", x)["Y"]), X + 1)
        assert np.array_equal(xp.get(xp.wrap_interface(x)), X)


def test_an_output_that_the_model_keeps_is_copied(run, device, xp):
    y = run("keep_array", xp.array(X))["Y"]
    assert np.array_equal(device.get(run("add_to_kept", X)["Y"]), X + 1)
    assert np.array_equal(device.get(y), X)


def test_an_input_that_the_model_keeps_does_not_follow_the_callers_array(run, device, xp, shared):
    run("keep_tensor", shared)
    xp.put(xp.wrap(shared), X * 0)
    device.get(shared)
    assert np.array_equal(device.get(run("add_to_kept", X)["Y"]), X + 1)


def test_a_models_pending_kernel_does_not_reach_a_reused_block(runtime, run, device, xp):
    device.drop_slabs(runtime, "gpu", "caller")
    whole_slab = np.zeros(64 << 20, np.uint8)
    run("scribble", xp.array(whole_slab))
    y = run("untouched", xp.array(X), "caller")["Y"]
    run("own", X)  # the model's device finishes its work
    assert np.array_equal(device.get(y), X)


def test_a_callers_pending_kernel_does_not_reach_a_reused_block(runtime, run, device, xp):
    device.drop_slabs(runtime, "gpu", "caller")
    whole_slab = runtime.empty(64 << 20, np.uint8, device=0)
    xp.add(xp.wrap(whole_slab)[:64], 100)
    start = address(whole_slab)
    del whole_slab
    y = run("own", X)["Y"]
    assert address(y) == start
    assert np.array_equal(device.get(y), X + 1)


def test_each_response_of_a_stream_has_the_values_at_its_send(runtime, device):
    parts = [result["Y"] for result in runtime.stream("stream", {})]
    assert [device.get(part)[0] for part in parts] == [1, 2, 3]


def test_bls_keeps_tensors_on_the_device(run, device, xp, shared):
    x = xp.array(X)
    with device.failing("memcpy", "host", skip=1) as second_copy:
        y = run("call", x, "caller")["Y"]
    assert second_copy["failed"] is None
    assert np.array_equal(device.get(y), X + 1)
    assert np.array_equal(device.get(run("call_with_own", X, "caller")["Y"]), X + 2)
    assert address(run("call", shared, "caller", there="untouched")["Y"]) == address(shared)
    seen = run("call_stream", X, "caller").parameters["seen"]
    assert seen == "[(False, 1), (False, 2), (False, 3)]"


@pytest.mark.parametrize(
    ("there", "prefer", "is_cpu"),
    [("own", "", False), ("own", "CPU", True), ("as_numpy", "", True), ("as_numpy", "GPU", False)],
)
def test_bls_outputs_go_to_the_preferred_memory(run, there, prefer, is_cpu):
    seen = run("call", X, "caller", there=there, prefer=prefer, report=True).parameters
    assert seen["is_cpu"] is is_cpu
    assert seen["values"] == str((X + (there == "own")).tolist())


def test_tensors_keep_their_gpu(run, device, xp):
    device.require_two()
    for y in (run("add", xp.array(X, 1))["Y"], run("own", X, device=1)["Y"]):
        assert y.__dlpack_device__() == (2, 1)
        assert np.array_equal(device.get(y), X + 1)
    seen = run("call", X, "caller", there="own", prefer="GPU", device=1, report=True).parameters
    assert (seen["device"], seen["values"]) == ("(2, 1)", str((X + 1).tolist()))
    assert device.driver.cupy.cuda.runtime.getDevice() == 0


def test_a_call_leaves_its_thread_without_a_context(run, device, xp):
    """One made on GPU 0 by accident would take hundreds of MiB there, for each process."""

    def context_after_a_call(x):
        run("add", x)
        context = ctypes.c_void_p(1)
        assert device.driver.libcuda().cuCtxGetCurrent(ctypes.pointer(context)) == 0
        return context.value

    x = run("own", X, device=device.driver.count() - 1)["Y"]
    with ThreadPoolExecutor(1) as pool:
        for given in (x, only_interface(x)):
            assert pool.submit(context_after_a_call, given).result() is None


def test_a_thread_can_run_a_kernel_after_its_first_was_ours(run, device):
    if os.environ.get("PB_TEST_GPU") != "real":
        pytest.skip("needs a real GPU")
    cupy = device.driver.cupy
    x = cupy.zeros((2, 3), np.float32)

    def call_and_add():
        run("add", x.T)
        cupy.add(x, 1, out=x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(call_and_add).result()
    assert (x.get() == 1).all()


def test_empty_names_a_gpu_that_is_not_there(runtime):
    for ordinal in (-1, 99):
        with pytest.raises(InferenceError, match=f"there is no GPU {ordinal}"):
            runtime.empty(3, device=ordinal)


def test_threads_and_tasks_each_get_their_own_answers(runtime, run, device, xp):
    def ask(number):
        return device.get(run("add", xp.array([number]))["Y"])[0]

    async def ask_all():
        calls = [runtime.ainfer("gpu", {"X": xp.array([number])}) for number in range(8)]
        return [device.get(result["Y"])[0] for result in await asyncio.gather(*calls)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(40))) == list(range(1, 41))
    assert asyncio.run(ask_all()) == list(range(1, 9))
