"""A model's instances, whichever scheduler gives them work.

    add -> active -> drain -> draining -> remove

An active instance gets new work. A draining one keeps only what it has begun: its running
batches, its open streams and its sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Protocol

from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.instance import Instance, InstanceListener, State
from pb_runtime.loop.reactor import Reactor
from pb_runtime.request import Request


class PoolUser(InstanceListener, Protocol):
    """The scheduler."""

    def instance_added(self, instance: Instance) -> None: ...

    def instance_removed(self, instance: Instance) -> None: ...

    def needs(self, instance: Instance) -> bool:
        """Whether it will have more work for an instance that is draining."""


class InstancePool:
    def __init__(self, reactor: Reactor) -> None:
        self.active: list[Instance] = []
        self._draining: list[Instance] = []
        self._reactor = reactor
        self._user: PoolUser | None = None

    def all(self) -> list[Instance]:
        """Every instance that may have a stub."""
        return [*self.active, *self._draining]

    def attach(self, user: PoolUser) -> None:
        """Hand the instances to a new scheduler."""
        self._user = user
        for instance in self.all():
            self._introduce(instance)

    def add(self, instance: Instance) -> None:
        """It gets work once it is ready."""
        self.active.append(instance)
        self._introduce(instance)

    def drain(self, instance: Instance, on_drained: Callable[[], object]) -> None:
        """Give it no new work, and call `on_drained` once it has none left."""
        self.active.remove(instance)
        self._draining.append(instance)
        self._reactor.conditions.when(lambda: not self.is_busy(instance), on_drained)

    def remove(self, instance: Instance) -> None:
        """It has been drained and stopped."""
        self._draining.remove(instance)
        if self._user is not None:
            self._user.instance_removed(instance)

    def is_busy(self, instance: Instance) -> bool:
        return instance.has_work() or (self._user is not None and self._user.needs(instance))

    def freest(self) -> Instance | None:
        best, most = None, 0
        for instance in self.active:
            if instance.free > most:
                best, most = instance, instance.free
        return best

    def state(self) -> State:
        """That of the best instance. An ensemble has none, and is READY."""
        states = {instance.state for instance in self.all()} or {State.READY}
        return next(state for state in (State.READY, *State) if state in states)

    def outage(self) -> InferenceError | None:
        """Why no instance can be expected soon, if that is so."""
        if any(instance.state is not State.FAILED for instance in self.active):
            return None
        instance = self.active[0]
        assert instance.error is not None
        return InferenceError(
            f"model '{instance.model_name}' is not ready: it cannot restart, and will keep"
            f" trying. {instance.error.message}",
            Code.UNAVAILABLE,
            traceback=instance.error.traceback,
        )

    def obstacles(self) -> list[Collection[Request]]:
        """The ways in which some instance can become free."""
        return [way for instance in self.active for way in instance.obstacles()]

    def _introduce(self, instance: Instance) -> None:
        if self._user is not None:
            instance.listener = self._user
            self._user.instance_added(instance)
