"""Letting only so many models boot at once.

A boot that waits for another model does not count, since that model may be next in line.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pb_runtime.loop.reactor import Reactor
from pb_runtime.models.model import Model


class Turns:
    def __init__(self, reactor: Reactor, most: int | None) -> None:
        self._reactor = reactor
        self._most = most
        self._line: deque[object] = deque()
        self._holders: dict[object, Sequence[Model]] = {}

    @contextmanager
    def take(self, models: Sequence[Model]) -> Iterator[None]:
        """Block until it is their turn, or until the runtime closes."""
        if self._most is None:
            yield
            return
        ticket, reactor = object(), self._reactor
        try:
            with reactor.lock:
                self._line.append(ticket)
            reactor.conditions.wait_until(self._is_turn_of(ticket, models))
            with reactor.lock:
                self._holders[ticket] = models
                self._line.remove(ticket)
                reactor.conditions.review()
            yield
        finally:
            with reactor.lock:
                self._holders.pop(ticket, None)
                reactor.conditions.review()

    def _is_turn_of(self, ticket: object, models: Sequence[Model]) -> Callable[[], bool]:
        def is_turn() -> bool:
            if self._line[0] is not ticket:
                return False
            booting = sum(not wait_for_others(each) for each in self._holders.values())
            return booting < (self._most or 0) or any(model.closed for model in models)

        return is_turn


def wait_for_others(models: Sequence[Model]) -> bool:
    return any(each.waits_for_others() for model in models for each in model.pool.processes())
