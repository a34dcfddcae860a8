"""Living with the application's signal handlers, which run between any two of our bytecodes."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def is_held(lock: threading.RLock) -> bool:
    """Whether this thread holds `lock`. It is how `threading.Condition` asks."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


@contextmanager
def released(lock: threading.RLock) -> Iterator[None]:
    """Let go of a lock, if the interrupted code below a handler holds it."""
    depth = 0
    with suppress(RuntimeError):  # this thread does not hold it, or not any more
        while True:
            lock.release()
            depth += 1
    try:
        yield
    finally:
        for _ in range(depth):
            lock.acquire()


def is_from_our_code(error: BaseException) -> bool:
    """Whether no frame of the application's, such as a signal handler's, lies on its way."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    return packages <= {"pb_runtime", *sys.stdlib_module_names}
