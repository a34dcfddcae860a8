"""A connection's clocks, as gRPC defines them: our pings, the client's pings, and its age."""

from __future__ import annotations

import asyncio
import math
import random
from typing import Protocol

from pb_runtime.server.settings import KeepaliveSettings

_AGE_SPREAD = 0.1  # so that clients that came together do not all reconnect together
_IDLE_PING_SECONDS = 2 * 3600.0  # between a client's pings, where it may not ping without a call
_LEAST_SECONDS = 0.001


class Watched(Protocol):
    @property
    def is_idle(self) -> bool: ...

    def ping(self) -> None: ...

    def stop(self) -> None: ...

    def abort(self) -> None: ...


class Keepalive:
    def __init__(self, settings: KeepaliveSettings, connection: Watched) -> None:
        self._settings = settings
        self._connection = connection
        self._loop = loop = asyncio.get_running_loop()
        self.heard_at = loop.time()  # any byte from the client shows that it is there
        self._pinged_at = -math.inf  # by the client
        self._moved = self._strikes = 0
        self._timers = [loop.call_later(settings.time, self._ping_if_quiet)]
        if settings.age:
            age = settings.age * random.uniform(1 - _AGE_SPREAD, 1 + _AGE_SPREAD)
            self._timers.append(loop.call_later(age, connection.stop))
            if settings.age_grace:
                self._timers.append(loop.call_later(age + settings.age_grace, connection.abort))

    def stop(self) -> None:
        for timer in self._timers:
            timer.cancel()

    def is_pinged_too_often(self, moved: int) -> bool:
        """Call it for each ping. `moved` counts the bytes of messages, and any of them forgives."""
        settings, now = self._settings, self._loop.time()
        may_ping = settings.permit_without_calls or not self._connection.is_idle
        if moved != self._moved:
            self._strikes = 0
        elif now < self._pinged_at + (settings.ping_interval if may_ping else _IDLE_PING_SECONDS):
            self._strikes += 1
        self._moved, self._pinged_at = moved, now
        return 0 < settings.ping_strikes < self._strikes

    def _ping_if_quiet(self) -> None:
        settings, now = self._settings, self._loop.time()
        if (left := self.heard_at + settings.time - now) >= _LEAST_SECONDS:
            self._timers[0] = self._loop.call_later(left, self._ping_if_quiet)
        elif self._connection.is_idle and not settings.permit_without_calls:
            wait = max(settings.time, _LEAST_SECONDS)
            self._timers[0] = self._loop.call_later(wait, self._ping_if_quiet)
        else:
            self._await_answer(self.heard_at, now + settings.timeout)
            self._connection.ping()

    def _await_answer(self, heard_at: float, deadline: float) -> None:
        """It looks in between, since the next ping may be due before the deadline."""
        left = deadline - self._loop.time()
        if self.heard_at != heard_at:
            self._ping_if_quiet()
        elif left < 0:
            self._connection.abort()
        else:
            wait = max(min(left, self._settings.time), _LEAST_SECONDS)
            self._timers[0] = self._loop.call_later(wait, self._await_answer, heard_at, deadline)
