"""Ending a load or a request that hangs, with an error that says where the model was.

A smoke test does one thing at a time, so every stub that is busy is busy with that.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pb_runtime.errors import DeadlineExceeded
from pb_runtime.host.instance import State
from pb_runtime.host.stub import Stub
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.timers import Timer
from pb_runtime.models.router import Router

# A load may be between two stubs when its time is up.
_AGAIN_SECONDS = 0.25
_EXIT_SECONDS = 5.0


@contextmanager
def time_limit(router: Router, reactor: Reactor, seconds: float | None, how: str) -> Iterator[None]:
    if seconds is None:
        yield
        return
    timer: Timer
    ended: set[Stub] = set()

    def expire() -> None:
        nonlocal timer
        timer = reactor.timers.call_later(_AGAIN_SECONDS, expire)
        for entry in router.entries.values():
            for model in (*entry.versions.values(), *entry.booting):
                for instance in model.pool.processes():
                    stub = instance.stub
                    if stub and (instance.state is not State.READY or stub.session.open):
                        stub.expire(DeadlineExceeded, how)
                        ended.add(stub)

    with reactor.lock:
        timer = reactor.timers.judge_later(seconds, expire)
    try:
        yield
    finally:
        with reactor.lock:
            timer.cancel()
        for stub in ended:  # or a BLS callee's end would be blamed on whatever comes next
            stub.exited.wait(_EXIT_SECONDS)
