"""A runtime's working parts, without the conveniences: every face starts its requests here."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pb_runtime.arena.arena import SMALLEST_LIMIT, Arena
from pb_runtime.arena.budget import default_limit
from pb_runtime.calls import Call
from pb_runtime.errors import Code, InferenceError
from pb_runtime.loading.catalog import STOP_SECONDS, Catalog
from pb_runtime.loading.status import describe
from pb_runtime.loop.reactor import Reactor
from pb_runtime.models.repair import interrupted, repair
from pb_runtime.options import Options
from pb_runtime.request import Request
from pb_runtime.window import Window

if TYPE_CHECKING:
    from pb_runtime.loop.event_loops import EventLoops

# A free page goes back to the kernel after one to two of these.
_TRIM_SECONDS = 2.0
# How much of `close`'s time open calls may use. The rest is for finalize().
_DRAIN_SHARE = 0.8


class Engine:
    def __init__(
        self,
        roots: Sequence[Path],
        arena_limit: int | None,
        options: Options,
        catalog: type[Catalog] = Catalog,
    ) -> None:
        """Starts with no model loaded."""
        limit = default_limit() if arena_limit is None else int(arena_limit)
        if limit < SMALLEST_LIMIT:
            raise ValueError(f"arena_limit is in bytes, and at least {SMALLEST_LIMIT}; got {limit}")
        self.arena = Arena(limit)
        try:
            self.reactor = Reactor()
        except (OSError, RuntimeError) as error:  # no descriptor, or no thread
            raise InferenceError(f"cannot start a runtime: {error}", Code.UNAVAILABLE) from None
        self.catalog = catalog(self.reactor, self.arena, roots, options)
        self._calls: set[Call] = set()
        self.refusal = ""  # why it takes no more requests
        self._trim_due = 0.0
        with self.reactor.lock:
            self.reactor.repair = self._repair
            self.reactor.chores.add(self._trim)
        _engines().add(self)

    @cached_property
    def loops(self) -> EventLoops:
        from pb_runtime.loop.event_loops import EventLoops  # asyncio is slow to import

        return EventLoops(self.reactor)

    def require_open(self) -> None:
        """Call this before taking any lock: in a forked child, one may be held for ever."""
        if self.refusal:
            raise InferenceError(self.refusal, Code.UNAVAILABLE)

    def start(self, request: Request, timeout: float | None = None) -> Call:
        """Submit a request, or raise InferenceError. Takes the lock.

        Wait with `reactor.wait(call)` or `await loops.wait(call)`, then `call.take()`,
        until a response is the last. A caller that stops early must `call.close()`.
        """
        call = Call(self.reactor, request, self._calls)
        if request.is_decoupled:
            call.window = Window(request, self.arena.limit)
        with self.reactor.lock:
            if self.refusal:
                self.require_open()
            try:
                self._calls.add(call)
                self.catalog.submit(request)
                if timeout is not None and not call.ready:
                    call.limit(timeout)
            except InferenceError:
                self._calls.discard(call)
                raise
            except BaseException:
                self._repair(request.model_name)
                raise
        return call

    def give_up(self, request: Request) -> None:
        """Close the call of `request`, if it has one. For a caller that never got hold of it."""
        with self.reactor.lock:
            for call in [call for call in self._calls if call.request is request]:
                call.close()

    def status(self) -> dict[str, Any]:
        """Blocks for the models' `is_ready` hooks."""
        if self.refusal == _FORKED:
            self.require_open()
        models = describe(self.catalog)
        with self.reactor.lock:
            metrics = self.catalog.metrics.snapshot()
        return {"models": models, "arena": self.arena.usage(), "metrics": metrics}

    def close(self, timeout: float = STOP_SECONDS, drain_streams: bool = False) -> None:
        """Block until every stub is gone. Calls under way get most of `timeout` to finish."""
        if self.refusal == _FORKED:
            return
        started = time.monotonic()
        with self.reactor.lock:
            self.refusal = "the runtime is closed"
            self._abort([c for c in self._calls if c.request.is_decoupled and not drain_streams])
        try:
            while self._calls and time.monotonic() < started + timeout * _DRAIN_SHARE:
                time.sleep(0.005)
        finally:
            with self.reactor.lock:
                self._abort(list(self._calls))
            self.catalog.close(started + timeout)
            self.reactor.close()
            if "loops" in self.__dict__:
                self.loops.close()
            self.arena.close()

    def _abort(self, calls: list[Call]) -> None:
        for call in calls:
            call.abort(InferenceError("the runtime was closed", Code.UNAVAILABLE))

    def _trim(self) -> None:
        if (now := time.monotonic()) >= self._trim_due:
            self._trim_due = now + _TRIM_SECONDS
            self.arena.trim_idle()

    def _repair(self, name: str | None) -> None:
        names = repair(self.catalog, name)
        for call in [call for call in self._calls if call.request.model_name in names]:
            with suppress(Exception):  # its holder may be a scheduler that was replaced
                call.abort(interrupted())
        self.reactor.timers.rearm()

    def _disown(self) -> None:
        self.refusal = _FORKED
        self.reactor.lock = cast(Any, _ParentsLock())
        for entry in self.catalog.entries.values():
            for model in entry.models():
                for instance in model.instances:
                    if instance.stub is not None:
                        instance.stub.disown()


_FORKED = (
    "this runtime belongs to the process that was forked; create a Runtime in each process,"
    " after the fork"
)


class _ParentsLock:
    """Takes the lock's place in a forked child, whose streams would reach the parent's stubs."""

    def __enter__(self) -> None:
        raise InferenceError(_FORKED, Code.UNAVAILABLE)

    def __exit__(self, *exception: object) -> None: ...


@cache
def _engines() -> weakref.WeakSet[Engine]:
    """The process's engines, which a forked child must leave to its parent."""
    engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def disown() -> None:
        for engine in engines:
            engine._disown()

    os.register_at_fork(after_in_child=disown)
    return engines
