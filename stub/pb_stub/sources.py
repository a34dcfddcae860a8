"""A model's Python files as they were when it was loaded, whatever is on disk now.

The host gives all the stubs of one loaded version the same file in memory. Whoever imports a
source first appends it there, and everyone runs the first copy of each. So a restarted stub, a
second instance and a spawned worker all run the same code.

The file has one line of JSON for each source. A stub that is killed while it appends leaves
half a line, which readers skip.
"""

from __future__ import annotations

import importlib.util
import json
import linecache
import os
from contextlib import suppress
from functools import partial
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType

from pb_runtime.errors import Code, InferenceError


class Sources:
    def __init__(self, file: int | str) -> None:
        """`file` is a path, or a descriptor that this object then owns."""
        self._file = open(file, "ab+", buffering=0)  # noqa: SIM115 (it lasts as long as the model)
        self._known: dict[str, bytes] = {}
        self._position = 0
        self._imported: set[tuple[str, str]] = set()

    def close(self) -> None:
        self._file.close()

    def read(self, module: str, path: str) -> bytes:
        path = os.path.abspath(path)
        if (module, path) in self._imported:  # the model reloads it, and so wants what is on disk
            return Path(path).read_bytes()
        if path not in self.paths():
            line = json.dumps([path, Path(path).read_bytes().decode("latin-1")])
            self._file.write(f"\n{line}\n".encode())
            self._catch_up()
        self._imported.add((module, path))
        return self._known[path]

    def paths(self) -> list[str]:
        self._catch_up()
        return list(self._known)

    def _catch_up(self) -> None:
        start, fd = self._position, self._file.fileno()
        added = os.pread(fd, os.fstat(fd).st_size - start, start)
        *lines, unfinished = added.split(b"\n")
        for line in filter(None, lines):
            with suppress(ValueError):
                path, text = json.loads(line)
                self._known.setdefault(path, text.encode("latin-1"))
        self._position = start + len(added) - len(unfinished)


class SourceLoader(machinery.SourceFileLoader):
    """It writes no bytecode, which would hide an edit made within the same second."""

    def __init__(self, sources: Sources, name: str, path: str) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_code(self, fullname: str) -> CodeType:
        data = self._sources.read(fullname, self.path)
        if data.startswith((b"\xff\xfe", b"\xfe\xff")) or 0 in data[:2]:
            message = f"{self.path} is saved as UTF-16, which Python cannot read; save it as UTF-8"
            raise InferenceError(message, Code.INVALID_ARG)
        code = self.source_to_code(data, self.path)
        # Tracebacks, `inspect` and the compilers that use it must see the lines that run.
        with suppress(UnicodeDecodeError):  # which the compiler forgives in a comment
            lines = [f"{line}\n" for line in importlib.util.decode_source(data).split("\n")]
            linecache.cache[self.path] = (len(data), None, lines, self.path)
        return code


class SourceFinder(machinery.FileFinder):
    """Finds the modules of one folder, those that have been deleted since they were loaded too."""

    def __init__(self, sources: Sources, folder: str) -> None:
        self._sources = sources
        self._loader = partial(SourceLoader, sources)
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (self._loader, machinery.SOURCE_SUFFIXES),  # type: ignore[arg-type]
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        stem = os.path.abspath(os.path.join(self.path, fullname.rpartition(".")[2]))
        loaded = self._sources.paths()
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if file in loaded:
                loader = self._loader(fullname, file)
                return importlib.util.spec_from_file_location(fullname, file, loader=loader)
        spec = super().find_spec(fullname, target)
        if spec is None and any(file.startswith(f"{stem}/") for file in loaded):
            spec = machinery.ModuleSpec(fullname, None)  # a folder with no __init__.py
            spec.submodule_search_locations = [stem]
        return spec
