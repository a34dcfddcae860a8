"""Keeping the models' processes within a limit of memory, by putting idle ones to sleep.

Memory is proportional: a page that four processes share counts a quarter for each. The arena is
left out, since it has its own limit. A model's size is known only once it has booted, so models of
unknown size boot one at a time, and the limit is passed by at most one of them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

from pb_runtime import linux
from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.descendants import family_of
from pb_runtime.loading.turns import wait_for_others
from pb_runtime.log import log
from pb_runtime.loop.reactor import Reactor
from pb_runtime.models.entry import Entry
from pb_runtime.models.model import Model

PATIENCE_SECONDS = 30.0  # with no room made for anybody, after which those who wait are refused
_LONGEST_BOOT_SECONDS = 600.0  # until then, a boot counts as room that is being made
_WEIGHING_SECONDS = 2.0
_LOOK_SECONDS = 0.25


class Tenant(Protocol):
    """A model whose pool can shrink. All of these run under the lock."""

    model: Model

    def last_used(self) -> float: ...

    def can_give_way(self) -> bool: ...

    def give_way(self) -> None: ...


@dataclass(eq=False)
class _Claim:
    models: Sequence[Model]
    size: int | None  # that they will add, if it is known
    replaces: Sequence[Model] = ()  # these go once the claim's own serve, so they do not count
    before: int = 0  # what its models had when it was granted
    granted_at: float = 0


class MemoryLimit:
    """Its public methods block. With no limit they do nothing."""

    def __init__(self, reactor: Reactor, entries: Mapping[str, Entry], limit: int | None) -> None:
        self.limit = limit
        self.used = 0  # at the latest weighing
        self.tenants: set[Tenant] = set()
        self._reactor = reactor
        self._entries = entries
        self._line: list[_Claim] = []
        self._granted: list[_Claim] = []
        self._changes = 0  # to those two
        self._deciding = threading.Lock()  # never taken under the lock
        self._stuck_since = self._weighing_due = 0.0
        self._is_trimming = False
        # What a model's first instance adds, and what a further one does.
        self._sizes: WeakKeyDictionary[Model, dict[bool, int]] = WeakKeyDictionary()
        if limit is not None:
            with reactor.lock:
                reactor.chores.add(self._trim_soon)

    @contextmanager
    def room_to_load(self, models: Sequence[Model], replaces: Sequence[Model]) -> Iterator[None]:
        """The load fails if the models that never sleep would then pass the limit."""
        if self.limit is None:
            yield
            return
        with self._room_for(claim := _Claim(models, None, replaces), may_wait=True):
            yield
            sizes = self._weigh(replaces)
            own = sum(sizes.get(model, 0) for model in models)
            if any(model.pool.least for model in models) and self._pinned(sizes) > self.limit:
                claim.size = own
                raise self._refusal(claim, {m: n for m, n in sizes.items() if m not in models})

    @contextmanager
    def room_to_grow(self, model: Model, is_waking: bool) -> Iterator[None]:
        """For one more instance. Only a model that has none waits for room."""
        if self.limit is None:
            yield
            return
        known = self._sizes.setdefault(model, {})
        with self._room_for(claim := _Claim([model], known.get(is_waking)), may_wait=is_waking):
            yield
            if (added := self._weigh().get(model, 0) - claim.before) > 0:
                known[is_waking] = added

    def weigh(self) -> int:
        return sum(self._weigh().values())

    @contextmanager
    def _room_for(self, claim: _Claim, may_wait: bool) -> Iterator[None]:
        reactor = self._reactor
        with reactor.lock:
            if self._line and not may_wait:
                raise InferenceError("other models are waiting for memory", Code.UNAVAILABLE)
            if not self._line:
                self._stuck_since = time.monotonic()
            self._line.append(claim)
        try:
            self._await_room(claim, may_wait)
            yield
        finally:
            with reactor.lock:
                (self._granted if claim.granted_at else self._line).remove(claim)
                self._note_change()
        self._weighing_due = 0
        reactor.defer(self._trim_soon)

    def _await_room(self, claim: _Claim, may_wait: bool) -> None:
        reactor = self._reactor
        while not (reactor.closed or any(model.closed for model in claim.models)):
            with self._deciding:
                with reactor.lock:
                    changes, is_next = self._changes, self._next_in_line() is claim
                if is_next and self._make_room(claim, may_wait):
                    with reactor.lock:
                        self._line.remove(claim)
                        self._granted.append(claim)
                        claim.granted_at = self._stuck_since = time.monotonic()
                        return self._note_change()
            if self._has_waited_in_vain() or not may_wait:
                raise self._refusal(claim, self._weigh(claim.replaces))
            has_changed = partial(self._may_have_room, claim if is_next else None, changes)
            reactor.conditions.wait_until(has_changed, _LOOK_SECONDS)

    def _note_change(self) -> None:
        self._changes += 1
        self._reactor.conditions.review()

    def _next_in_line(self) -> _Claim | None:
        """A model that another has called goes first, since that one cannot sleep until then."""
        assert self.limit is not None
        # With much room left, a boot that hangs does not keep the others from finding their size.
        since = time.monotonic() - PATIENCE_SECONDS if 2 * self.used <= self.limit else 0
        is_turn_taken = any(
            each.size is None and each.granted_at > since and not wait_for_others(each.models)
            for each in self._granted
        )
        line = [each for each in self._line if each.size is not None or not is_turn_taken]
        return next(filter(self._is_called, line), line[0] if line else None)

    def _is_called(self, claim: _Claim) -> bool:
        entry = self._entries.get(claim.models[0].name)
        waiting = (request for model in claim.models for request in model.unanswered)
        return bool(entry and entry.parked) or any(request.caller for request in waiting)

    def _has_waited_in_vain(self) -> bool:
        now = time.monotonic()
        if any(now < each.granted_at + _LONGEST_BOOT_SECONDS for each in list(self._granted)):
            self._stuck_since = now
        return now > self._stuck_since + PATIENCE_SECONDS

    def _make_room(self, claim: _Claim, may_wait: bool) -> bool:
        """Say whether there is room now. Raises if it is of no use to wait."""
        assert self.limit is not None
        need = claim.size or 1
        while True:
            granted = list(self._granted)  # first, or one that ends meanwhile would be missed
            sizes = self._weigh(claim.replaces)
            claim.before = _size_of(claim, sizes)
            coming = (max((c.size or 0) + c.before - _size_of(c, sizes), 0) for c in granted)
            if sum(sizes.values()) + sum(coming) + need <= self.limit:
                return True
            is_hopeless = self._pinned(sizes) + need > self.limit
            if is_hopeless or not self._evict([*claim.models, *claim.replaces]):
                break
        if is_hopeless or not may_wait:
            raise self._refusal(claim, sizes)
        with self._reactor.lock:
            awake = [model for model, size in sizes.items() if size and not model.pool.least]
            awake += [model for each in self._granted for model in each.models]
            # None of them can finish, and so sleep, before a model that it calls has woken.
            return self._is_called(claim) and all(wait_for_others([model]) for model in awake)

    def _may_have_room(self, first: _Claim | None, changes: int) -> bool:
        return changes != self._changes or bool(first and self._idlest(first.models))

    def _idlest(self, spared: Sequence[Model]) -> Tenant | None:
        idle = (each for each in self.tenants if each.model not in spared and each.can_give_way())
        return min(idle, key=lambda tenant: tenant.last_used(), default=None)

    def _evict(self, spared: Sequence[Model]) -> bool:
        """Say whether there was a model to evict. Its processes are gone when this returns."""
        with self._reactor.lock:
            if (tenant := self._idlest(spared)) is None:
                return False
            tenant.give_way()
        log.info("model '%s' gives up its idle instances, to make room", tenant.model.name)
        self._reactor.conditions.wait_until(tenant.model.pool.is_settled, PATIENCE_SECONDS)
        return True

    def _trim_soon(self) -> None:
        """Models also grow as they serve."""
        if not self._is_trimming and time.monotonic() >= self._weighing_due:
            self._is_trimming, self._weighing_due = True, time.monotonic() + _WEIGHING_SECONDS
            self._reactor.offload(self._trim, self._trimmed)

    def _trim(self) -> None:
        assert self.limit is not None
        while self.weigh() > self.limit and not self._line and self._evict(()):
            pass

    def _trimmed(self, outcome: object) -> None:
        self._is_trimming = False

    def _weigh(self, ignored: Sequence[Model] = ()) -> dict[Model, int]:
        with self._reactor.lock:
            models = [model for entry in self._entries.values() for model in entry.models()]
            pids = {model: model.pool.own_pids() for model in models}
        sizes = {
            model: sum(map(linux.proportional_bytes, family_of(pids[model]))) for model in pids
        }
        self.used = sum(sizes.values())
        return {model: size for model, size in sizes.items() if model not in ignored}

    def _pinned(self, sizes: Mapping[Model, int]) -> int:
        """What stays whatever happens: the least instances of the models that never sleep."""
        with self._reactor.lock:
            leaving = {model for entry in self._entries.values() for model in entry.retiring}
            return sum(
                size * model.pool.least // max(len(model.pool.all()), model.pool.least)
                for model, size in sizes.items()
                if model.pool.least and model not in leaving
            )

    def _refusal(self, claim: _Claim, sizes: Mapping[Model, int]) -> InferenceError:
        need = "more memory" if claim.size is None else f"about {claim.size >> 20:,} MiB"
        pinned = self._pinned(sizes)
        return InferenceError(
            f"model '{claim.models[0].name}' needs {need}, and the limit is"
            f" {(self.limit or 0) >> 20:,} MiB, of which {pinned >> 20:,} MiB are held by models"
            f" that never sleep and {sum(sizes.values()) - pinned >> 20:,} MiB by others. Raise"
            " memory_limit (the server's --memory-limit), or give more models a"
            " PB_MIN_INSTANCES of 0",
            Code.UNAVAILABLE,
            model=claim.models[0].name,
        )


def _size_of(claim: _Claim, sizes: Mapping[Model, int]) -> int:
    return sum(sizes.get(model, 0) for model in claim.models)
