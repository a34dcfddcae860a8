"""The limits that a model sets on its own stubs: time to load, time to execute, and memory.

Time is checked among the reactor's chores, so a request pays for no timer. It is the host's
own time, and a stub that seems late is judged only after its messages have been read. A model
that sets no limit has no watchdog at all.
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
from pb_runtime.loop.timers import Timer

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
        # When each batch, or the load of a stub, began. These are in the host's own time.
        self._started: dict[Batch | Stub, float] = {}
        self._last_look = reactor.timers.own_time()
        self._second_look: Timer | None = None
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
        is_looking_again = self._second_look is not None and self._second_look.callback is not None
        if self._is_late() and not is_looking_again:
            # Whoever runs a timer has first read what the stubs have sent.
            self._second_look = self._reactor.timers.call_later(0, self._judge)
        # An idle stub is left alone: one that starts above the limit would be replaced for ever.
        if stub and instance.state is State.READY and (self._unweighed or stub.session.open):
            self._weigh(stub)

    def _judge(self) -> None:
        stub, limits = self._instance.stub, self._limits
        if stub is None or not self._is_late():
            return
        if self._instance.state is State.READY:
            how = f"overran its PB_EXECUTE_TIMEOUT of {limits.execute_seconds:g} s"
            stub.expire(StubCrashed, how)
        elif self._instance.state is not State.STOPPED:
            stub.expire(
                DeadlineExceeded, f"overran its PB_LOAD_TIMEOUT of {limits.load_seconds:g} s"
            )

    def _is_late(self) -> bool:
        stub, now = self._instance.stub, self._reactor.timers.own_time()
        is_ready = self._instance.state is State.READY
        limit = self._limits.execute_seconds if is_ready else self._limits.load_seconds
        before, self._started = self._started, {}
        if stub is not None and limit:
            for work, began in _work_of(stub, is_ready):
                # What is new since the last look cannot be older than that, stall or no stall.
                first_seen = max(now - (monotonic() - began), self._last_look)
                self._started[work] = before.get(work, first_seen)
            for batch in stub.session.running.values():
                if is_ready and any(each.paused and not each.done for each in batch.requests):
                    self._started[batch] = now  # it is the reader who is slow
        self._last_look = now
        return bool(limit and now > min(self._started.values(), default=now) + limit)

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


def _work_of(stub: Stub, is_ready: bool) -> list[tuple[Batch | Stub, float]]:
    """What a stub is doing, and when each part began in real time."""
    if not is_ready:
        return [(stub, stub.started)]
    return [(batch, batch.requests[0].started_ns / 1e9) for batch in stub.session.running.values()]
