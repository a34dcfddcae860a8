"""The threads that do what must not run under the lock: page reservation and device copies.

One worker is always idle, and starts the next before it begins a job. So handing a job over is
only a `put`, and a long job keeps no other waiting.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from pb_runtime.errors import InferenceError, restate
from pb_runtime.log import log
from pb_runtime.queues import SimpleQueue

T = TypeVar("T")

_MOST_WORKERS = 64
_MOST_IDLE = 2


class Offload(Protocol):
    def __call__(self, slow: Callable[[], T], then: Callable[[T | InferenceError], object]) -> None:
        """Run `slow` on a worker, and then `then` under the lock, with its result or its error."""


class Workers:
    def __init__(self, lock: threading.RLock, after_step: Callable[[], object]) -> None:
        self._lock = lock
        self._after_step = after_step
        self._closed = False
        # A job is a list, so that each part can be dropped in time, with the blocks that it holds.
        self._jobs: SimpleQueue[list[Any] | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._idle: set[threading.Thread] = set()
        self._add_thread()

    def offload(self, slow: Callable[[], T], then: Callable[[T | InferenceError], object]) -> None:
        self._jobs.put([slow, then])

    def close(self) -> None:
        """Each worker ends once the jobs that are queued have been taken."""
        self._closed = True
        self._jobs.put(None)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="pb-worker", daemon=True)
        self._idle.add(thread)
        try:
            thread.start()
        except RuntimeError:
            self._idle.discard(thread)
            raise

    def _work(self) -> None:
        me = threading.current_thread()
        self._threads.add(me)
        while (job := self._jobs.get()) is not None:
            self._idle.discard(me)
            if not self._idle and len(self._threads) < _MOST_WORKERS:
                with suppress(RuntimeError):  # with no thread to be had, jobs wait their turn
                    self._add_thread()
            self._run(job)
            if len(self._idle) >= _MOST_IDLE:
                return self._threads.discard(me)
            self._idle.add(me)
        self._jobs.put(None)

    def _run(self, job: list[Any]) -> None:
        try:
            job.append(job.pop(0)())
        except InferenceError as error:
            job.append(restate(error))
        except Exception as error:
            job.append(InferenceError(f"{type(error).__name__}: {error}"))
        with self._lock:
            if not self._closed:
                run_safely(partial(job.pop(0), job.pop()))
                run_safely(self._after_step)
        job.clear()


def run_safely(step: Callable[[], object]) -> None:
    """On our own threads, an exception has no caller to go to."""
    try:
        step()
    except Exception as error:
        log.exception("internal error in the runtime", error)


class Line:
    """Steps that run under the lock in the order given, each after its slow part, if it has one."""

    def __init__(self, offload: Offload) -> None:
        self.waiting: deque[tuple[Callable[[Any], object], Callable[[], object] | None]] = deque()
        self._offload = offload

    def add(
        self, step: Callable[[InferenceError | None], object], slow: Callable[[], None] | None
    ) -> None:
        """`step` gets the slow part's error, or None."""
        self.waiting.append((step, slow))
        if len(self.waiting) == 1:
            self._advance()

    def _advance(self) -> None:
        while self.waiting:
            if (slow := self.waiting[0][1]) is not None:
                self.waiting[0] = (self.waiting[0][0], None)
                return self._offload(slow, self._resume)
            self._finish(None)

    def _resume(self, outcome: object) -> None:
        self._finish(outcome)
        self._advance()

    def _finish(self, outcome: object) -> None:
        # The step stays in the line while it runs, so that one that it adds waits for it.
        try:
            self.waiting[0][0](outcome)
        finally:
            self.waiting.popleft()
