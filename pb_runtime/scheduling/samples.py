"""Tensors stored beside a model, as raw bytes: initial states and warm-up data."""

from __future__ import annotations

import math
from pathlib import Path

from pb_runtime import tensors
from pb_runtime.arena.arena import Arena
from pb_runtime.errors import Code, InferenceError
from pb_runtime.log import log
from pb_runtime.repository import lfs
from pb_runtime.wire import dtypes, strings
from pb_runtime.wire.tensor import WireTensor


def read_sample(
    arena: Arena, path: Path, name: str, dtype: str, shape: tuple[int, ...]
) -> WireTensor:
    """As in Triton, a numeric file may be longer than its tensor."""
    count = math.prod(shape)
    is_pointer = False
    try:
        data = path.read_bytes()
        is_pointer = lfs.is_pointer(data)
        if dtype == "BYTES":
            strings.deserialize(data, count)
        elif len(data) < (size := count * dtypes.ITEM_SIZE[dtype]):
            raise ValueError(f"it has {len(data)} bytes, and {size} are needed")
        else:
            data = data[:size]
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        if is_pointer:
            why = lfs.POINTER
        raise InferenceError(
            f"cannot read '{name}' ({dtype} {list(shape)}) from {path}: {why}", Code.INVALID_ARG
        ) from None
    if is_pointer:  # its text is long enough to fill a small tensor
        log.warning("'%s' is read from %s, but %s", name, path, lfs.POINTER)
    return tensors.from_bytes(arena, name, dtype, shape, data)
