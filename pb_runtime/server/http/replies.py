"""Tensors as JSON, with NaN and Infinity as Triton's clients read them.

A long tensor is written in steps. Its document holds only a mark for it, so that orjson never
copies it, and `filled` puts it in its place.
"""

from __future__ import annotations

import codecs
import json
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import orjson

from pb_runtime.server import steps
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import joined, pause
from pb_runtime.server.values import numbers_of, string_runs, unpack, widened
from pb_runtime.wire.tensor import WireTensor

_MOST_NUMBERS = 8192  # in one step; the standard library takes half a microsecond for each


class Strings:
    """How BYTES elements become JSON strings. `errors` is for those that are not UTF-8."""

    __slots__ = ("_errors",)

    def __init__(self, errors: str) -> None:
        self._errors = errors

    def array(self, name: str, first: int, elements: list[bytes]) -> bytes:
        """A JSON array of the elements from the index `first` on."""
        errors = self._errors
        try:
            return orjson.dumps([element.decode("utf-8", errors) for element in elements])
        except UnicodeDecodeError:
            raise _not_text(name) from None

    def pieces(self, name: str, index: int, element: memoryview) -> Iterator[str]:
        """The text of one long element."""
        try:
            yield from codecs.iterdecode(slices(element), "utf-8", self._errors)
        except UnicodeDecodeError:
            raise _not_text(name) from None


def _not_text(name: str) -> Exception:
    return invalid(
        f"output '{name}' holds bytes that are not UTF-8, which JSON cannot carry;"
        " ask for it with the parameter binary_data"
    )


def slices(data: memoryview) -> Iterator[bytes]:
    return (bytes(data[at : at + steps.PIECE]) for at in range(0, len(data), steps.PIECE))


def escaped(texts: str | list[str]) -> bytes:
    try:
        return orjson.dumps(texts)
    except orjson.JSONEncodeError:  # only the standard library writes an escaped byte
        return json.dumps(texts, separators=(",", ":")).encode()


def values_of(tensor: WireTensor, strings: Strings) -> bytes:
    """A flat JSON array, in one step."""
    if tensor.dtype == "BYTES":
        return strings.array(tensor.name, 0, tensor.to_array().ravel().tolist())
    values = unpack(tensor)
    return orjson.dumps(values) if math.isfinite(sum(values)) else _with_nan(values)


def _numbers(numbers: np.ndarray[Any, Any]) -> bytes:
    if numbers.dtype.kind == "f":
        if not np.isfinite(numbers).all():
            return _with_nan(numbers.tolist())
        numbers = numbers.astype(np.float64)  # so that a client's doubles are the exact values
    return orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)


def _with_nan(values: Sequence[float]) -> bytes:
    """orjson would write null for NaN and the infinities."""
    return json.dumps(values, separators=(",", ":")).encode()


Omitted = list[tuple[WireTensor, Strings]]  # the tensors that a document has marks for


def mark(index: int) -> bytes:
    """What stands for the `values_of` an omitted tensor. JSON itself never holds a NUL."""
    return b"[\0%d\0]" % index


async def filled(text: bytes, omitted: Omitted) -> bytes:
    parts: list[bytes] = []
    for number, part in enumerate(text.split(b"\0")):
        if number % 2 == 0:
            parts.append(part)
            continue
        tensor, strings = omitted[int(part)]
        pieces = _texts(tensor, strings) if tensor.dtype == "BYTES" else _digits(tensor)
        await pause()
        for piece in islice(pieces, 1, None):
            parts.append(piece)
            await pause()
    return await joined(parts)


def _digits(tensor: WireTensor) -> Iterator[bytes]:
    """As in `_texts`, a comma of its own comes before each run of values."""
    numbers = numbers_of(tensor)
    for at in range(0, math.prod(tensor.shape), _MOST_NUMBERS):
        yield b","
        yield _numbers(widened(numbers[at : at + _MOST_NUMBERS], tensor.dtype))[1:-1]


def _texts(tensor: WireTensor, strings: Strings) -> Iterator[bytes]:
    for index, run in string_runs(tensor):
        yield b","
        if isinstance(run, list):
            yield strings.array(tensor.name, index, run)[1:-1]
        else:
            yield b'"'
            yield from (escaped(text)[1:-1] for text in strings.pieces(tensor.name, index, run))
            yield b'"'
