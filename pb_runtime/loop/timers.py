"""Deadlines, behind a timerfd: whichever thread is reading the stubs also runs them.

A caller's deadline is in real time. A stub or a sequence is judged by the host's *own time*,
which leaves out the host's stalls: a stop signal, a debugger, or a thread that keeps the GIL.
"""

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
# The background thread reads the clock twice as often as this, so a longer gap is a stall.
STALL_SECONDS = 0.5
# A timer that runs this late has met a stall that was too short to be seen in that way.
_LATE_SECONDS = 0.05


class Timer:
    __slots__ = ("_timers", "callback", "own_due")

    def __init__(self, timers: Timers, callback: Callable[[], object]) -> None:
        self._timers = timers
        self.callback: Callable[[], object] | None = callback
        self.own_due: float | None = None  # if it goes by the host's own time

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
        self._last_reading = time.monotonic()
        self._stalled = 0.0

    def own_time(self) -> float:
        now = time.monotonic()
        if now - self._last_reading > STALL_SECONDS:
            self._stalled += now - self._last_reading
        self._last_reading = now
        return now - self._stalled

    def judge_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        """As `call_later`, in the host's own time."""
        timer = self.call_later(seconds, callback)
        timer.own_due = self.own_time() + seconds
        return timer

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
            due, _, timer = heapq.heappop(self._heap)
            if timer.callback is not None and (owed := self._time_owed(timer, due)):
                heapq.heappush(self._heap, (time.monotonic() + owed, next(self._order), timer))
                continue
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

    def _time_owed(self, timer: Timer, due: float) -> float:
        """How much longer a timer must wait, to make up for the host's stalls."""
        if timer.own_due is None:
            return 0
        if (left := timer.own_due - self.own_time()) > _LATE_SECONDS:
            return left
        return STALL_SECONDS if time.monotonic() - due > _LATE_SECONDS else 0

    def _arm(self, due: float) -> None:
        delay = max(int(min(due - time.monotonic(), _LONGEST_SLEEP) * 1e9), 1)
        linux.timerfd_settime(self.fd, delay)
        self._armed_for = due
