"""Copying a large array on two cores.

One core cannot use all of the memory's bandwidth. The caller and a helper thread
take chunks from the same list, so a helper that finds no free core takes none and
delays nobody. When `copy` returns, the helper holds neither array.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.arena.cores import other_cores
from pb_runtime.queues import Empty, SimpleQueue

CHUNK = 1 << 20
WORTH_A_THREAD = 4 << 20
_IDLE_SECONDS = 1.0


def copy(target: Array, source: Array) -> None:
    """`target` is contiguous, and has the type and shape of `source`."""
    if source.nbytes < WORTH_A_THREAD or not source.flags.c_contiguous:
        return np.copyto(target, source)
    target, source = target.reshape(-1), source.reshape(-1)
    step = CHUNK // source.itemsize
    share(
        np.copyto,
        ((target[i : i + step], source[i : i + step]) for i in range(0, len(source), step)),
    )


def share(move: Callable[..., object], arguments: Iterable[tuple[Any, ...]]) -> None:
    """Call `move` with each of `arguments`. It must let go of the GIL."""
    chunks = deque(arguments)
    helping = threading.Lock()
    errors: list[Exception] = []

    def assist() -> None:
        with helping:
            try:
                _work_through(chunks.pop, move)
            except Exception as error:
                errors.append(error)

    try:
        _Helper.offer(assist)
        _work_through(chunks.popleft, move)
    finally:
        chunks.clear()
        with helping:
            pass
    if errors:  # or the chunk that the helper had taken would silently stay unwritten
        raise errors.pop()


def _work_through(take: Callable[[], tuple[Any, ...]], move: Callable[..., object]) -> None:
    while True:
        try:
            chunk = take()
        except IndexError:
            return
        move(*chunk)


class _Helper(threading.Thread):
    """Starts with the first large copy, and ends once there has been none for a while."""

    _current: ClassVar[_Helper | None] = None

    def __init__(self) -> None:
        super().__init__(name="pb-copy", daemon=True)
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    @classmethod
    def offer(cls, job: Callable[[], None]) -> None:
        if not (cores := other_cores()):
            return
        with suppress(RuntimeError, OSError):  # no thread to be had, or it has just ended
            helper = cls._current
            if helper is None or not helper.is_alive():  # as it is not in a forked child
                helper = cls._current = cls()
                helper.start()
            os.sched_setaffinity(helper.native_id or -1, cores)
            helper._jobs.put(job)

    def run(self) -> None:
        with suppress(Empty):
            while True:
                self._jobs.get(timeout=_IDLE_SECONDS)()
