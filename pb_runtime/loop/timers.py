"""Deadlines, behind a timerfd: whichever thread is reading the stubs also runs them."""

from __future__ import annotations

import heapq
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress

from pb_runtime import linux

_NEVER = float("inf")
_LONGEST_SLEEP = 86400.0


class Timer:
    __slots__ = ("_timers", "callback")

    def __init__(self, timers: Timers, callback: Callable[[], object]) -> None:
        self._timers = timers
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        if self.callback is not None:
            self.callback = None
            self._timers.cancelled += 1


class Timers:
    fd = -1

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self.fd = linux.timerfd_create()  # epoll's own timeout counts only whole milliseconds
        self.cancelled = 0
        self._order = itertools.count()
        self._armed_for = _NEVER

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        if self.cancelled > 64 + len(self._heap) // 2:
            self._heap = sorted(entry for entry in self._heap if entry[2].callback)
            self.cancelled = 0
        timer = Timer(self, callback)
        due = time.monotonic() + seconds
        heapq.heappush(self._heap, (due, next(self._order), timer))
        if due < self._armed_for:
            self._arm(due)
        return timer

    def cancel_all_of(self, owner: object) -> None:
        """Cancel each timer that would call a method of `owner`."""
        for _, _, timer in self._heap:
            method = getattr(timer.callback, "func", timer.callback)
            if getattr(method, "__self__", None) is owner:
                timer.cancel()

    def run_due(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.fd, 8)
        self._armed_for = _NEVER
        while self._heap and (
            self._heap[0][2].callback is None or self._heap[0][0] <= time.monotonic()
        ):
            timer = heapq.heappop(self._heap)[2]
            callback, timer.callback = timer.callback, None
            if callback is None:
                self.cancelled -= 1
            else:
                callback()
        self.rearm()

    def rearm(self) -> None:
        """Set the descriptor for the first timer, whatever it was set for."""
        self._armed_for = _NEVER
        if self._heap:
            self._arm(self._heap[0][0])

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        self._heap.clear()
        if fd >= 0:
            os.close(fd)

    __del__ = close

    def _arm(self, due: float) -> None:
        delay = max(int(min(due - time.monotonic(), _LONGEST_SLEEP) * 1e9), 1)
        linux.timerfd_settime(self.fd, delay)
        self._armed_for = due
