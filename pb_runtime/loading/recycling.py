"""Putting a fresh instance in the place of one that has outgrown PB_MAX_RSS_MB.

No request fails. New work goes to the successor from the first moment, and the old
instance keeps what it has begun. If that is nothing, it stops before the successor
boots. If it has streams or sequences, the two run side by side until those end.
"""

from __future__ import annotations

import time

from pb_runtime.host.instance import Instance
from pb_runtime.loop.reactor import Reactor
from pb_runtime.scheduling.pool import InstancePool

_FINALIZE_SECONDS = 30.0


class Handover:
    def __init__(self, reactor: Reactor, pool: InstancePool, old: Instance, new: Instance) -> None:
        """`new` is in the pool already."""
        self._reactor = reactor
        self._pool = pool
        self._old = old
        self._unbooted: Instance | None = new
        new.restarts, old.restarts = old.restarts + 1, 0
        pool.drain(old, self._retire)
        reactor.defer(self._boot_if_busy)  # once the batch that has just ended is off the books

    def _boot_if_busy(self) -> None:
        if self._pool.is_busy(self._old):
            self._boot()

    def _retire(self) -> None:
        deadline = time.monotonic() + _FINALIZE_SECONDS
        self._reactor.offload(lambda: self._old.stop(deadline), self._retired)

    def _retired(self, outcome: object) -> None:
        self._pool.remove(self._old)
        self._boot()

    def _boot(self) -> None:
        new, self._unbooted = self._unbooted, None
        if new is not None:
            new.succeed(self._old)
