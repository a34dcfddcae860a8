"""Snapshots as msgpack. Unlike a pickle, it can build only the classes that are listed here."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PosixPath
from typing import Any

import msgpack
import numpy as np

from pb_runtime import snapshots
from pb_runtime.errors import Code
from pb_runtime.profiling.report import HotLine, Profile
from pb_runtime.snapshots.distribution import Distribution, TimeSlice

_TEXT = {"unicode_errors": "surrogatepass"}  # a file's name may hold any bytes
_RECORDS: tuple[type, ...] = (
    *(snapshots.Declared, snapshots.ModelInfo, snapshots.Tally, snapshots.Statistics),
    *(snapshots.Latencies, snapshots.StubUsage, snapshots.VersionSnapshot, snapshots.ModelSnapshot),
    *(Distribution, TimeSlice, HotLine, Profile, snapshots.GpuUsage),
)


def _fields(record: Any) -> list[Any]:
    if isinstance(record, tuple):
        return list(record)
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


# For each type that msgpack lacks: how to take one apart, and what to call with the parts.
_TYPES: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    tuple: (list, lambda *items: items),
    Counter: (lambda counter: [dict(counter)], Counter),
    Code: (lambda code: [code.value], Code),
    PosixPath: (lambda path: [str(path)], Path),
    np.ndarray: (lambda array: [array.tobytes(), array.dtype.str], np.frombuffer),
    **{kind: (_fields, kind) for kind in _RECORDS},
}
_KINDS = list(_TYPES)


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_take_apart, strict_types=True, **_TEXT)
    return packed


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, ext_hook=_build, strict_map_key=False, **_TEXT)


def _take_apart(value: Any) -> Any:
    parts = _TYPES[type(value)][0](value)
    return msgpack.ExtType(_KINDS.index(type(value)), pack(parts))


def _build(kind: int, packed: bytes) -> Any:
    return _TYPES[_KINDS[kind]][1](*unpack(packed))
