"""DLPack beyond what Triton 2.51 does: strided views, versioned capsules and the new keywords."""

import weakref

import numpy as np
import pytest

from triton_python_backend_utils import Tensor, TritonModelException

needs_versioned_capsules = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="this NumPy makes no versioned capsules"
)


class Producer:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def grid():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("offer", [np.asarray, Producer, np.ndarray.__dlpack__])
@pytest.mark.parametrize("index", [np.s_[::2], np.s_[:, 1], np.s_[::-1, ::2]])
def test_from_dlpack_takes_a_strided_view(offer, index):
    tensor = Tensor.from_dlpack("T", offer(grid()[index]))
    np.testing.assert_array_equal(tensor.as_numpy(), grid()[index], strict=True)
    np.testing.assert_array_equal(np.from_dlpack(tensor), grid()[index], strict=True)


@needs_versioned_capsules
def test_from_dlpack_takes_a_versioned_capsule_once_and_frees_it_last():
    array = grid()
    alive, capsule = weakref.ref(array), array.__dlpack__(max_version=(1, 0))
    values = Tensor.from_dlpack("T", capsule).as_numpy()
    with pytest.raises(TritonModelException, match="unused DLPack capsule"):
        Tensor.from_dlpack("T", capsule)
    values += 1
    np.testing.assert_array_equal(array, grid() + 1)
    del array, capsule
    assert alive() is not None
    del values
    assert alive() is None


@needs_versioned_capsules
def test_read_only_memory_is_taken_and_stays_read_only():
    tensor = Tensor.from_dlpack("T", Producer(np.frombuffer(b"abc", np.uint8)))
    assert tensor.as_numpy().tobytes() == b"abc"
    assert not tensor.as_numpy().flags.writeable
    with pytest.raises(BufferError, match="without a copy"):
        tensor.__dlpack__(copy=False)


@pytest.mark.parametrize(("copy", "shares"), [(None, True), (False, True), (True, False)])
def test_dlpack_takes_the_keywords_of_the_array_api(copy, shares):
    array = grid()
    capsule = Tensor("T", array).__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=copy)
    values = Tensor.from_dlpack("U", capsule).as_numpy()
    np.testing.assert_array_equal(values, array, strict=True)
    assert np.shares_memory(values, array) is shares


def test_a_cpu_tensor_is_not_exported_to_a_gpu():
    with pytest.raises(BufferError, match="on the CPU"):
        Tensor("T", grid()).__dlpack__(dl_device=(2, 0))
