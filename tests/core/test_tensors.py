"""Every type and every memory layout arrives with the right values, both ways."""

import ml_dtypes
import numpy as np
import pytest

from core.cases import LARGE, SMALL, run
from pb_runtime import InferenceError
from triton_python_backend_utils import Tensor

CASES = """
def transposed(request):
    return answer(x=tensor(request).as_numpy().T)

def big_endian(request):
    return answer(x=tensor(request).as_numpy().astype(">f4"))

def broadcast(request):
    x = tensor(request).as_numpy()
    return answer(x=np.broadcast_to(x[0], x.shape))

def tail(request):
    return answer(x=tensor(request).as_numpy()[1:])

def read_only_tail(request):
    return answer(x=tensor(request).as_numpy(copy=False)[1:])
"""

DTYPES = [*"?BHIQbhiqefd", ml_dtypes.bfloat16]
LAYOUTS = {
    "empty": lambda x: x[:0],
    "empty inner axis": lambda x: x[:, :0],
    "empty at the end": lambda x: x[len(x) :],
    "0-d": lambda x: x[1, 1, ...],
    "offset": lambda x: x[1:],
    "strided": lambda x: x[:, ::2],
    "reversed": lambda x: x[::-1],
    "transposed": lambda x: x.T,
    "broadcast": lambda x: np.broadcast_to(x[1], x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "reinterpreted": lambda x: x.view(">u4"),
    "unaligned": lambda x: x.reshape(-1).view("u1")[1:-3].view("i4"),
}
each_size = pytest.mark.parametrize("size", [SMALL, LARGE])


def grid(size):
    return np.arange(size, dtype=np.float32).reshape(4, -1)


def check_both_ways(runtime, x, expected):
    for case in ("forward", "copy"):
        np.testing.assert_array_equal(run(runtime, case, x=x)["x"], expected, strict=True)


@each_size
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_each_type_arrives(runtime, dtype, size):
    x = (np.arange(size) % 101).astype(dtype)
    check_both_ways(runtime, x, x)


@each_size
@pytest.mark.parametrize("home", ["heap", "arena"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_an_input_arrives(runtime, layout, home, size):
    whole = (np.empty if home == "heap" else runtime.empty)((4, size // 4), np.float32)
    whole[:] = grid(size)
    x = LAYOUTS[layout](whole)
    check_both_ways(runtime, x, x.astype(x.dtype.newbyteorder("=")))


@each_size
@pytest.mark.parametrize(
    ("case", "expect"),
    [
        ("transposed", LAYOUTS["transposed"]),
        ("big_endian", np.asarray),
        ("broadcast", lambda x: np.broadcast_to(x[0], x.shape)),
        ("tail", LAYOUTS["offset"]),
        ("read_only_tail", LAYOUTS["offset"]),
    ],
)
def test_each_layout_of_an_output_arrives(runtime, case, expect, size):
    result = run(runtime, case, x=grid(size))
    np.testing.assert_array_equal(result["x"], expect(grid(size)), strict=True)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.array([[b"a\0", b""], [b"\xff", b"b"]], object), [[b"a\0", b""], [b"\xff", b"b"]]),
        (np.array(["né", "日本"]), ["né".encode(), "日本".encode()]),
        (np.array(["né"], ">U2"), ["né".encode()]),
        (np.array([b"ab", b"c"]), [b"ab", b"c"]),
        (np.array([["a", "b"], ["c", "d"]], object).T, [[b"a", b"c"], [b"b", b"d"]]),
        (np.empty((2, 0), object), [[], []]),
        ("alone", b"alone"),
        ([b"z" * 100_000, b"\0"], [b"z" * 100_000, b"\0"]),
    ],
    ids=["bytes", "text", "big-endian", "fixed width", "transposed", "empty", "0-d", "large"],
)
def test_strings_arrive_as_bytes(runtime, x, expected):
    check_both_ways(runtime, x, np.array(expected, object))


def test_sizes_around_every_boundary_arrive(runtime):
    values = np.random.default_rng(0).integers(0, 256, (1 << 18) + 1, np.uint8)
    for size in ((1 << bits) + step for bits in range(5, 19) for step in (-1, 0, 1)):
        check_both_ways(runtime, values[:size], values[:size])


@pytest.mark.parametrize("size", [1000, 5000])
def test_hundreds_of_tensors_travel_in_one_request(runtime, size):
    inputs = {f"入力{index}": np.full(size, index, np.float32) for index in range(600)}
    result = run(runtime, "copy", **inputs)
    assert list(result) == list(inputs)
    assert all(np.array_equal(result[name], x) for name, x in inputs.items())


def test_a_request_may_have_no_tensors(runtime):
    assert dict(run(runtime, "forward")) == {}


@pytest.mark.parametrize(
    "x",
    [np.zeros(2, np.complex64), np.zeros(2, "M8[s]"), None, [[1], [2, 3]], {"a": 1}, "\ud800"],
    ids=["complex", "dates", "none", "ragged", "dict", "surrogate"],
)
def test_what_no_tensor_can_hold_is_refused_by_name(runtime, x):
    with pytest.raises(InferenceError, match="'odd'") as caught:
        run(runtime, "forward", odd=x)
    assert caught.value.code == "INVALID_ARG"


class Foreign:
    """Acts as a PyTorch tensor does: NumPy cannot read BF16, and nobody may read a gradient's."""

    def __init__(self, array, requires_grad):
        self._array, self.requires_grad = array, requires_grad

    def detach(self):
        return Foreign(self._array, False)

    def __array__(self, dtype=None, copy=None):
        self._require_detached()
        if self._array.dtype == ml_dtypes.bfloat16:
            raise TypeError("unsupported type")
        return self._array

    def __dlpack__(self):
        self._require_detached()
        return Tensor("x", self._array).to_dlpack()

    def _require_detached(self):
        if self.requires_grad:
            raise RuntimeError("it requires grad")


@each_size
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_frameworks_array_arrives_in_bf16_or_with_gradients(runtime, dtype, requires_grad, size):
    x = grid(size).astype(dtype)
    check_both_ways(runtime, Foreign(x, requires_grad), x)


@pytest.mark.parametrize("in_a_list", [False, True])
@pytest.mark.parametrize("method", ["__array__", "__dlpack__", "__dlpack_device__"])
def test_a_foreign_arrays_own_exception_becomes_an_inference_error(runtime, method, in_a_list):
    def fail(*arguments, **options):
        raise OSError("its file is gone")

    x = type("Lazy", (), {method: fail})()
    with pytest.raises(InferenceError, match="'odd'") as caught:
        run(runtime, "forward", odd=[x] if in_a_list else x)
    assert caught.value.code == "INVALID_ARG"
    assert in_a_list or "its file is gone" in caught.value.message


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_pytorch_tensors_arrive(runtime, dtype):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(grid(SMALL)).to(getattr(torch, dtype))
    expected = grid(SMALL).astype(dtype)
    check_both_ways(runtime, x.T, expected.T)
    check_both_ways(runtime, x[1, 1], expected[1, 1, ...])
    check_both_ways(runtime, torch.nn.Parameter(x) * 1, expected)
    for odd in (x.to_sparse(), x.to("meta"), x.to(torch.float8_e5m2), [torch.nn.Parameter(x)]):
        with pytest.raises(InferenceError, match="'odd'"):
            run(runtime, "forward", odd=odd)
