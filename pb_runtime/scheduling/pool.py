"""A model's instances, whichever scheduler gives them work.

    add -> active -> retire -> draining -> gone

An active instance gets new work. A draining one keeps only what it has begun: its running
batches, its open streams and its sequences. A pool with no instance is *asleep*.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.instance import Instance, InstanceListener, State
from pb_runtime.loop.reactor import Reactor
from pb_runtime.request import Request

FINALIZE_SECONDS = 30.0


class PoolUser(InstanceListener, Protocol):
    """The scheduler."""

    def instance_added(self, instance: Instance) -> None: ...

    def instance_removed(self, instance: Instance) -> None: ...

    def needs(self, instance: Instance) -> bool:
        """Whether it will have more work for an instance that is draining."""


class InstancePool:
    def __init__(self, reactor: Reactor) -> None:
        self.active: list[Instance] = []
        self.templates: list[Instance] = []
        self.least = self.most = 0  # active instances
        # Where the pool may grow, a scheduler calls this when a request finds no instance free.
        self.on_waiting: Callable[[], None] | None = None
        self.is_refused_room = False  # to grow
        self.wakes = self.evictions = 0
        self._past_restarts = 0  # of the instances that have gone
        self._draining: list[Instance] = []
        self._reactor = reactor
        self._user: PoolUser | None = None

    def all(self) -> list[Instance]:
        """Every instance that may have a stub."""
        return [*self.active, *self._draining]

    def processes(self) -> list[Instance]:
        """The templates too."""
        return [*self.active, *self._draining, *self.templates]

    def labelled_pids(self) -> list[tuple[str, int]]:
        """Without the host's, in which a stub may be a thread."""
        running = [(each.label, each.stub.pid) for each in self.processes() if each.stub]
        return [(label, pid) for label, pid in running if pid != os.getpid()]

    def own_pids(self) -> list[int]:
        return [pid for _, pid in self.labelled_pids()]

    def restarts(self) -> int:
        return self._past_restarts + sum(instance.restarts for instance in self.all())

    def is_settled(self) -> bool:
        """Whether every process that was told to go has gone."""
        used = {instance.template for instance in self.active}
        return not self._draining and used.issuperset(self.templates)

    def attach(self, user: PoolUser) -> None:
        """Hand the instances to a new scheduler."""
        self._user = user
        for instance in self.all():
            self._introduce(instance)

    def add(self, instance: Instance) -> None:
        """It gets work once it is ready."""
        self.active.append(instance)
        self._introduce(instance)

    def discard(self, instance: Instance) -> None:
        """It has been stopped before there was a scheduler."""
        self.active.remove(instance)

    def retire(self, instance: Instance, on_gone: Callable[[], object]) -> None:
        """Give it no new work, and stop it once it has none left."""

        def stop() -> None:
            deadline = time.monotonic() + FINALIZE_SECONDS
            self._reactor.offload(partial(instance.stop, deadline), remove)

        def remove(outcome: object) -> None:
            self._draining.remove(instance)
            self._past_restarts += instance.restarts
            if self._user is not None:
                self._user.instance_removed(instance)
            on_gone()

        self.active.remove(instance)
        self._draining.append(instance)
        self._reactor.conditions.when(lambda: not self.is_busy(instance), stop)
        self._reactor.defer(self._reactor.conditions.review)

    def is_busy(self, instance: Instance) -> bool:
        return instance.has_work() or (self._user is not None and self._user.needs(instance))

    def freest(self) -> Instance | None:
        best, most = None, 0
        for instance in self.active:
            if instance.free > most:
                best, most = instance, instance.free
        return best

    def state(self) -> State:
        """That of the best instance. A pool that sleeps or wakes is READY, as an ensemble is."""
        if not self.active or any(e.is_waking and e.state is State.STARTING for e in self.active):
            return State.READY
        states = {instance.state for instance in self.all()}
        return next(state for state in (State.READY, *State) if state in states)

    def outage(self) -> InferenceError | None:
        """Why no instance can be expected soon, if that is so."""
        if not self.active or any(each.state is not State.FAILED for each in self.active):
            return None
        instance = self.active[0]
        assert instance.error is not None
        return InferenceError(
            f"model '{instance.model_name}' is not ready: it cannot {instance.boot_verb}, and"
            f" will keep trying. {instance.error.message}",
            Code.UNAVAILABLE,
            traceback=instance.error.traceback,
        )

    def obstacles(self) -> list[Collection[Request]]:
        """The ways in which some instance can become free."""
        may_grow = len(self.active) < self.most and not self.is_refused_room
        if may_grow and all(each.state is State.READY for each in self.active):
            return [()]
        able = [each for each in self.active if each.state is not State.FAILED or each.restarts]
        return [way for instance in able or self.active for way in instance.obstacles()]

    def _introduce(self, instance: Instance) -> None:
        if self._user is not None:
            instance.listener = self._user
            self._user.instance_added(instance)
