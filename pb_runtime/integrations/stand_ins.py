"""A runtime in which a test's functions take the place of some models.

Each is added as `Runtime.add` adds a function, but runs in the test's process. Where the real
model is in the repository, its stand-in is held to the tensors that the real config declares.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pb_runtime.arena.block import Array
from pb_runtime.engine import Location
from pb_runtime.repository import Config, ModelSource, read_config
from pb_runtime.runtime import Runtime

Function = Callable[..., Any]

_INTERFACE = ("max_batch_size", "input", "output", "model_transaction_policy")


class RuntimeWithStandIns(Runtime):
    def __init__(self, path: Location, functions: Mapping[str, Function], **keywords: Any) -> None:
        self._functions = functions
        super().__init__(path, **keywords)

    def _load_at_start(self) -> None:
        """The stand-ins come first, so the models that they replace are never loaded."""
        engine = self._engine
        real = engine.discover()
        for name, function in self._functions.items():
            if not callable(function):
                raise TypeError(f"the stand-in for '{name}' must be a function, not {function!r}")
            declared = _read_config(real[name]) if name in real else {}
            config = {field: declared[field] for field in _INTERFACE if field in declared}
            engine.add(name, _given_copies(function), config, self, in_process=True)
        super()._load_at_start()


def _read_config(source: ModelSource) -> Config:
    """Of a model in a bucket, nothing else is downloaded."""
    if source.remote is None:
        return read_config(source)
    from pb_runtime.repository.buckets.cache import fetch_config

    with tempfile.TemporaryDirectory(prefix="pb-stand-in-") as folder:
        return read_config(fetch_config(source, source.remote, Path(folder)))


def _given_copies(function: Function) -> Function:
    """A test can then keep its inputs without holding up the arena."""

    @functools.wraps(function, updated=())
    def stand_in(**inputs: Array) -> Any:
        return function(**{name: array.copy() for name, array in inputs.items()})

    return stand_in
