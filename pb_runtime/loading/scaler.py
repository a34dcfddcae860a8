"""Keeping a pool within its bounds: it grows while requests wait, and shrinks when idle.

No request fails for it. An instance that is to go gets no new work, and keeps its streams and
sequences to their end. A request only leaves a note; the rest is done on background threads.
"""

from __future__ import annotations

import time
from functools import partial

from pb_runtime.errors import InferenceError, restate
from pb_runtime.host.instance import Instance, State
from pb_runtime.loading.launcher import Launcher
from pb_runtime.loading.memory import MemoryLimit
from pb_runtime.loading.pool_plan import PoolPlan
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.threads import in_background
from pb_runtime.models.model import Model
from pb_runtime.scheduling.deadlock import break_deadlock

# Requests must be waiting at two looks this far apart, since a short wait is not worth a boot.
_LOOK_SECONDS = 0.02
_REST_SECONDS = 1.0  # after a pool was refused room to grow


class Scaler:
    """Everything but `_grow` runs under the lock."""

    plan: PoolPlan

    def __init__(
        self, reactor: Reactor, model: Model, launcher: Launcher, memory: MemoryLimit
    ) -> None:
        self.model = model
        self.used_at = time.monotonic()  # when it last had work, or was woken
        self.is_held = False  # by a load, which is changing the pool itself
        self._reactor = reactor
        self._pool = model.pool
        self._launcher = launcher
        self._memory = memory
        self._is_due = self._is_growing = self._was_short = False
        self._rested_at = 0.0
        self._activity: dict[Instance, tuple[int, float]] = {}  # its batches, and since when
        model.cleanup.callback(self._stop)

    def follow(self, plan: PoolPlan) -> None:
        self.plan, self.is_held = plan, False
        self._pool.least, self._pool.most = plan.least, plan.most
        places = set(plan.places()) if self._pool.active else set()
        for instance in list(self._pool.active):
            if self._launcher.place_of(instance) not in places:
                self._launcher.retire(instance)
        self._stop()
        if plan.least < plan.most:
            self._pool.on_waiting = self._note_waiting
            self._reactor.chores.add(self._tend)
            self._memory.tenants.add(self)

    def _stop(self) -> None:
        self._pool.on_waiting = None
        self._reactor.chores.discard(self._tend)
        self._memory.tenants.discard(self)

    # Growing.

    def _note_waiting(self) -> None:
        if not (self._is_due or self._is_growing) and len(self._pool.active) < self.plan.most:
            self._is_due = True
            self._reactor.defer(self._look)

    def _look(self) -> None:
        self._is_due, was_short, self._was_short = False, self._was_short, False
        active = self._pool.active
        if self.model.closed or self._is_growing or (self.is_held and active):
            return
        count = min(self.model.scheduler.shortage(), self.plan.most - len(active))
        if count <= 0 or any(instance.state is not State.READY for instance in active):
            return
        if active and not (was_short and time.monotonic() > self._rested_at):
            self._is_due = self._was_short = True
            self._reactor.timers.call_later(_LOOK_SECONDS, partial(self._reactor.defer, self._look))
            return
        # One instance may be all that a woken model needs, and a limit is kept one at a time.
        count = count if active and self._memory.limit is None else 1
        self._is_growing = True
        self._reactor.offload(partial(self._start_growing, count, not active), self._unless_begun)

    def _start_growing(self, count: int, is_waking: bool) -> None:
        """On a thread of its own, since it may wait long, and the workers are few."""
        in_background(partial(self._grow, count, is_waking))

    def _unless_begun(self, failure: InferenceError | None) -> None:
        if failure is not None:
            self._grown(failure)

    def _grow(self, count: int, is_waking: bool) -> None:
        failure = None
        try:
            with self._memory.room_to_grow(self.model, is_waking):
                with self._reactor.lock:
                    added = self._launcher.add(self.plan, count)
                    self._pool.wakes += is_waking
                    self.used_at = time.monotonic()
                    for instance in added:
                        instance.is_waking = is_waking
                        instance.start_in_background()
                self._reactor.conditions.wait_until(partial(_have_booted, added))
        except InferenceError as error:
            failure = restate(error)
        finally:
            with self._reactor.lock:
                self._grown(failure)

    def _grown(self, failure: InferenceError | None) -> None:
        self._is_growing = False
        if failure is None:
            self._note_waiting()
        elif self._pool.active:
            self._rested_at = time.monotonic() + _REST_SECONDS
        else:
            self.model.scheduler.close(failure)
        # A BLS call may have counted on an instance that is not coming.
        self._pool.is_refused_room = failure is not None
        for request in [each for each in self.model.unanswered if each.caller]:
            break_deadlock(request)
        self._pool.is_refused_room = False

    # Shrinking.

    def _tend(self) -> None:
        now, pool = time.monotonic(), self._pool
        if self.model.unanswered:
            self.used_at = now
            # An interrupt may have come between a request's note and its delivery.
            self._is_due = self._is_due and self._was_short
            self._note_waiting()
        before, self._activity = self._activity, {}
        for instance in pool.active:
            batches, since = before.get(instance, (-1, now))
            is_booting = instance.state is State.STARTING
            if batches != instance.batches or is_booting or pool.is_busy(instance):
                since = now
            self._activity[instance] = instance.batches, since
        for instance in self._spare():
            is_idle = now - self._activity[instance][1] >= self.plan.idle_seconds
            booted = sum(each.state is not State.STARTING for each in pool.active)
            if is_idle and booted > max(self.plan.least, bool(self.model.unanswered)):
                self._launcher.retire(instance)

    def _spare(self) -> list[Instance]:
        """Those that may go, with the ones that cannot boot first, and then the newest."""
        active = self._pool.active
        if self.is_held or len(active) <= self.plan.least:
            return []
        return sorted(active, key=lambda instance: instance.state is State.FAILED)[::-1]

    # As a tenant of the memory limit.

    def last_used(self) -> float:
        return max(self.used_at, self.model.statistics.last_ns / 1e9)

    def can_give_way(self) -> bool:
        if self.model.closed or self._is_growing or not (self._spare() and self.model.is_idle()):
            return False
        return not any(map(self._pool.is_busy, self._pool.active))

    def give_way(self) -> None:
        """Shrink to the least, which for most is to sleep."""
        self._pool.evictions += 1
        for instance in self._spare()[: len(self._pool.active) - self.plan.least]:
            self._launcher.retire(instance)


def _have_booted(instances: list[Instance]) -> bool:
    """Or failed to, or died since."""
    return all(each.state is not State.STARTING or each.restarts for each in instances)
