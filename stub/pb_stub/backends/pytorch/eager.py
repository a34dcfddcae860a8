"""Triton's Python runtime: a model.py that holds an `nn.Module`, with its weights beside it."""

from __future__ import annotations

import importlib.util
import inspect
import itertools
import json
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import triton_python_backend_utils as pb_utils
from pb_stub.backends import settings
from pb_stub.backends.pytorch import archives, naming
from pb_stub.backends.pytorch.arrays import to_argument
from pb_stub.backends.pytorch.options import CPU
from pb_stub.backends.pytorch.program import TorchProgram
from pb_stub.backends.settings import Config

_numbers = itertools.count(1)  # with `in_process`, models share sys.modules
_COMPILE_OPTIONS = "TORCH_COMPILE_OPTIONAL_PARAMETERS"


def load(config: Config, path: Path, device: torch.device | None) -> TorchProgram:
    module = _choose_class(_import(path), path)()
    if (weights := path.with_suffix(".pt")).exists() or weights.is_symlink():
        with archives.FileAtFault(weights):
            if zipfile.is_zipfile(weights):  # older ones are bare pickles
                archives.verify(weights)
            module.load_state_dict(torch.load(weights, map_location=CPU, weights_only=True))
    elif next(module.parameters(), None) is not None:
        pb_utils.Logger.log_info(f"there is no {weights}, so the module keeps its own weights")
    if device is None:
        device = next((parameter.device for parameter in module.parameters()), CPU)
    else:
        module.to(device)
    module.eval()
    places, defaults = _bind(config, module.forward)
    compiled = _compile(config, module)

    def call(inputs: dict[str, Any]) -> Any:
        arguments = list(defaults)
        for name, array in inputs.items():
            arguments[places[name]] = to_argument(array)
        return compiled(*arguments)

    return TorchProgram(call, device)


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"pb_torch_module_{next(_numbers)}", path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.parent))  # for the modules beside it
    sys.modules[spec.name] = source = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    return source


def _choose_class(source: ModuleType, path: Path) -> Any:
    """The first by name that needs no arguments. Triton would also take one that is imported."""
    classes = [
        each
        for _, each in inspect.getmembers(source, inspect.isclass)
        if issubclass(each, torch.nn.Module) and not each.__module__.startswith("torch.")
    ]
    if not classes:
        is_python_model = hasattr(source, "TritonPythonModel")
        hint = '; for its TritonPythonModel, set backend: "python"' if is_python_model else ""
        raise pb_utils.TritonModelException(f"{path} has no subclass of torch.nn.Module{hint}")
    own = [each for each in classes if each.__module__ == source.__name__] or classes
    for each in own:
        if not any(map(_is_required, inspect.signature(each).parameters.values())):
            if len(own) > 1:
                pb_utils.Logger.log_info(f"of the modules in {path}, {each.__name__} is served")
            return each
    raise pb_utils.TritonModelException(
        f"{path}: the module is built with no arguments, but {own[0].__name__} needs some;"
        " give them defaults"
    )


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def _bind(config: Config, forward: Callable[..., Any]) -> tuple[dict[str, int], list[Any]]:
    """The position of each input, and what stands there if a request leaves it out."""
    every = inspect.signature(forward).parameters.values()
    positional = [each for each in every if each.kind < each.VAR_POSITIONAL]
    names = [each.name for each in positional]
    defaults = [None if _is_required(each) else each.default for each in positional]
    by_name = {name: index for index, name in enumerate(names)}
    if any(each.kind == each.VAR_POSITIONAL for each in every):
        more = range(len(naming.entries(config, "input")) - len(names))
        names += [f"*args[{index}]" for index in more]
        defaults += [None for _ in more]
    slots = naming.Places("input", names, by_name)
    places = naming.assign(config, slots)
    for index, parameter in enumerate(positional):
        if _is_required(parameter):
            naming.require(config, places, slots, index)
    return places, defaults


def _compile(config: Config, module: torch.nn.Module) -> Any:
    try:
        options = json.loads(settings.text(config, _COMPILE_OPTIONS) or "{}")
        compiled = torch.compile(module, **options)
    except (ValueError, TypeError, RuntimeError) as error:
        expected = f"a JSON object of torch.compile's options ({error})"
        raise settings.bad_parameter(config, _COMPILE_OPTIONS, expected) from None
    if not options:
        # Nobody has asked for it, so a machine with no C++ compiler runs the module as it is.
        torch._dynamo.config.suppress_errors = True
    return compiled
