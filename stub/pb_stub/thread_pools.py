"""The thread pools of native libraries: their size, and getting them across a fork.

Most libraries read a variable that the host sets. onnxruntime reads none, so its sessions are
given their count as they are made.

A fork has none of its parent's threads, and GNU OpenMP would wait for them for ever. So a template
runs with one thread, and each fork raises the count, unless the model has chosen one. A choice of
1 looks like the template's own, so choices are noted as they are made.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_JOBLIB_POOL = "joblib.externals.loky.reusable_executor"
_OMP_PAUSE_HARD = 2

# In a template: each session, the count that the model gave it, and what makes it anew.
_sessions: weakref.WeakKeyDictionary[Any, tuple[int, Callable[[Any, int], None]]]
_sessions = weakref.WeakKeyDictionary()
_own_variables: set[str] = set()  # that the model has set in the template
_own_torch_threads = 0
_is_template = False
_putenv = os.putenv


def install(is_template: bool) -> None:
    global _is_template
    _is_template = is_template
    if is_template or "PB_THREADS" in os.environ:
        sys.meta_path.insert(0, _AfterImport(_SESSIONS, _size_sessions))
    if is_template:
        sys.meta_path.insert(0, _AfterImport("torch", _note_torch_threads))
        os.putenv = _note_variable  # which `os.environ` calls


def pause() -> None:
    """Before a fork: end the pools that have started in spite of the template's variables."""
    for function in _functions("libgomp", "omp_pause_resource_all"):
        function(_OMP_PAUSE_HARD)
    joblib: Any = sys.modules.get(_JOBLIB_POOL)
    if (executor := getattr(joblib, "_executor", None)) is not None:
        executor.shutdown()
        joblib._executor = None
    for thread in threading.enumerate():
        # It outlives the progress bar of a load, and takes a lock that a fork could inherit.
        if type(thread).__module__ == "tqdm._monitor" and (end := getattr(thread, "exit", None)):
            end()


def resume(variables: dict[str, str | None], threads: int, is_chosen: bool) -> None:
    """In a fork: have the environment and the pools that an instance would have started with.

    A session's weights are shared only while it is the template's, which has one thread. So it
    is made anew only for a count that someone has chosen, and not for a share of the cores.
    """
    global _is_template
    _is_template, os.putenv = False, _putenv
    for name, usual in variables.items():
        if (value := os.environ.get(name) if name in _own_variables else usual) is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    omp_threads = _count_in("OMP_NUM_THREADS") or threads
    mkl_threads = _count_in("MKL_NUM_THREADS") or omp_threads
    for function in _functions("lib[gi]?omp", "omp_set_num_threads"):
        function(omp_threads)
    for function in _functions("libmkl_rt", "MKL_Set_Num_Threads"):
        function(mkl_threads)
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(_own_torch_threads or mkl_threads)  # MKL's count is PyTorch's too
    for session, (own_count, remake) in list(_sessions.items()):
        if (count := own_count or (threads if is_chosen else 1)) > 1:
            remake(session, count)


def _count_in(variable: str) -> int:
    outermost = os.environ.get(variable, "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


def _functions(library: str, name: str) -> Iterator[Any]:
    """That function of each such library that is loaded. Each wheel may bring its own copy."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    for path in set(re.findall(rf" (/.*/{library}[^/\n]*)$", maps, re.MULTILINE)):
        with suppress(OSError, AttributeError):  # its file is gone, or it is too old
            yield getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), name)


def _note_variable(name: Any, value: Any, /) -> None:
    _own_variables.add(text := os.fsdecode(name))
    if text != "TOKENIZERS_PARALLELISM":  # nothing can end that pool, so only a fork may start it
        _putenv(name, value)


def _note_torch_threads(torch: Any) -> None:
    if (usual := getattr(torch, "set_num_threads", None)) is None:
        return

    @functools.wraps(usual)
    def set_num_threads(count: int, /) -> None:
        global _own_torch_threads
        usual(count)
        _own_torch_threads = count

    torch.set_num_threads = set_num_threads


class _AfterImport:
    """Waits for a module to be imported, since most models never do that."""

    def __init__(self, name: str, adapt: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._adapt = adapt

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name != self._name or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        if loader is None:  # a folder of that name, which is no package
            return None
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a zip file has one loader for all its modules
                self._adapt(module)

        loader.exec_module = exec_module
        return spec


def _size_sessions(module: Any) -> None:
    """Both the constructor and `set_providers` make their native session by one method."""
    usual_create = getattr(module.InferenceSession, "_create_inference_session", None)
    if usual_create is None:
        return
    usual_bind = module.IOBinding.__init__

    @functools.wraps(usual_create)
    def create(self: Any, *arguments: Any, **named: Any) -> None:
        options = self._sess_options or module.C.SessionOptions()
        given = options.intra_op_num_threads, options.inter_op_num_threads
        graph = _identity(self._model_path)

        def make(session: Any, count: int) -> None:
            options.intra_op_num_threads = count
            options.inter_op_num_threads = 1 if _is_template else given[1]
            session._sess_options = options
            try:
                usual_create(session, *arguments, **named)
            finally:
                options.intra_op_num_threads, options.inter_op_num_threads = given

        def remake(session: Any, count: int) -> None:
            """If its files have gone or changed, the template's session serves on."""
            if _identity(session._model_path) == graph:
                with suppress(Exception):  # onnxruntime's errors have no common base
                    make(session, count)

        make(self, 1 if _is_template else given[0] or _count_in("PB_THREADS"))
        if _is_template:
            _sessions[self] = given[0], remake

    @functools.wraps(usual_bind)
    def bind(self: Any, session: Any, *arguments: Any, **named: Any) -> None:
        _sessions.pop(session, None)  # a binding works only with the session that it was made for
        usual_bind(self, session, *arguments, **named)

    module.InferenceSession._create_inference_session = create
    module.IOBinding.__init__ = bind


def _identity(path: str | None) -> tuple[int, ...] | None:
    """Of a file's contents. None for a graph that came as bytes."""
    with suppress(OSError):
        if path:
            found = os.stat(path)
            return found.st_ino, found.st_size, found.st_mtime_ns
    return None
