"""Between a tensor's bytes and lists of values, as JSON and gRPC's typed fields carry them.

No value is changed to make it fit: 1.5 is not an INT32, nor is 300 a UINT8.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from pb_runtime.server import steps
from pb_runtime.server.nesting import contradicts
from pb_runtime.server.plan import Input, Shape, brief
from pb_runtime.server.refusals import invalid, shown
from pb_runtime.wire import dtypes, strings
from pb_runtime.wire.tensor import WireTensor

LENGTH = struct.Struct("<I")
_FORMATS = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
_MOST_STRINGS = 8192  # that are walked in one step
_TYPES: dict[str, set[type]] = {
    **{name: {int} for name in _FORMATS},
    "BF16": set(),
    "BOOL": {bool},
    "BYTES": {str, bytes},
    **{name: {int, float} for name in ("FP16", "FP32", "FP64")},
}


def listed_input(name: str, dtype: str, shape: Shape, values: list[Any]) -> Input:
    """`values` is flat or nested, in row-major order."""
    is_flat = 0 < len(values) == math.prod(shape) and _TYPES[dtype].issuperset(map(type, values))
    if not is_flat:
        values, nesting = flatten(name, dtype, values)
        check_nesting(name, shape, nesting)
    data = pack(name, dtype, values)
    return Input(name, dtype, shape, len(data), data)


def flatten(name: str, dtype: str, values: list[Any]) -> tuple[list[Any], list[int]]:
    """The values, if they are all of the right type, and the length of the lists at each level."""
    if dtype == "BF16":
        raise invalid(f"input '{brief(name)}' is BF16, which can be sent only as binary data")
    types = set(map(type, values))
    nesting = [len(values)]
    while types == {list}:
        if len(lengths := set(map(len, values))) > 1:
            raise ragged(name, lengths)
        nesting += lengths
        values = list(chain.from_iterable(values))
        types = set(map(type, values))
    if wrong := types - _TYPES[dtype]:
        raise cannot_hold(name, dtype, next(value for value in values if type(value) in wrong))
    return values, nesting


def ragged(name: str, lengths: Collection[int]) -> Exception:
    return invalid(
        f"input '{brief(name)}' has rows of different lengths, from {min(lengths)} to"
        f" {max(lengths)}; a tensor's rows are all as long, so pad them"
    )


def cannot_hold(name: str, dtype: str, value: object) -> Exception:
    return invalid(f"input '{brief(name)}' is {dtype}, which cannot hold {shown(value)}")


def check_nesting(name: str, shape: Shape, nesting: list[int]) -> None:
    if math.prod(nesting) != math.prod(shape):
        raise invalid(
            f"input '{brief(name)}' has {math.prod(nesting)} values, but its shape {list(shape)}"
            f" needs {math.prod(shape)}"
        )
    if len(nesting) > 1 and contradicts(nesting, shape):
        raise invalid(
            f"the values of input '{brief(name)}' are nested as {nesting}, but its shape is"
            f" {list(shape)}; nest them as the shape says, or send one flat list"
        )


def pack(name: str, dtype: str, values: list[Any]) -> bytes:
    if dtype == "BYTES":
        return strings.serialize(np.fromiter(values, object, len(values)))
    try:
        # Unlike `struct.pack`, this copies the list only once to make its arguments.
        return _layout(dtype, len(values)).pack(*values)
    except (struct.error, OverflowError) as error:
        message = f"input '{brief(name)}' has a value out of range for {dtype}: {error}"
        raise invalid(message) from None


def unpack(tensor: WireTensor) -> Sequence[Any]:
    """The values of a short numeric tensor. For few of them, NumPy's overhead is the larger."""
    if tensor.dtype == "BF16":
        values: list[float] = widened(numbers_of(tensor), "BF16").tolist()
        return values
    return _layout(tensor.dtype, math.prod(tensor.shape)).unpack(tensor.buffer())


@lru_cache(1024)
def _layout(dtype: str, count: int) -> struct.Struct:
    return struct.Struct(f"<{count}{_FORMATS[dtype]}")


async def check_strings(tensor: WireTensor) -> None:
    """Refuse a BYTES tensor that is not exactly as many whole elements as its shape says."""
    data, size, wanted = tensor.buffer(), tensor.nbytes, math.prod(tensor.shape)
    unpack = LENGTH.unpack_from
    end = count = 0
    while count < wanted and end + 4 <= size:
        if wanted > steps.MANY:
            await steps.pause()
        until = count + _MOST_STRINGS if wanted - count > _MOST_STRINGS else wanted
        while count < until and end + 4 <= size:
            end += 4 + unpack(data, end)[0]
            count += 1
    if end == size and count == wanted:
        return
    if end == size:
        problem = f"got {count}"
    elif count == wanted and end < size:
        problem = f"but {size - end} more bytes follow them"
    else:
        problem = f"but its {size} bytes end in the middle of one"
    raise invalid(
        f"expected {wanted} string elements for inference input '{brief(tensor.name)}', {problem}"
    )


def string_runs(tensor: WireTensor) -> Iterator[tuple[int, list[bytes] | memoryview]]:
    """An output's elements: as many as fill a piece, or one long one. Each with its first index."""
    data, at, count = memoryview(tensor.buffer()), 0, 0
    while at + 4 <= len(data):
        if (size := 4 + LENGTH.unpack_from(data, at)[0]) > len(data) - at:
            break
        if size > steps.PIECE:
            yield count, data[at + 4 : at + size]
            count += 1
        else:
            elements, size = _whole_strings(bytes(data[at : at + steps.PIECE]))
            yield count, elements
            count += len(elements)
        at += size
    if at != len(data) or count != math.prod(tensor.shape):
        raise invalid(
            f"BYTES tensor '{tensor.name}' is malformed: its {len(data)} bytes are not"
            f" {math.prod(tensor.shape)} string elements"
        )


def _whole_strings(window: bytes) -> tuple[list[bytes], int]:
    """The elements that end within `window`, and their size."""
    # In short texts, only a length has zeros. Splitting those is far faster than walking them.
    if (end := window.rfind(bytes(3)) - 1) > 0 and bytes(4) not in window:
        with suppress(ValueError):
            return strings.deserialize(window[:end], window.count(0, 0, end) // 3).tolist(), end
    elements, end, size, unpack = [], 0, len(window), LENGTH.unpack_from
    while (start := end + 4) <= size and (after := start + unpack(window, end)[0]) <= size:
        elements.append(window[start:after])
        end = after
    return elements, end


def numbers_of(tensor: WireTensor) -> np.ndarray[Any, Any]:
    """A flat array of a numeric tensor, for `widened`. It holds the tensor's block."""
    if tensor.dtype == "BF16":  # which NumPy knows only if ml_dtypes is installed
        tensor = tensor.alias(tensor.name)
        tensor.dtype = "UINT16"
    if isinstance(tensor.data, bytes):
        return np.frombuffer(tensor.data, dtypes.to_numpy(tensor.dtype))
    return tensor.to_array().reshape(-1)


def widened(numbers: np.ndarray[Any, Any], dtype: str) -> np.ndarray[Any, Any]:
    """With 16-bit floats as 32-bit ones."""
    if dtype == "BF16":
        return (numbers.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return numbers.astype(np.float32) if dtype == "FP16" else numbers
