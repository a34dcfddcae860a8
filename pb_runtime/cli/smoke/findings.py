"""What a smoke test found, as plain data. The fields' names are the keys of `--json`."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.errors import InferenceError
from pb_runtime.wire import dtypes

MOST_VALUES = 256

Value = bool | int | float | str


@dataclass
class Preview:
    dtype: str
    shape: list[int]
    values: list[Value]  # the first MOST_VALUES, row by row


@dataclass
class Failure:
    stage: str  # load, infer, expect, repeat, ready or finalize
    code: str
    message: str
    traceback: str


@dataclass
class Trial:
    """One request to one version of a model."""

    version: int
    inputs: dict[str, Preview]
    responses: list[dict[str, Preview]] = field(default_factory=list)
    infer_ms: float = 0
    as_expected: list[str] = field(default_factory=list)  # outputs that were compared, and agree


@dataclass
class Measurement:
    """Medians for one request, over the repeats. A stream's latency is not split."""

    version: int
    repeats: int
    latency_ms: float
    memory_growth_bytes: int  # over all of the repeats
    model_ms: float | None = None
    queue_ms: float | None = None
    runtime_ms: float | None = None


@dataclass
class Saving:
    """The most that preloading would save. With "import", what `initialize` does is not saved."""

    mode: str  # the value of PB_PRELOAD that suits the model
    bytes_per_instance: int
    ms_per_restart: float


@dataclass
class ModelFindings:
    name: str
    passed: bool = True
    load_ms: float = 0
    requests: list[Trial] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    preloading: Saving | None = None
    errors: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    on_triton: list[str] = field(default_factory=list)  # what would go wrong there

    def fail(self, stage: str, error: BaseException) -> None:
        if not isinstance(error, InferenceError):
            error = InferenceError(f"{type(error).__name__}: {error}")
        self.passed = False
        self.errors.append(Failure(stage, error.code.value, error.message, error.traceback))


@dataclass
class Findings:
    passed: bool
    models: list[ModelFindings]
    finalize_ms: float


def preview(tensors: Mapping[str, Array]) -> dict[str, Preview]:
    """Keeps no reference to the arrays, so a long stream does not fill the arena."""
    previews = {}
    for name, array in tensors.items():
        dtype = str(dtypes.from_numpy(array.dtype))
        head = comparable(array.flat[:MOST_VALUES])
        previews[name] = Preview(dtype, list(array.shape), [_plain(v) for v in head.tolist()])
    return previews


def comparable(array: Array) -> Array:
    """The same values, as numbers that NumPy can compute with or as `bytes` objects."""
    if dtypes.from_numpy(array.dtype) == "BF16":  # the upper half of an FP32
        return (array.ravel().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if array.dtype.kind in "UT":
        array = np.array([text.encode() for text in array.flat], object)
    return array.astype(object) if array.dtype.kind == "S" else array


def ms_since(started: float) -> float:
    return round((time.perf_counter() - started) * 1e3, 3)


def _plain(value: Any) -> Any:
    """JSON has no bytes, NaN or infinity."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
