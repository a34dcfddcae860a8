"""Between a tensor's bytes and lists of values, as JSON and gRPC's typed fields carry them.

No value is changed to make it fit: 1.5 is not an INT32, nor is 300 a UINT8.
"""

from __future__ import annotations

import math
import struct
from itertools import chain
from typing import Any

import numpy as np

from pb_runtime.server.nesting import contradicts
from pb_runtime.server.plan import Input, Shape
from pb_runtime.server.refusals import invalid, shown
from pb_runtime.wire import strings
from pb_runtime.wire.tensor import WireTensor

_LENGTH = struct.Struct("<I")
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
_TYPES: dict[str, set[type]] = {
    "BOOL": {bool},
    "BYTES": {str, bytes},
    **{name: {int, float} for name in ("FP16", "FP32", "FP64")},
}


def listed_input(name: str, dtype: str, shape: Shape, values: list[Any]) -> Input:
    """`values` is flat or nested, in row-major order."""
    if dtype == "BF16":
        raise invalid(f"input '{name}' is BF16, which can be sent only as binary data")
    types = set(map(type, values))
    nesting = [len(values)]
    while types == {list}:
        if len(lengths := set(map(len, values))) > 1:
            raise invalid(
                f"input '{name}' has rows of different lengths, from {min(lengths)} to"
                f" {max(lengths)}; a tensor's rows are all as long, so pad them"
            )
        nesting += lengths
        values = list(chain.from_iterable(values))
        types = set(map(type, values))
    if wrong := types - _TYPES.get(dtype, {int}):
        example = next(value for value in values if type(value) in wrong)
        raise invalid(f"input '{name}' is {dtype}, which cannot hold {shown(example)}")
    if len(values) != math.prod(shape):
        raise invalid(
            f"input '{name}' has {len(values)} values, but its shape {list(shape)}"
            f" needs {math.prod(shape)}"
        )
    if len(nesting) > 1 and contradicts(nesting, shape):
        raise invalid(
            f"the values of input '{name}' are nested as {nesting}, but its shape is"
            f" {list(shape)}; nest them as the shape says, or send one flat list"
        )
    try:
        data = _pack(dtype, values)
    except (struct.error, OverflowError) as error:
        raise invalid(f"input '{name}' has a value out of range for {dtype}: {error}") from None
    return Input(name, dtype, shape, len(data), data)


def _pack(dtype: str, values: list[Any]) -> bytes:
    if dtype == "BYTES":
        return strings.serialize(np.fromiter(values, object, len(values)))
    return struct.pack(f"<{len(values)}{_FORMATS[dtype]}", *values)


def check_strings(tensor: WireTensor) -> None:
    """Refuse a BYTES tensor that is not exactly as many whole elements as its shape says."""
    data, size, wanted = tensor.buffer(), tensor.nbytes, math.prod(tensor.shape)
    unpack = _LENGTH.unpack_from
    end = count = 0
    while count < wanted and end + 4 <= size:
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
        f"expected {wanted} string elements for inference input '{tensor.name}', {problem}"
    )


def numbers_of(tensor: WireTensor) -> np.ndarray[Any, Any]:
    """A flat array of a numeric tensor, with 16-bit floats widened."""
    if tensor.dtype == "BF16":
        bits = np.frombuffer(tensor.buffer(), np.uint16).astype(np.uint32)
        return (bits << np.uint32(16)).view(np.float32)
    array = tensor.to_array().reshape(-1)
    return array.astype(np.float32) if tensor.dtype == "FP16" else array
