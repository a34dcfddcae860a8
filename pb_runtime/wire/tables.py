"""The tensors of a record: their TensorShm structs, shapes and names.

Traffic repeats its layouts, and a Python call costs more than copying a kilobyte.
So a table is built once for each layout, and the codec checks each one only once.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pb_runtime.arena.block import Block
from pb_runtime.arena.segment import OFFSET_BITS
from pb_runtime.arena.slab import Slab
from pb_runtime.wire import dtypes
from pb_runtime.wire.cache import layout_cache
from pb_runtime.wire.record import Tail, read_string, read_struct
from pb_runtime.wire.structs import MEMORY_CPU, MEMORY_GPU, TensorShm, WireError
from pb_runtime.wire.tensor import MAX_RANK, WireTensor

# Records that a block's handle is about to be sent; returns its TensorShm's `is_shared`.
Lend = Callable[[WireTensor], int]
# The block that a received handle names, which must reach at least to the given size.
Resolve = Callable[[int, int], Block]

# A memory kind, and for a GPU its key.
Memory = tuple[int, int]

ON_CPU = (MEMORY_CPU, 0)
_HANDLE = struct.Struct("<Q")


@dataclass(slots=True)
class TensorEntry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    span: slice  # of its block, or of its record
    handle: int  # of its block, or 0
    shared: int
    plain: np.dtype[Any] | None  # its NumPy type, if it is in the record and needs no decoding
    memory: Memory


# Each tensor's name, dtype, shape and size. If it has a block: is_shared, handle, start and memory.
Description = tuple[tuple[Any, ...], ...]


def memory_of(block: Block) -> Memory:
    segment = block.segment
    return (MEMORY_GPU, segment.gpu_key) if type(segment) is Slab else ON_CPU


@layout_cache
def build_table(
    base: int, entries: Description, names: tuple[str, ...], model_name: str
) -> tuple[bytes, int, int]:
    """The table that follows a struct of `base` bytes, where its tensors' data ends, and the
    handle of the model's name."""
    tail = Tail([], base + len(entries) * TensorShm.size + len(names) * _HANDLE.size)
    described = [
        (tail.string(name), tail.add(struct.pack(f"<{len(shape)}q", *shape)))
        for name, _, shape, *_ in entries
    ]
    name_handles = [_HANDLE.pack(tail.string(name)) for name in names]
    model_handle = tail.string(model_name)
    end = tail.end
    structs = []
    for handles, (_, dtype, shape, nbytes, *loan) in zip(described, entries, strict=True):
        shared, data, start, (kind, device) = loan or (False, end, 0, ON_CPU)
        if not loan:
            end += nbytes
        code = dtypes.NAMES.index(dtype)
        structs.append(
            TensorShm.pack(*handles, data, start, nbytes, code, len(shape), kind, shared, device)
        )
    return b"".join(structs + name_handles + tail.parts), end, model_handle


def read_table(
    record: bytes, base: int, size: int, count: int, name_count: int
) -> tuple[tuple[TensorEntry, ...], tuple[str, ...]]:
    """Check and parse the start of a record of `size` bytes, whose struct has `base`."""
    names_at = base + count * TensorShm.size
    end = names_at + name_count * _HANDLE.size
    if end > len(record):
        raise WireError(f"{count} tensors and {name_count} names overflow {len(record)} bytes")
    tensors = []
    for fields in TensorShm.iter_unpack(record[base:names_at]):
        name, shape_at, data, start, nbytes, code, rank, kind, shared, device = fields
        if not 0 < code < len(dtypes.NAMES) or rank > MAX_RANK:
            raise WireError(f"no tensor has type {code} and rank {rank}")
        dtype, memory = dtypes.NAMES[code], (kind, device)
        if memory != ON_CPU and (dtype == "BYTES" or not data >> OFFSET_BITS):
            raise WireError(f"this {dtype} tensor cannot lie in memory of kind {kind}")
        shape = read_struct(struct.Struct(f"<{rank}q"), record, shape_at)
        if not holds(nbytes, dtype, shape):
            raise WireError(f"{nbytes} bytes cannot be a {dtype} tensor of shape {list(shape)}")
        if not data >> OFFSET_BITS:
            data, start = 0, data
            if start + nbytes > size:
                raise WireError(f"{nbytes} bytes at {start:#x} run past the end of their record")
        name = read_string(record, name)
        plain = None if data or dtype in ("BYTES", "BF16") else dtypes.to_numpy(dtype)
        span = slice(start, start + nbytes)
        tensors.append(TensorEntry(name, dtype, shape, nbytes, span, data, shared, plain, memory))
    names = tuple(read_string(record, at) for (at,) in _HANDLE.iter_unpack(record[names_at:end]))
    return tuple(tensors), names


def holds(nbytes: int, dtype: str, shape: tuple[int, ...]) -> bool:
    """Whether `nbytes` can be a tensor of this type and shape, and NumPy can describe it."""
    if any(dim < 0 for dim in shape) or math.prod(dim or 1 for dim in shape) >= 1 << 59:
        return False
    count = math.prod(shape)
    return nbytes >= 4 * count if dtype == "BYTES" else nbytes == count * dtypes.ITEM_SIZE[dtype]
