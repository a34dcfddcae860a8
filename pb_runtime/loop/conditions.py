"""Waiting for the runtime's state to change, without polling.

The state changes only in steps under the lock, so each condition is asked after such a step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pb_runtime.queues import Empty, SimpleQueue

_LONGEST_WAIT = 1e9  # seconds; a lock cannot wait for ever by number


class Conditions:
    def __init__(self, lock: threading.RLock) -> None:
        self.pending: dict[Callable[[], object], Callable[[], object]] = {}  # by their actions
        self._lock = lock
        self._closed = False

    def when(self, condition: Callable[[], object], action: Callable[[], object]) -> None:
        """Run `action` once, after the first step that makes `condition` true."""
        self.pending[action] = condition

    def wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Block until `condition`, for `seconds`, or until the runtime closes. Say if it holds."""
        gate: SimpleQueue[None] = SimpleQueue()
        wake = partial(gate.put, None)
        try:
            with self._lock:
                if condition() or self._closed:
                    return bool(condition())
                self.when(lambda: condition() or self._closed, wake)
            with suppress(Empty):
                gate.get(timeout=None if seconds is None else min(max(seconds, 0), _LONGEST_WAIT))
        finally:
            with self._lock:
                self.pending.pop(wake, None)
        with self._lock:
            return bool(condition())

    def review(self) -> None:
        """Run the actions whose conditions have come true."""
        for action, condition in list(self.pending.items()):
            if condition() and self.pending.pop(action, None):
                action()

    def close(self) -> None:
        self._closed = True
        self.review()
