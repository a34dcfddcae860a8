"""A model's Python files as they were when it was loaded, whatever is on disk now.

The host gives all the stubs of one loaded version the same file in memory. Whoever imports a
source first appends it there, and everyone runs the first copy of each. So a restarted stub, a
second instance and a spawned worker all run the same code. The exception is a file that changes
while a stub boots: the model has generated that itself, so it is always read from disk.

The file has one line of JSON for each source. A stub that is killed while it appends leaves
half a line, which readers skip.
"""

from __future__ import annotations

import importlib.util
import json
import linecache
import math
import os
import time
from contextlib import suppress
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType

from pb_runtime import linux
from pb_runtime.errors import Code, InferenceError


class Sources:
    def __init__(self, file: int | str) -> None:
        """`file` is a path, or a descriptor that this object then owns."""
        self._file = open(file, "ab+", buffering=0)  # noqa: SIM115 (it lasts as long as the model)
        self._position = 0
        self._kept: dict[str, bytes] = {}
        self._generated: set[str] = set()
        self._first_imports: dict[str, float] = {}  # when each module's name was first kept
        self._imported: set[tuple[str, str]] = set()  # by this process
        self._boot = (math.inf, math.inf)
        self._entry = ""

    def close(self) -> None:
        self._file.close()

    def begin_boot(self, entry: str = "") -> None:
        """A fork keeps the entry file of its template."""
        self._boot, self._entry = (time.time(), math.inf), entry or self._entry

    def end_boot(self) -> None:
        self._boot = (self._boot[0], time.time())

    def read(self, module: str, path: str) -> bytes:
        path = os.path.abspath(path)
        is_reload = (module, path) in self._imported  # the model then wants what is on disk
        self._catch_up()
        if path not in self._generated and not is_reload:
            if path != self._entry and self._boot[0] <= _changed_at(path) <= self._boot[1]:
                self._append(module, path, None)
            elif path not in self._kept:
                self._append(module, path, Path(path).read_bytes().decode("latin-1"))
        self._imported.add((module, path))
        return Path(path).read_bytes() if is_reload or path in self._generated else self._kept[path]

    def has(self, path: str) -> bool:
        self._catch_up()
        return path in self._kept

    def has_below(self, folder: str) -> bool:
        self._catch_up()
        return any(path.startswith(f"{folder}/") for path in list(self._kept))

    def is_intruder(self, module: str, path: str) -> bool:
        """Whether a file has appeared since the load, and would hide a module that was kept."""
        first_import = self._first_imports.get(module, math.inf)
        return first_import < _changed_at(path) < self._boot[0] and path not in self._generated

    def _append(self, module: str, path: str, text: str | None) -> None:
        self._file.write(f"\n{json.dumps([module, path, text, time.time()])}\n".encode())
        self._catch_up()

    def _catch_up(self) -> None:
        start, fd = self._position, self._file.fileno()
        added = os.pread(fd, os.fstat(fd).st_size - start, start)
        *lines, unfinished = added.split(b"\n")
        for line in filter(None, lines):
            with suppress(ValueError):
                module, path, text, when = json.loads(line)
                if text is None:
                    self._generated.add(path)
                else:
                    self._kept.setdefault(path, text.encode("latin-1"))
                    self._first_imports.setdefault(module, when)
        self._position = start + len(added) - len(unfinished)


def compile_source(loader: machinery.SourceFileLoader, data: bytes) -> CodeType:
    """It writes no bytecode, which would hide an edit made within the same second."""
    path = loader.path
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or 0 in data[:2]:
        message = f"{path} is saved as UTF-16, which Python cannot read; save it as UTF-8"
        raise InferenceError(message, Code.INVALID_ARG)
    # Numba files its compiled code under the source's name and date. Code that is no longer
    # what that file holds must not go there, so a source that may ask for it gets another file.
    if b"cache" in data and not is_on_disk(path, data):
        os.write(fd := linux.memfd_create(os.path.basename(path)[:200]), data)
        path = f"/proc/{os.getpid()}/fd/{fd}"
    code = loader.source_to_code(data, path)
    # Tracebacks, `inspect` and the compilers that use it must see the lines that run.
    with suppress(UnicodeDecodeError):  # which the compiler forgives in a comment
        lines = [f"{line}\n" for line in importlib.util.decode_source(data).split("\n")]
        linecache.cache[loader.path] = (len(data), None, lines, loader.path)
    return code


def is_on_disk(path: str, data: bytes) -> bool:
    try:
        return Path(path).read_bytes() == data
    except OSError:
        return False


class SourceFinder(machinery.FileFinder):
    """Finds the modules of one folder as they were at the load, if they have come or gone since."""

    def __init__(self, sources: Sources, folder: str) -> None:
        self._sources = sources
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        stem = os.path.abspath(os.path.join(self.path, fullname.rpartition(".")[2]))
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if self._sources.has(file):
                return importlib.util.spec_from_file_location(fullname, file)
        spec = super().find_spec(fullname, target)
        if spec is None and self._sources.has_below(stem):
            spec = machinery.ModuleSpec(fullname, None)  # a folder with no __init__.py
            spec.submodule_search_locations = [stem]
        elif spec is not None and spec.origin and self._sources.is_intruder(fullname, spec.origin):
            return None
        return spec


def _changed_at(path: str) -> float:
    """A file's clock lags by up to a tick, so one that has just been written seems a bit older."""
    try:
        return os.stat(path).st_ctime + 0.01
    except OSError:
        return -math.inf
