"""The one interface that a model has to its scheduler, and what those over instances share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection

from pb_runtime.errors import InferenceError
from pb_runtime.host.instance import Instance
from pb_runtime.loop.timers import Timer, Timers
from pb_runtime.request import Request
from pb_runtime.scheduling.pool import InstancePool


class Scheduler(ABC):
    @abstractmethod
    def submit(self, request: Request) -> None:
        """Take a checked request and see to its outcome, or raise InferenceError."""

    @abstractmethod
    def close(self, error: InferenceError) -> None:
        """Fail every request that is still waiting."""

    def abandon(self) -> None:
        """Its state cannot be trusted, and another has its place: never act again."""
        return None

    def continues(self, request: Request) -> bool:
        """Whether `request` belongs to a sequence that is under way here."""
        return False

    def disown(self, request: Request) -> None:
        """`request` has restarted its sequence in a newer model: expect no more of it here."""
        return None

    def has_sequences(self) -> bool:
        return False

    def shortage(self) -> int:
        """How many more instances the requests that wait now could keep busy."""
        return 0


class InstanceScheduler(Scheduler):
    """A scheduler that hands batches to instances. It holds the requests that wait for them."""

    def __init__(self, pool: InstancePool, timers: Timers) -> None:
        self._pool = pool
        self._timers = timers
        self._alarm: Timer | None = None
        self._alarm_ns = 0

    @abstractmethod
    def dispatch(self) -> None:
        """Start whatever can start now."""

    def throttle(self, request: Request) -> None:
        """A waiting request sends nothing; its batch will pass the flag on."""

    def obstacles(self, request: Request) -> list[Collection[Request]]:
        return self._pool.obstacles()

    def instance_changed(self, instance: Instance) -> None:
        if (error := self._pool.outage()) is not None:
            self.close(error)
        self.dispatch()

    def abandon(self) -> None:
        self._timers.cancel_all_of(self)

    def instance_added(self, instance: Instance) -> None: ...

    def instance_removed(self, instance: Instance) -> None: ...

    def needs(self, instance: Instance) -> bool:
        return False

    def _dispatch_at(self, due_ns: int, now_ns: int) -> None:
        if self._alarm is not None and self._alarm.callback is not None:
            if self._alarm_ns <= due_ns:
                return
            self._alarm.cancel()
        self._alarm_ns = due_ns
        self._alarm = self._timers.call_later((due_ns - now_ns) / 1e9, self.dispatch)
