"""Importing a model's files into a process that it shares with other models.

Each instance gets a package of its own: model.py is `<package>.model`, and its sibling
utils.py is `<package>.utils`. Its modules have their own builtins, whose `__import__`
turns `import utils` into that, and which name the host for any thread that runs their code.
"""

from __future__ import annotations

import builtins
import importlib.util
import itertools
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from pb_stub.loader import Alias, Program, hooks_of
from pb_stub.sources import Sources, compile_source
from triton_python_backend_utils import _host

_numbers = itertools.count(1)


class _Loader(SourceFileLoader):
    def __init__(
        self, sources: Sources, name: str, path: str, own_builtins: dict[str, Any]
    ) -> None:
        super().__init__(name, path)
        self._sources = sources
        self._builtins = own_builtins

    def get_code(self, fullname: str) -> CodeType:
        return compile_source(self, self._sources.read(fullname, self.path))

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


class PrivateModules:
    def __init__(self, host: _host.Host, sources: Sources) -> None:
        self._package = f"_pb_instance_{next(_numbers)}"
        self._builtins = vars(builtins) | {"__import__": self._import, _host.BUILTIN: host}
        self._program = Program("", [])
        self._entry = ""
        self._folders: list[str] = []
        self._sources = sources
        self._is_sibling: dict[str, bool] = {}

    def load_model(self, program: Program) -> Any:
        self._program, self._folders = program, program.import_path
        self._entry = f"{self._package}.{program.stem}"
        importlib.invalidate_caches()
        package = sys.modules[self._package] = ModuleType(self._package)
        package.__path__ = list(self._folders)
        sys.meta_path.insert(0, self)
        sys.path += self._folders  # for what imports by name, as pickle does
        return hooks_of(importlib.import_module(self._entry), program.file)

    def close(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)
            for folder in self._folders:
                sys.path.remove(folder)
        for name in list(sys.modules):
            if name.partition(".")[0] == self._package:
                sys.modules.pop(name, None)
        self._sources.close()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(f"{self._package}."):
            return None
        if name == self._entry:
            return self._program.spec(
                _Loader(self._sources, name, self._program.file, self._builtins)
            )
        if name == f"{self._entry}.{self._program.stem}":  # a sibling's `from .model import x`
            return Alias(self._entry).spec(name)
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(self._sources, name, spec.loader.path, self._builtins)
        return spec

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if not level and top == "model" and self._claims_model():
            real_name = self._entry + name.removeprefix(top)
            module = builtins.__import__(real_name, fromlist=fromlist or ())
            return module if fromlist else sys.modules[self._entry]
        if not level and top not in self._is_sibling:
            self._is_sibling[top] = self._finds_sibling(top)
        if level or not self._is_sibling[top]:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = builtins.__import__(f"{self._package}.{name}", fromlist=fromlist or ())
        return module if fromlist else sys.modules[f"{self._package}.{top}"]

    def _claims_model(self) -> bool:
        """Whether `import model` means the entry file, and no other module of the model's."""
        own = [entry for entry in sys.path if entry.startswith(tuple(self._folders))]
        found = PathFinder.find_spec("model", own)
        if found is None or not self._program.yields_model_to(found):
            return True
        sibling = PathFinder.find_spec("model", self._folders)
        self._is_sibling["model"] = sibling is not None and sibling.origin == found.origin
        return False

    def _finds_sibling(self, name: str) -> bool:
        """As in a stub, what is installed comes first. The caller's own modules do not."""
        sibling = PathFinder.find_spec(name, self._folders)
        if sibling is None or name in sys.stdlib_module_names:
            return False
        installed = [entry for entry in sys.path if entry.endswith("-packages")]
        return PathFinder.find_spec(name, installed) is None
