"""Putting a fresh instance in the place of one that has outgrown PB_MAX_RSS_MB.

No request fails. New work goes to the successor from the first moment, and the old
instance keeps what it has begun. If that is nothing, it stops before the successor
boots. If it has streams or sequences, the two run side by side until those end.
"""

from __future__ import annotations

from collections.abc import Callable

from pb_runtime.host.instance import Instance
from pb_runtime.loop.reactor import Reactor
from pb_runtime.scheduling.pool import InstancePool


class Handover:
    def __init__(
        self,
        reactor: Reactor,
        pool: InstancePool,
        old: Instance,
        new: Instance,
        on_gone: Callable[[], object],
    ) -> None:
        """`new` is in the pool already."""
        self._pool = pool
        self._old = old
        self._on_gone = on_gone
        self._unbooted: Instance | None = new
        new.restarts, old.restarts = old.restarts + 1, 0
        pool.retire(old, self._retired)
        reactor.defer(self._boot_if_busy)  # once the batch that has just ended is off the books

    def _boot_if_busy(self) -> None:
        if self._pool.is_busy(self._old):
            self._boot()

    def _retired(self) -> None:
        self._on_gone()
        self._boot()

    def _boot(self) -> None:
        new, self._unbooted = self._unbooted, None
        if new is not None:
            new.start_in_background()
