"""Importing a model's file, as Triton's models expect it to be imported.

It is the module `pb_model.model`, and a package too, whose folder is also on `sys.path`. So a
sibling can be reached as `import utils` and as `from .utils import x`. The name `model` goes to
whatever has it on `sys.path`, such as a vendored package. Where that is the entry file itself, or
nothing, `model` is another name for the module that is running.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pb_runtime.errors import Code, InferenceError
from pb_stub.sources import SourceFinder, Sources, compile_source, is_on_disk

PACKAGE = "pb_model"
_FOR_WORKERS, _SOURCES = "PB_STUB_MODEL", "PB_STUB_SOURCES"
_HERE = os.path.dirname(os.path.realpath(__file__))


@dataclass
class Program:
    file: str
    import_path: list[str]
    host_path: Sequence[str] = ()

    @property
    def stem(self) -> str:
        return Path(self.file).stem.replace(".", "_")

    def spec(self, loader: SourceFileLoader) -> ModuleSpec | None:
        folders = [os.path.dirname(self.file)]
        return importlib.util.spec_from_file_location(
            loader.name, self.file, loader=loader, submodule_search_locations=folders
        )

    def yields_model_to(self, other: ModuleSpec | None) -> bool:
        """Whether what `import model` would find is a module of its own, and no folder of data."""
        if other is None or other.origin is None:
            folders = (other and other.submodule_search_locations) or []
            return any(next(Path(folder).rglob("*.py"), None) for folder in folders)
        return os.path.realpath(other.origin) != os.path.realpath(self.file)


class Alias:
    """The loader of a name that stands for another module, so that both are one."""

    def __init__(self, real_name: str) -> None:
        self._real_name = real_name

    def spec(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._real_name)


def load_model(sources: Sources, sources_fd: int, program: Program) -> Any:
    installed = [_HERE, *(entry for entry in sys.path if entry not in program.import_path)]
    sys.path[:] = dict.fromkeys(_search_path(program))
    os.environ[_FOR_WORKERS] = json.dumps([asdict(program), installed])
    point_workers_at(sources_fd)
    _Importer(program, installed, sources).install()
    return hooks_of(importlib.import_module(f"{PACKAGE}.{program.stem}"), program.file)


def _search_path(program: Program) -> list[str]:
    """A folder's own modules come before the host's. An object imports as it did in the host."""
    if "PB_STUB_OBJECT" in os.environ:
        return [sys.path[0], *program.host_path, *sys.path]  # the shims stay first
    return [*sys.path, *program.import_path, *program.host_path]


def point_workers_at(sources_fd: int) -> None:
    """Have the processes that the model starts read its sources through this one."""
    os.environ[_SOURCES] = f"/proc/{os.getpid()}/fd/{sources_fd}"


def prepare_worker() -> None:
    """In a process that the model has started: make its modules importable, as in the stub."""
    program, installed = json.loads(os.environ[_FOR_WORKERS])
    _Importer(Program(**program), installed, Sources(os.environ[_SOURCES])).install()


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


class _Importer:
    """Finds the entry file under each of its names, and keeps the sources that it runs."""

    def __init__(self, program: Program, installed: list[str], sources: Sources) -> None:
        self._program = program
        self._name = f"{PACKAGE}.{program.stem}"
        self._sources = sources
        self._own = tuple(
            f"{form(f)}/" for f in program.import_path for form in (str, os.path.realpath)
        )
        self._installed = tuple(os.path.join(entry, "") for entry in installed if entry)

    def install(self) -> None:
        sys.modules[PACKAGE] = importlib.util.module_from_spec(
            ModuleSpec(PACKAGE, None, is_package=True)
        )
        sys.meta_path.insert(0, self)
        sys.path_hooks.insert(0, self._finder_for)
        sys.path_importer_cache.clear()
        from_disk = SourceFileLoader.get_code

        # On the class, so that it also serves a model that calls `spec_from_file_location`.
        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            path = os.path.abspath(loader.path)
            if self._is_installed(path):
                return from_disk(loader, fullname)
            data = self._sources.read(fullname, path)
            # Outside the model's folder may lie a large checkout, which needs its bytecode.
            if not path.startswith(self._own) and is_on_disk(path, data):
                return from_disk(loader, fullname)
            return compile_source(loader, data)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == self._name:
            return self._program.spec(SourceFileLoader(name, self._program.file))
        if name == f"{self._name}.{self._program.stem}":  # a sibling's `from .model import x`
            return Alias(self._name).spec(name)
        if name == "model":
            # The folder of shims has a model.py, for workers.
            entries = [entry for entry in sys.path if entry != os.path.join(_HERE, "shims")]
            other = PathFinder.find_spec(name, entries)
            return other if self._program.yields_model_to(other) else Alias(self._name).spec(name)
        if name.startswith("model.") and sys.modules.get("model") is sys.modules.get(
            self._name, self
        ):
            real_name = self._name + name.removeprefix("model")
            return Alias(real_name).spec(name) if importlib.util.find_spec(real_name) else None
        return None

    def _finder_for(self, entry: str) -> SourceFinder:
        folder = os.path.abspath(entry)
        is_folder = os.path.isdir(folder) or self._sources.has_below(folder)
        if not (entry and is_folder) or self._is_installed(f"{folder}/"):
            raise ImportError("not a folder of the model's")
        return SourceFinder(self._sources, entry)

    def _is_installed(self, path: str) -> bool:
        """An environment may lie inside the model's folder, and that folder inside a path entry."""
        holders = [each for each in self._own + self._installed if path.startswith(each)]
        if holders and max(holders, key=len) in self._own:
            return "-packages/" in path.removeprefix(max(holders, key=len))
        return bool(holders) or "-packages/" in path
