"""perf_analyzer's `--input-data` JSON.

    {"data": [STEP, ...], "validation_data": [STEP, ...]}     or a list of steps per sequence
    STEP    {"NAME": CONTENT or {"content": CONTENT, "shape": [...]}, ...}
    CONTENT [values, flat or nested] or {"b64": "..."}

The file holds no types, and its shapes leave out the batch. A value that the declared type
cannot hold is refused, never rounded or wrapped.
"""

from __future__ import annotations

import base64
import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.cli.usage import UsageError
from pb_runtime.errors import InferenceError
from pb_runtime.repository.text import decode, undecoded_line
from pb_runtime.wire import dtypes, strings


@dataclass
class Content:
    place: str  # for errors
    values: Array | bytes  # an object array of JSON's values, or what was in base64
    shape: tuple[int, ...] | None

    def to_array(self, dtype: str | None) -> Array:
        """Raises ValueError. With no declared `dtype`, the values choose one."""
        try:
            if isinstance(self.values, bytes):
                return _from_bytes(self.values, dtype)
            return _from_values(self.values, dtype or _implied_type(self.values))
        except ValueError as error:
            raise ValueError(f"{self.place}: {error}") from None


@dataclass
class InputStep:
    inputs: dict[str, Content] = field(default_factory=dict)
    expected: dict[str, Content] = field(default_factory=dict)


def read_input_data(file: str) -> list[list[InputStep]]:
    try:
        text = decode(Path(file).read_bytes(), file)
        if line := undecoded_line(text):
            raise UsageError(f"--input-data: {file}:{line} is not UTF-8 text; save it as UTF-8")
        return _sequences(json.loads(text, object_pairs_hook=_without_repeats), file)
    except OSError as error:
        problem = f"cannot read {file}: {error.strerror}"
    except InferenceError as error:
        problem = error.message
    except json.JSONDecodeError as error:
        near = error.doc[error.pos :].partition("\n")[0][:20]
        problem = f"{file}:{error.lineno}:{error.colno} is not JSON: {error.msg}, at {near!r}"
    except (ValueError, RecursionError) as error:
        problem = f"{file}: {error}"
    raise UsageError(f"--input-data: {problem}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{max(names, key=names.count)!r} appears twice in one object")
    return members


def _sequences(document: Any, file: str) -> list[list[InputStep]]:
    if not isinstance(document, dict) or "data" not in document:
        raise ValueError('expected {"data": [{"INPUT": [values], ...}, ...]}')
    if unknown := [key for key in document if key != "validation_data" and "valid" in key.lower()]:
        raise ValueError(f'{unknown[0]!r} is not read under that name; use "validation_data"')
    inputs = _steps(document["data"], "data", file)
    if "validation_data" not in document:
        return [[InputStep(tensors) for tensors in sequence] for sequence in inputs]
    outputs = _steps(document["validation_data"], "validation_data", file)
    if list(map(len, inputs)) != list(map(len, outputs)):
        raise ValueError('"validation_data" must have one entry for each entry of "data"')
    return [list(map(InputStep, *pair)) for pair in zip(inputs, outputs, strict=True)]


def _steps(entries: Any, place: str, file: str) -> list[list[dict[str, Content]]]:
    if not isinstance(entries, list) or not entries:
        raise ValueError(f"{place} must be a list with at least one entry")
    if all(isinstance(entry, list) for entry in entries):
        return [s for i, entry in enumerate(entries) for s in _steps(entry, f"{place}[{i}]", file)]
    steps = []
    for i, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise ValueError(f"{place}[{i}] must be an object of tensors by name")
        steps.append({name: _content(v, f"{place}[{i}].{name}", file) for name, v in entry.items()})
    return [steps]


def _content(value: Any, place: str, file: str) -> Content:
    shape = None
    if isinstance(value, dict):
        if unknown := value.keys() - {"content", "shape", "b64"}:
            raise ValueError(
                f'{place} has {min(unknown)!r}; there are "content", "shape" and "b64"'
            )
        if (shape := value.get("shape")) is not None:
            if not isinstance(shape, list) or not all(_holds("UINT32", n) for n in shape):
                raise ValueError(f"{place}.shape must be a list of sizes, not {json.dumps(shape)}")
            shape = tuple(map(int, shape))
        value = value.get("content", value)
    if not isinstance(value, dict):
        return Content(f"{file}: {place}", np.array(value, object), shape)
    try:
        raw = base64.b64decode("".join(value["b64"].split()), validate=True)
    except (AttributeError, KeyError, ValueError):
        raise ValueError(f'{place} needs a list of values, or {{"b64": "<base64>"}}') from None
    return Content(f"{file}: {place}", raw, shape)


def _implied_type(values: Array) -> str:
    kinds = set(map(type, values.flat))
    if str in kinds:
        return "BYTES"
    return "BOOL" if kinds == {bool} else "INT64" if kinds == {int} else "FP64"


def _from_bytes(raw: bytes, dtype: str | None) -> Array:
    if dtype not in (None, "BYTES"):
        if len(raw) % dtypes.ITEM_SIZE[dtype]:
            raise ValueError(f"{len(raw)} bytes are not a whole number of {dtype} values")
        return np.frombuffer(raw, dtypes.to_numpy(dtype))
    with suppress(Exception):  # with no length prefixes it is one value, such as an image file
        return strings.deserialize(raw)
    return np.array([raw], object)


def _from_values(values: Array, dtype: str) -> Array:
    for value in values.flat:
        if isinstance(value, list):
            raise ValueError("its lists differ in length")
        if not _holds(dtype, value):
            raise ValueError(f"{json.dumps(value)} is not a value of type {dtype}")
    if dtype == "BYTES":
        return np.array([text.encode() for text in values.flat], object).reshape(values.shape)
    if dtype == "BF16":  # the upper half of an FP32, rounded, with or without ml_dtypes
        bits = np.atleast_1d(values).astype(np.float32).view(np.uint32)
        halves = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        return halves.view(dtypes.to_numpy(dtype)).reshape(values.shape)
    return values.astype(dtypes.to_numpy(dtype))


def _holds(dtype: str, value: Any) -> bool:
    if dtype == "BYTES" or not isinstance(value, (int, float)):
        return dtype == "BYTES" and isinstance(value, str)
    if dtype == "BOOL":
        return value in (0, 1)
    if isinstance(value, float) and not math.isfinite(value):
        return "INT" not in dtype
    if "INT" in dtype:
        limits = np.iinfo(dtypes.to_numpy(dtype))
        return value == int(value) and limits.min <= value <= limits.max
    return abs(value) <= float(np.finfo(dtypes.to_numpy(dtype.replace("BF16", "FP32"))).max)
