"""A tensor in transit, and its conversion from and to arrays.

A small tensor is `bytes` and travels inside its message: copying it costs less
than keeping track of it. A large one has a block and travels by handle.
So does one of any size on a GPU, whose block lies in a slab.

A `WireTensor` has one owner. Whoever keeps one and also passes it on makes a second
with `alias`, so the block's reference count tells whether anybody else holds it.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pb_runtime.arena import copying
from pb_runtime.arena.block import Array, Block, Lease, locate
from pb_runtime.arena.slab import Slab
from pb_runtime.errors import Code, InferenceError
from pb_runtime.wire import dtypes, strings

INLINE_LIMIT = 16 * 1024
MAX_RANK = 32  # the most that NumPy 1 allows


@dataclass(slots=True, eq=False)
class WireTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    data: bytes | Block
    start: int = 0  # within the block
    shared: int = 0  # outside the host: nonzero if another holder may read the block

    def alias(self, name: str) -> WireTensor:
        return WireTensor(
            name, self.dtype, self.shape, self.nbytes, self.data, self.start, self.shared
        )

    def is_sole_holder(self) -> bool:
        """Whether no array, loan or other tensor of this process holds this tensor's block."""
        return sys.getrefcount(self.data) == 2  # this tensor's reference, and the argument

    def slab(self) -> Slab | None:
        """The device memory that it lies in, if it does."""
        data = self.data
        return data.segment if type(data) is Block and type(data.segment) is Slab else None

    def buffer(self) -> bytes | memoryview:
        """The raw bytes, which are valid only while this tensor is referenced.

        Only those on a GPU are copied, and that may raise InferenceError.
        """
        data = self.data
        if isinstance(data, bytes):
            return data
        if isinstance(data.segment, Slab):
            return self.to_array().reshape(-1).view(np.uint8).data
        start = data.offset + self.start
        return memoryview(data.segment.memory)[start : start + self.nbytes]

    def to_array(self, copy: bool = False, writable: bool = True) -> Array:
        """A view of the block, unless `copy`; a private array if the CPU has no block to view."""
        data = self.data
        if self.dtype == "BYTES":
            return self._to_strings()
        if isinstance(data, bytes):
            return np.ndarray(self.shape, dtypes.to_numpy(self.dtype), bytearray(data))
        if type(data.segment) is Slab:
            array = np.empty(self.shape, dtypes.to_numpy(self.dtype))
            data.segment.read(data.offset + self.start, array)
            return array
        view = data.view(dtypes.to_numpy(self.dtype), self.shape, self.start, writable)
        return view.copy() if copy else view

    def _to_strings(self) -> Array:
        try:
            flat = strings.deserialize(bytes(self.buffer()), math.prod(self.shape))
        except ValueError as error:
            message = f"BYTES tensor '{self.name}' is malformed: {error}"
            raise InferenceError(message, Code.INVALID_ARG) from None
        return flat.reshape(self.shape)


def small(name: str, array: Array) -> WireTensor | None:
    """The tensor of an array that needs neither a block nor a conversion."""
    dtype, nbytes = dtypes.PLAIN.get(array.dtype), array.nbytes
    if dtype is None or nbytes > INLINE_LIMIT or array.ndim > MAX_RANK:
        return None
    return WireTensor(name, dtype, array.shape, nbytes, array.tobytes())


def prepare(name: str, array: Array) -> tuple[WireTensor, Array | None]:
    """Describe `array` as a tensor.

    A small one comes back complete. A large one comes back without data, beside
    the values that `fill` must copy once the caller has found a block for them.
    """
    dtype = dtypes.PLAIN.get(array.dtype)
    shape = array.shape
    if dtype is None:
        dtype, array = _normalise(name, array)
    if len(shape) > MAX_RANK:
        message = f"tensor '{name}' has {len(shape)} dimensions; the most is {MAX_RANK}"
        raise InferenceError(message, Code.INVALID_ARG)
    nbytes = array.nbytes
    if nbytes <= INLINE_LIMIT:
        return WireTensor(name, dtype, shape, nbytes, array.tobytes()), None
    return WireTensor(name, dtype, shape, nbytes, b""), array


def fill(tensor: WireTensor, block: Block, values: Array) -> None:
    copying.copy(np.ndarray(values.shape, values.dtype, block.segment.memory, block.offset), values)
    tensor.data, tensor.start = block, 0


def _normalise(name: str, array: Array) -> tuple[str, Array]:
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is None:
        raise InferenceError(
            f"tensor '{name}' has the NumPy type {array.dtype}, which no Triton type holds;"
            " use bool, an integer or float type of up to 64 bits, bfloat16, bytes or str",
            Code.INVALID_ARG,
        )
    if dtype != "BYTES":
        return dtype, array.astype(array.dtype.newbyteorder("="), copy=False)
    try:
        return dtype, np.frombuffer(strings.serialize(array), np.uint8)
    except UnicodeEncodeError as error:
        message = f"tensor '{name}' holds text that is not valid Unicode: {error}"
        raise InferenceError(message, Code.INVALID_ARG) from None


def check_empty(
    shape: int | Sequence[int], dtype: DTypeLike
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Check the arguments of `runtime.empty` and `pb_utils.empty`."""
    dims = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(dim < 0 for dim in dims):
        raise ValueError(f"a shape cannot have a negative dimension: {dims}")
    checked = np.dtype(dtype)
    if not lies_as_sent(checked):
        raise TypeError(f"the arena holds native bool, integer and float arrays, not {checked}")
    return dims, checked


def lies_as_sent(dtype: np.dtype[Any]) -> bool:
    """Whether an array of this type is, byte for byte, its tensor's data."""
    return dtype in dtypes.PLAIN or dtypes.from_numpy(dtype) == "BF16"


def in_place(name: str, array: Array) -> tuple[WireTensor, Lease] | None:
    """The tensor of an array that already lies in the arena, and the lease that it lies in."""
    found = locate(array)
    if found is None or array.ndim > MAX_RANK:
        return None
    dtype = dtypes.PLAIN.get(array.dtype)
    if dtype is None and not lies_as_sent(array.dtype):
        return None
    lease, start = found
    return WireTensor(name, dtype or "BF16", array.shape, array.nbytes, lease.block, start), lease
