"""From the arguments of `Runtime.add` to a model that the catalog can load like any other."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.model_object import KeptObject, ModelObject, PickledObject
from pb_runtime.host.process import OBJECT_VARIABLE, locate
from pb_runtime.loading.roots import Location, Roots
from pb_runtime.options import Options
from pb_runtime.repository import Config, ModelSource, parse_config
from pb_runtime.repository.config import empty_config, is_ensemble
from pb_runtime.repository.discovery import SCRIPT_FILE, Added
from pb_runtime.repository.parsing import parse_json_config

GivenConfig = str | Mapping[str, Any] | None

_MOST_LAYERS = 100  # a proxy may have a `__wrapped__` without end


@dataclass(frozen=True)
class Addition:
    source: ModelSource  # as it was when it was added
    find: Callable[[], ModelSource]  # as it is now

    def close(self) -> None:
        if self.source.added is not None and isinstance(self.source.added.model, PickledObject):
            self.source.added.model.close()


def addition_of(
    name: str, model: object, given: GivenConfig, options: Options, runtime: object
) -> Addition:
    """Raises TypeError for an argument of the wrong type, and else InferenceError."""
    if not isinstance(name, str):
        raise TypeError(f"a model's name is a string, not {name!r}")
    if not name or "/" in name or not name.isprintable():
        raise _invalid(f"{name!r} cannot be a model's name, which is printable and has no slash")
    if OBJECT_VARIABLE in os.environ:
        raise _invalid(
            "a model's process has imported a module that adds models itself; put the call of"
            ' add() in a function, or under `if __name__ == "__main__":`'
        )
    config = _parse(name, given)
    if isinstance(model, (str, os.PathLike)):
        find = partial(
            _find, name, model, Added(None if config is None else json.dumps(config), None), options
        )
        return Addition(find(), find)
    config = config or empty_config()
    sent = (
        None
        if is_ensemble(config) and model is None
        else _send(name, model, config, options, runtime)
    )
    script = Path(locate("pb_stub")).with_name("added") / SCRIPT_FILE
    source = ModelSource(name, Path.cwd(), None, script, added=Added(json.dumps(config), sent))
    return Addition(source, lambda: source)


def _parse(name: str, given: GivenConfig) -> Config | None:
    origin = f"config of model '{name}'"
    if given is None:
        return None
    if isinstance(given, str):
        if given.endswith(".pbtxt") and "\n" not in given:
            raise _invalid(f"{origin} is a file's name; pass the file's text")
        return parse_config(given, origin)
    if not isinstance(given, Mapping):
        raise TypeError(f"config is the text of a config.pbtxt or a dict, not {given!r}")
    if isinstance(parameters := given.get("parameters"), Mapping):
        given = {**given, "parameters": {k: _as_parameter(v) for k, v in parameters.items()}}
    return parse_json_config(json.dumps(given, default=_as_json), origin)


def _as_parameter(value: object) -> object:
    if isinstance(value, Mapping):
        return value
    return {"string_value": str(value).lower() if isinstance(value, bool) else str(value)}


def _as_json(value: object) -> object:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f'a config holds what JSON can, as in "TYPE_FP32", and not {value!r}')


def _find(name: str, location: Location, added: Added, options: Options) -> ModelSource:
    found = Roots([location], options).discover()
    if name not in found and len(found) > 1:
        raise _invalid(f"{location} holds the models {list(found)}; pass the folder of one")
    return replace(found.get(name) or found.popitem()[1], name=name, added=added)


def _send(
    name: str, model: object, config: Config, options: Options, runtime: object
) -> ModelObject:
    """It completes `config` too."""
    hooks = model.func if isinstance(model, partial) and inspect.isclass(model.func) else model
    is_triton_model = callable(getattr(hooks, "execute", None))
    forms = [] if is_triton_model else list(islice(_layers(model), _MOST_LAYERS))
    if not (is_triton_model or forms):
        raise TypeError(
            f"model '{name}' must be a path, a function, or a class or object that has __call__"
            f" or execute; got {model!r}"
        )
    if is_ensemble(config) or config["backend"] not in ("", "python"):
        kind = (
            "an ensemble, so pass None"
            if is_ensemble(config)
            else f"for {config['backend']}, so pass its folder"
        )
        raise _invalid(f"the config of model '{name}' is {kind} as the model")
    config["backend"] = "python"
    yields_async = any(map(inspect.isasyncgenfunction, forms))
    if yields_async or any(map(inspect.isgeneratorfunction, forms)):
        config["model_transaction_policy"] = {"decoupled": True}
    is_async = yields_async or any(map(inspect.iscoroutinefunction, forms))
    if options.in_process:
        return KeptObject(model, is_async)
    from pb_runtime.loading.pickling import pickle_model  # cloudpickle is slow to import

    return pickle_model(name, model, is_async, runtime)


def _layers(model: Any) -> Iterator[Callable[..., Any]]:
    """The functions that a call runs, from the outside in. For a class, an instance's call.

    A decorator's wrapper is often a plain function or an object, whatever it wraps.
    """
    if isinstance(model, partial):
        yield from _layers(model.func)
        return
    kind = model if inspect.isclass(model) else type(model)
    if inspect.isroutine(model):
        yield model
    elif any("__call__" in vars(base) for base in kind.__mro__):
        yield from (kind.__call__, inspect.unwrap(kind.__call__))
    else:
        return
    if (wrapped := getattr(model, "__wrapped__", None)) is not None:
        yield from _layers(wrapped)


def _invalid(message: str) -> InferenceError:
    return InferenceError(message, Code.INVALID_ARG)
