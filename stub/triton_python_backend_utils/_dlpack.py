"""DLPack for tensors on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.wire import dlpack, dtypes
from triton_python_backend_utils._errors import TritonModelException

CPU = (dlpack.CPU, 0)


def export(array: Array, copy: bool | None = None) -> Any:
    """`copy` is as in `__dlpack__`: always, never, or with None only where it is needed."""
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is None or dtype == "BYTES":
        raise TritonModelException("DLPack does not have support for string tensors.")
    # A capsule cannot say "read-only", nor "big-endian".
    if copy or not (array.flags.writeable and array.dtype.isnative):
        if copy is False:
            raise BufferError("a read-only or big-endian tensor cannot be exported without a copy")
        array = array.astype(array.dtype.newbyteorder("="))
    return dlpack.export(array.ctypes.data, array.shape, dtype, CPU, array)


def consume(source: Any) -> Array:
    """An array over the memory of a capsule, or of an object with `__dlpack__`."""
    if isinstance(source, np.ndarray):
        array = source
    else:
        capsule = dlpack.capsule_of(source) if hasattr(source, "__dlpack__") else source
        header = dlpack.header_of(capsule)
        if header is None:
            raise TritonModelException(
                "Provided tensor is not supported. Pass an unused DLPack capsule or an object"
                f" with __dlpack__, not {type(capsule).__name__}."
            )
        if header.device_type in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise TritonModelException("A DLPack object on a GPU needs __dlpack_device__.")
        try:
            array, dtype = dlpack.consume(capsule, header)
        except (BufferError, RuntimeError) as error:
            raise TritonModelException(f"DLPack tensor is not supported: {error}") from None
        array = array.view(dtype)
    return array
