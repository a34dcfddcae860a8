"""Putting a fresh instance in the place of one that has outgrown PB_MAX_RSS_MB.

No request fails. New work goes to the successor from the first moment, and the old
instance keeps what it has begun. If that is nothing, it stops before the successor
boots. If it has streams or sequences, the two run side by side until those end.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from pb_runtime.host.instance import Instance
from pb_runtime.loop.reactor import Reactor
from pb_runtime.models.model import Model
from pb_runtime.scheduling.base import InstanceScheduler

_FINALIZE_SECONDS = 30.0


class Handover:
    def __init__(self, reactor: Reactor, model: Model, old: Instance, new: Instance) -> None:
        self._reactor = reactor
        self._model = model
        self._old = old
        self._boot: Callable[[], None] | None = lambda: new.succeed(old)
        new.restarts, old.restarts = old.restarts + 1, 0
        self._scheduler().replace(old, new)
        reactor.chores.add(self._look)
        reactor.defer(self._look)

    def _look(self) -> None:
        if self._look not in self._reactor.chores:
            return
        if self._model.closed:
            return self._reactor.chores.remove(self._look)
        if self._old.has_work() or self._scheduler().needs(self._old):
            return self._boot_once()
        try:
            threading.Thread(target=self._retire, name="pb-retire", daemon=True).start()
        except RuntimeError:  # the successor says so, and the next look tries again
            return self._boot_once()
        self._reactor.chores.remove(self._look)

    def _retire(self) -> None:
        self._old.stop(time.monotonic() + _FINALIZE_SECONDS)
        with self._reactor.lock:
            # A new list, because readiness is asked without the lock.
            self._model.instances = [i for i in self._model.instances if i is not self._old]
            self._scheduler().forget(self._old)
            self._boot_once()

    def _boot_once(self) -> None:
        boot, self._boot = self._boot, None
        if boot is not None:
            boot()

    def _scheduler(self) -> InstanceScheduler:
        assert isinstance(self._model.scheduler, InstanceScheduler)
        return self._model.scheduler
