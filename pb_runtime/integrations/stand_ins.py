"""A runtime in which a test's functions take the place of some models.

Each function is an in-process model, reached by the one request path. Where the real model
is in the repository, its stand-in is held to the tensors that the real config declares.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pb_runtime import repository
from pb_runtime.options import Options
from pb_runtime.repository import ModelSource
from pb_runtime.repository.buckets.cache import fetch_config
from pb_runtime.repository.buckets.listing import BucketRoot
from pb_runtime.repository.discovery import is_url
from pb_runtime.runtime import Runtime

Function = Callable[..., Any]

_INTERFACE = ("max_batch_size", "input", "output", "model_transaction_policy")


@contextmanager
def open_runtime(
    path: str | os.PathLike[str], functions: Mapping[str, Function], keywords: dict[str, Any]
) -> Iterator[Runtime]:
    with ExitStack() as stack:
        config_name = keywords.get("model_config_name") or ""
        real = _real_models(path, functions, config_name, stack) if functions else {}
        stand_ins = {
            name: stack.enter_context(_stand_in(name, function, real.get(name)))
            for name, function in functions.items()
        }

        class TestRuntime(Runtime):
            def _adjust(self, options: Options) -> Options:
                return dataclasses.replace(options, stand_ins=stand_ins)

        yield stack.enter_context((TestRuntime if stand_ins else Runtime)(path, **keywords))


def _real_models(
    path: str | os.PathLike[str], names: Container[str], config_name: str, stack: ExitStack
) -> dict[str, ModelSource]:
    """Of a bucket's model that has a stand-in, only the config is downloaded."""
    if not is_url(path):
        return repository.discover(path, config_name)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pb-stand-in-")))
    return {
        name: fetch_config(source, source.remote, folder)
        for name, source in BucketRoot(str(path)).discover(config_name).items()
        if name in names and source.remote
    }


@contextmanager
def _stand_in(name: str, function: Function, real: ModelSource | None) -> Iterator[ModelSource]:
    from pb_stub import stand_in

    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"the stand-in for '{name}' must be a plain function, not {function!r}")
    declared = repository.read_config(real) if real else {}
    config = {field: declared[field] for field in _INTERFACE if field in declared}
    if inspect.isgeneratorfunction(function):
        config["model_transaction_policy"] = {"decoupled": True}
    with tempfile.TemporaryDirectory(prefix="pb-stand-in-") as folder:
        config_file = Path(folder, "config.pbtxt")
        config_file.write_text(str(repository.config_to_proto(config)), encoding="utf-8")
        script = Path(folder, "model.py")
        script.write_text(f"from {stand_in.__name__} import TritonPythonModel\n")
        stand_in.FUNCTIONS[folder] = function
        try:
            yield ModelSource(name, Path(folder), config_file, script)
        finally:
            del stand_in.FUNCTIONS[folder]
