"""Importing a model's file, as Triton's models expect it to be imported.

Its folder is the package `pb_model`, and is on `sys.path` too. So a sibling can be reached as
`import utils` and as `from .utils import x`. The name `model` goes to whatever has it on
`sys.path`, such as a vendored package. Where that is the entry file itself, or nothing,
`import model` gives the module that is running.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from dataclasses import asdict, dataclass
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from pb_runtime.errors import Code, InferenceError
from pb_stub.sources import SourceFinder, SourceLoader, Sources

PACKAGE = "pb_model"
_FOR_WORKERS = "PB_STUB_MODEL"


@dataclass
class Program:
    file: str
    import_path: list[str]
    repository: str  # sources that models share may lie anywhere below it

    def module_name(self, package: str) -> str:
        return f"{package}.{Path(self.file).stem.replace('.', '_')}"


def load_model(sources_fd: int, program: Program) -> Any:
    installed = [entry for entry in sys.path if entry not in program.import_path]
    sys.path += [folder for folder in dict.fromkeys(program.import_path) if folder not in sys.path]
    sources_path = f"/proc/{os.getpid()}/fd/{sources_fd}"
    os.environ[_FOR_WORKERS] = json.dumps([asdict(program), installed, sources_path])
    _install(program, installed, Sources(sources_fd))
    return hooks_of(importlib.import_module(program.module_name(PACKAGE)), program.file)


def prepare_worker() -> None:
    """In a process that the model has started: make its modules importable, as in the stub."""
    program, installed, sources_path = json.loads(os.environ[_FOR_WORKERS])
    _install(Program(**program), installed, Sources(sources_path))


def entry_spec(loader: SourceLoader) -> ModuleSpec:
    spec = ModuleSpec(loader.name, loader, origin=loader.path)
    spec.has_location = True
    return spec


def hooks_of(module: ModuleType, file: str) -> Any:
    """A TritonPythonModel, or the module itself if it has `execute`."""
    model = getattr(module, "TritonPythonModel", module)
    if not callable(getattr(model, "execute", None)):
        raise InferenceError(
            f"Python model {file} does not implement `execute`: define execute(self, requests) in"
            " a class TritonPythonModel, or a function execute(requests)",
            Code.INVALID_ARG,
        )
    return model


def make_package(name: str, folders: list[str], entry: str) -> ModuleType:
    """The package that holds the entry file. `from . import x` also finds that file's names."""
    package = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    package.__path__ = list(folders)

    def from_entry(attribute: str) -> Any:
        if attribute.startswith("__") or not hasattr(sys.modules.get(entry), attribute):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return getattr(sys.modules[entry], attribute)

    vars(package)["__getattr__"] = from_entry
    return package


def _install(program: Program, installed: list[str], sources: Sources) -> None:
    ours = [*program.import_path, program.repository]
    sys.path_hooks.insert(0, partial(_finder_for, sources, ours, installed))
    sys.path_importer_cache.clear()
    sys.meta_path.insert(0, _EntryFinder(program, sources))
    folders = [os.path.dirname(program.file)]
    sys.modules[PACKAGE] = make_package(PACKAGE, folders, program.module_name(PACKAGE))


def _finder_for(
    sources: Sources, ours: list[str], installed: list[str], entry: str
) -> SourceFinder:
    """An environment may lie inside the model's folder, and the model's folder inside a path."""
    folder = Path(os.path.abspath(entry))
    holders = [each for each in ours + installed if folder.is_relative_to(each)]
    is_ours = holders and max(holders, key=len) in ours and "site-packages" not in folder.parts
    if not (is_ours or entry in ours) or folder.is_file():  # such as a zip archive
        raise ImportError("not a folder of the model's")
    return SourceFinder(sources, entry)


class _EntryFinder:
    """Finds the entry file by its own name, and by the name `model` if nothing else has that."""

    def __init__(self, program: Program, sources: Sources) -> None:
        self._name = program.module_name(PACKAGE)
        self._file = program.file
        self._sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == self._name:
            return entry_spec(SourceLoader(self._sources, name, self._file))
        if name == "model":
            other = PathFinder.find_spec(name)
            if other is None or os.path.abspath(other.origin or "") == self._file:
                return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        entry = sys.modules["model"] = importlib.import_module(self._name)
        entry.__path__ = [os.path.dirname(self._file)]  # for `from model.utils import x`
