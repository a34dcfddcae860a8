"""Where a model's threads and tasks are now, without the runtime's frames or idle time.

A stack starts at its first frame that is the model's, and leaves out whatever it has called of
ours. So a BLS call shows at the model's line, and an idle stub has no stack.
"""

from __future__ import annotations

import os
import random
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from pb_runtime import errors
from pb_stub.glimpse import FrameCopy, Glimpse, copy_frame
from pb_stub.pacing import Pacing
from pb_stub.quiet_fork import own_threads
from triton_python_backend_utils import _host

Site = tuple[str, str, int]  # a file, a function and a line

# Whose a file is. The runtime calls the COMMON ones too: the standard library, NumPy and msgpack.
OURS, COMMON, INSTALLED, MODELS = range(4)

_HERE = os.path.dirname(__file__)
_OUR_FILES = tuple(f"{os.path.dirname(f)}/" for f in (__file__, errors.__file__, _host.__file__))
_STANDARD_LIBRARY = f"{os.path.dirname(threading.__file__)}/"
_WAITING_FILES = ("/threading.py", "/queue.py", "/selectors.py")
_DEEPEST = 100
# A thread that has had less of a core than this since the last sample is waiting.
_RUNNING_SHARE = 0.05
_LATE_SECONDS = 0.05


class ModelThreads(NamedTuple):
    """What a worker tells its profiler."""

    main: int  # the thread that runs execute()
    tasks: Collection[Any]  # one for each batch of an async execute()
    owes_responses: Callable[[], bool]  # to a request that execute() has returned from
    guest: _host.Host | None  # its host, if it shares the process with other code


class Sighting(NamedTuple):
    thread: str  # "" for the main one
    sites: tuple[Site, ...]  # the outermost first
    is_idle: bool  # a thread of the model's that waits, and that no request waits for


class _Trimmed(NamedTuple):
    sites: tuple[Site, ...]
    is_in_our_call: bool


class StackReader:
    def __init__(self, model: ModelThreads) -> None:
        self.running = 0  # how many of the process's threads ran before the latest sample
        self._model = model
        self._random = random.Random()
        self._clocks: dict[int, int] = {}

    def read(self, glimpse: Glimpse, seconds: float) -> list[Sighting]:
        """`seconds` have passed since the last sample."""
        model, earlier, sightings = self._model, self._clocks, []
        threads = {each.ident: each for each in threading.enumerate() if each.ident}
        self._clocks = {ident: _cpu_ns(each.native_id) for ident, each in threads.items()}
        if not earlier and seconds < _LATE_SECONDS:  # or else one of them has kept the GIL
            earlier = self._clocks
        least = seconds * _RUNNING_SHARE * 1e9
        running = {each for each, ns in self._clocks.items() if ns - earlier.get(each, 0) > least}
        self.running = len(running)
        for ident, frames in glimpse.stacks.items():
            if not self._is_models(ident, frames):
                continue
            sites, is_in_our_call = _trim(reversed(frames))
            if sites and ident == model.main:
                sightings.append(Sighting("", sites, False))
            elif sites:
                thread = threads.get(ident)
                is_busy = is_in_our_call or (
                    not _waits(sites[-1][0])
                    and (thread is None or ident in running or model.owes_responses())
                )
                name = re.sub(r"\d+", "N", thread.name) if thread else "with no name"
                sightings.append(Sighting(f"thread {name}", sites, not is_busy))
        # One task stands for all, or the waits of a hundred would bury the lines that compute.
        if tasks := list(model.tasks):
            sites = _trim(_awaited(self._random.choice(tasks).get_coro())).sites
            sightings += [Sighting("awaiting", sites, False)] if sites else []
        return sightings

    def _is_models(self, thread: int, frames: list[FrameCopy]) -> bool:
        if (guest := self._model.guest) is None or thread == self._model.main:
            return thread not in own_threads
        return any(builtins.get(_host.BUILTIN) is guest for *_, builtins in frames)


@lru_cache(4096)
def owner_of(file: str) -> int:
    if file.startswith(_OUR_FILES):
        return MODELS if file.startswith(f"{_HERE}/backends/") else OURS
    if re.search(r"^<|-packages/numpy/|/msgpack/", file):
        return COMMON
    if "-packages/" in file:
        return INSTALLED
    return COMMON if file.startswith(_STANDARD_LIBRARY) else MODELS


def _waits(file: str) -> bool:
    return file.endswith(_WAITING_FILES) and owner_of(file) == COMMON


def _awaited(work: Any) -> Iterator[FrameCopy]:
    """The frames of a suspended coroutine, and of those that it awaits."""
    while not getattr(work, "cr_running", False):
        frame = getattr(work, "cr_frame", None) or getattr(work, "gi_frame", None)
        if frame is None:
            return
        yield copy_frame(frame)
        if frame.f_code is Pacing.paced.__code__:  # it steps its coroutine without awaiting it
            work = frame.f_locals.get("work")
        else:
            work = getattr(work, "cr_await", None) or getattr(work, "gi_yieldfrom", None)


def _trim(outermost_first: Iterable[FrameCopy]) -> _Trimmed:
    sites: list[Site] = []
    is_in_our_call = False
    for code, line, offset, _ in outermost_first:
        owner = owner_of(code.co_filename)
        if owner == OURS:
            is_in_our_call = True
        elif owner == MODELS or (not is_in_our_call if sites else owner == INSTALLED):
            is_in_our_call = False
            sites.append((code.co_filename, code.co_name, line or _line_before(code, offset)))
    if len(sites) > _DEEPEST:
        sites[_DEEPEST // 2 : 1 - _DEEPEST // 2] = [("<deep>", "...", 0)]
    return _Trimmed(tuple(sites), is_in_our_call)


def _line_before(code: CodeType, offset: int) -> int:
    """The jump at the end of a loop may have no line of its own."""
    lines = [line for start, _, line in code.co_lines() if line and start <= offset]
    return lines[-1] if lines else code.co_firstlineno


def _cpu_ns(thread: int | None) -> int:
    """By the kernel's id for its clock: `pthread_getcpuclockid` crashes on a thread that ended."""
    try:
        return time.clock_gettime_ns(~thread << 3 | 6) if thread else 0
    except OSError:
        return 0
