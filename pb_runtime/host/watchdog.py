"""The limits that a model sets on its own stubs: time to load, time to execute, and memory.

Time is checked among the reactor's chores, so a request pays for no timer. A
model that sets no limit has no watchdog at all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from pb_runtime.errors import DeadlineExceeded, StubCrashed
from pb_runtime.host.batch import Batch
from pb_runtime.host.instance import Instance, State
from pb_runtime.host.stub import Stub
from pb_runtime.loop.reactor import Reactor

# Between two readings of a stub's memory. A reading costs about as much as a small request.
_WEIGHING_SECONDS = 0.002


@dataclass(frozen=True)
class Limits:
    load_seconds: float | None = None
    execute_seconds: float | None = None
    private_bytes: int | None = None


class Watchdog:
    def __init__(
        self, reactor: Reactor, instance: Instance, limits: Limits, on_leak: Callable[[int], None]
    ) -> None:
        """`on_leak` is called at most once, with the stub's private bytes."""
        self._reactor = reactor
        self._instance = instance
        self._limits = limits
        self._on_leak = on_leak
        self._most_bytes = limits.private_bytes
        self._started: dict[Batch, float] = {}
        self._next_weighing = 0.0
        self._unweighed = False  # a batch has ended since the last reading
        self._record_batch = instance.on_executed
        if limits.private_bytes:
            instance.on_executed = self._executed
        reactor.chores.add(self._look)

    def _look(self) -> None:
        instance, stub = self._instance, self._instance.stub
        if instance.state is State.STOPPED:
            return self._reactor.chores.remove(self._look)
        if stub is None:
            return self._started.clear()
        if instance.state is not State.READY:
            return self._check_load(stub)
        self._check_execute(stub)
        # An idle stub is left alone: one that starts above the limit would be replaced for ever.
        if self._unweighed or stub.session.open:
            self._weigh(stub)

    def _check_load(self, stub: Stub) -> None:
        limit = self._limits.load_seconds
        if limit and monotonic() > stub.started + limit:
            stub.expire(DeadlineExceeded, f"overran its PB_LOAD_TIMEOUT of {limit:g} s")

    def _check_execute(self, stub: Stub) -> None:
        limit, now = self._limits.execute_seconds, monotonic()
        if not limit:
            return
        before, self._started = self._started, {}
        for batch in stub.session.running.values():
            if any(request.paused and not request.done for request in batch.requests):
                self._started[batch] = now  # it is the reader who is slow
            else:
                self._started[batch] = before.get(batch, batch.requests[0].started_ns / 1e9)
        if now > min(self._started.values(), default=now) + limit:
            stub.expire(StubCrashed, f"overran its PB_EXECUTE_TIMEOUT of {limit:g} s")

    def _executed(self, batch: Batch) -> None:
        self._record_batch(batch)
        self._unweighed = True
        if monotonic() >= self._next_weighing and self._instance.stub is not None:
            self._weigh(self._instance.stub)

    def _weigh(self, stub: Stub) -> None:
        self._unweighed, self._next_weighing = False, monotonic() + _WEIGHING_SECONDS
        if self._most_bytes and (size := stub.private_bytes()) > self._most_bytes:
            self._most_bytes = None
            self._on_leak(size)
