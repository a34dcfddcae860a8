"""The thread pools of native libraries: their size, and getting them across a fork.

Most libraries read a variable that the host sets. onnxruntime reads none, so its sessions are
given their count as they are made.

A fork has none of its parent's threads, and GNU OpenMP would wait for them for ever. So a template
runs with one thread, and each fork raises the count.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_OMP_PAUSE_HARD = 2

# In a template: each session, the count that the model gave it, and what makes it anew.
_sessions: weakref.WeakKeyDictionary[Any, tuple[int, Callable[[Any, int], None]]]
_sessions = weakref.WeakKeyDictionary()
_is_template = False


def install(is_template: bool) -> None:
    global _is_template
    _is_template = is_template
    if is_template or "PB_THREADS" in os.environ:
        sys.meta_path.insert(0, _SessionFinder())


def pause() -> None:
    """Before a fork: end the pool of a model that has raised OpenMP's count for itself."""
    for function in _functions("libgomp", "omp_pause_resource_all"):
        function(_OMP_PAUSE_HARD)


def resume(variables: dict[str, str | None], threads: int, is_chosen: bool) -> None:
    """In a fork: have the environment and the pools that an instance would have started with.

    A session's weights are shared only while it is the template's, which has one thread. So it
    is made anew only for a count that someone has chosen, and not for a share of the cores.
    """
    global _is_template
    _is_template = False
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    torch = sys.modules.get("torch")
    if torch is None or torch.get_num_threads() == 1:  # or else the model has chosen
        if torch is not None:
            torch.set_num_threads(threads)
        for function in _functions("lib[gi]?omp", "omp_set_num_threads"):
            function(threads)
        for function in _functions("libmkl_rt", "MKL_Set_Num_Threads"):
            function(threads)
    for session, (own_count, remake) in list(_sessions.items()):
        if (count := own_count or (threads if is_chosen else 1)) > 1:
            remake(session, count)


def _functions(library: str, name: str) -> Iterator[Any]:
    """That function of each such library that is loaded. Each wheel may bring its own copy."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    for path in set(re.findall(rf" (/.*/{library}[^/\n]*)$", maps, re.MULTILINE)):
        with suppress(OSError, AttributeError):  # its file is gone, or it is too old
            yield getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), name)


class _SessionFinder:
    """Waits for onnxruntime to be imported, since most models never do that."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name != _SESSIONS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _size_sessions(module)

        loader.exec_module = exec_module
        return spec


def _size_sessions(module: Any) -> None:
    usual = module.InferenceSession.__init__

    @functools.wraps(usual)
    def init(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *rest: Any, **named: Any
    ) -> None:
        options = module.C.SessionOptions() if sess_options is None else sess_options
        given = options.intra_op_num_threads, options.inter_op_num_threads

        def make(session: Any, count: int) -> None:
            options.intra_op_num_threads = count
            options.inter_op_num_threads = 1 if _is_template else given[1]
            try:
                usual(session, path_or_bytes, options, *rest, **named)
            finally:
                options.intra_op_num_threads, options.inter_op_num_threads = given

        make(self, 1 if _is_template else given[0] or int(os.environ.get("PB_THREADS", 0)))
        if _is_template:
            _sessions[self] = given[0], make

    module.InferenceSession.__init__ = init
