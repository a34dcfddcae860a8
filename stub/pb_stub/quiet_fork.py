"""Keeping the profiler's threads out of the warning that `os.fork` gives from Python 3.12 on.

They hold no lock that a child could need. A model with threads of its own is still warned.
"""

from __future__ import annotations

import _thread
import functools
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

own_threads: set[int] = set()


def install() -> None:
    if sys.version_info >= (3, 12):
        os.fork, os.forkpty = _quiet(os.fork), _quiet(os.forkpty)
        os.register_at_fork(after_in_child=own_threads.clear)


def _quiet(fork: Callable[[], T]) -> Callable[[], T]:
    @functools.wraps(fork)
    def quiet_fork() -> T:
        # The filters belong to the whole process, so they change only with nobody else to see it.
        if not own_threads or sys._current_frames().keys() - own_threads - {_thread.get_ident()}:
            return fork()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = fork()
        for each in caught:
            if each.category is not DeprecationWarning or _has_native_threads():
                with suppress(Warning):  # as in Python, an error here would lose the child's pid
                    warnings.warn(each.message, stacklevel=2)
        return result

    return quiet_fork


def _has_native_threads() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) > 1 + len(own_threads)
    except OSError:
        return False
