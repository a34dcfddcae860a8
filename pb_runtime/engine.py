"""The only door to a runtime's working parts. Every face and every command comes through it.

Its methods are safe from any thread. They take the runtime's lock themselves, and give out
calls and plain snapshots, never the models or their instances.
"""

from __future__ import annotations

import os
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pb_runtime import log
from pb_runtime.arena.arena import SMALLEST_LIMIT, Arena
from pb_runtime.arena.budget import default_limit
from pb_runtime.arena.devices import recall
from pb_runtime.arena.slab import Slab
from pb_runtime.calls import Call
from pb_runtime.door import Door, ParentsLock
from pb_runtime.errors import Code, InferenceError
from pb_runtime.gpu.meter import GpuMeter
from pb_runtime.loading.additions import GivenConfig as GivenConfig
from pb_runtime.loading.additions import addition_of
from pb_runtime.loading.catalog import Catalog
from pb_runtime.loading.neighbours import NeighbourlyCatalog
from pb_runtime.loading.poller import Poller
from pb_runtime.loading.roots import Location as Location
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.signals import is_from_our_code, is_held, released
from pb_runtime.loop.threads import STOP_SECONDS, require_real_threads
from pb_runtime.models.latencies import LatencyFolder
from pb_runtime.models.model import Model
from pb_runtime.models.outcomes import note_refusal
from pb_runtime.models.readiness import can_serve, is_ready
from pb_runtime.models.repair import interrupted, repair
from pb_runtime.models.status import take_snapshot
from pb_runtime.models.time_limit import time_limit
from pb_runtime.models.usage import StubMeter
from pb_runtime.options import Options
from pb_runtime.profiling.report import Profile
from pb_runtime.profiling.sampling import profile
from pb_runtime.repository import ModelSource
from pb_runtime.request import Request, discard
from pb_runtime.snapshots import GpuUsage, ModelInfo, ModelSnapshot, StubUsage
from pb_runtime.snapshots.figures import describe
from pb_runtime.tracing import writer
from pb_runtime.window import Window

if TYPE_CHECKING:
    from pb_runtime.connections.listener import Listener

# A free page goes back to the kernel after one to two of these.
_TRIM_SECONDS = 2.0
# How much of `close`'s time open calls may use. The rest is for finalize().
_DRAIN_SHARE = 0.8


class Engine(Door):
    arena: Arena

    def __init__(
        self, roots: Sequence[Location], arena_limit: int | None, options: Options
    ) -> None:
        """Starts with no model loaded."""
        require_real_threads()
        limit = default_limit() if arena_limit is None else int(arena_limit)
        if limit < SMALLEST_LIMIT:
            raise ValueError(f"arena_limit is in bytes, and at least {SMALLEST_LIMIT}; got {limit}")
        self.arena = Arena(limit)  # it has a lock of its own, so a face puts its tensors there
        self._log_user = object()
        try:
            log.start_writing(self._log_user)
            self._wait_with(Reactor(options.spin))
        except (OSError, RuntimeError) as error:  # no descriptor, or no thread
            log.stop_writing(self._log_user, 0)
            raise InferenceError(f"cannot start a runtime: {error}", Code.UNAVAILABLE) from None
        kind = NeighbourlyCatalog if options.loads_neighbours else Catalog
        self._catalog = kind(self._reactor, self.arena, roots, options)
        self._listener: Listener | None = None
        self._refusal = ""  # why it takes no more requests
        self._trim_due = 0.0
        self._meter = StubMeter()
        self._gpu_meter = GpuMeter()
        folder = LatencyFolder(lambda: (m.latencies for m in self._models()), self._reactor.offload)
        with self._reactor.lock:
            self._reactor.repair = self._repair
            self._reactor.chores.update((self._trim, folder))
        _engines().add(self)

    def require_open(self) -> None:
        if self._refusal:
            raise InferenceError(self._refusal, Code.UNAVAILABLE)

    # Requests.

    def start(self, request: Request, timeout: float | None = None, gathers: bool = False) -> Call:
        call = Call(self._reactor, request, self._calls)
        with self._reactor.lock:
            if self._refusal:
                raise InferenceError(self._refusal, Code.UNAVAILABLE)
            try:
                self._calls.add(call)
                request.after_turn = self._loops.after_turn if gathers else None
                self._catalog.submit(request)
                request.after_turn = None  # if it is submitted again, that is from elsewhere
                if request.is_decoupled:  # unless its model has said that it answers once
                    call.window = Window(request, self.arena.limit)
                if timeout is not None and not call.ready:
                    call.limit(timeout)
            except InferenceError as error:
                note_refusal(request, error)
                self._calls.discard(call)
                request.sink = discard  # a cycle with the call would pin the refused inputs
                self.require_open()  # a signal handler may have closed it since
                raise
            except BaseException:
                self._repair(request.model_name)
                raise
        return call

    def _submit(self, request: Request) -> None:
        """For a connected process, under the lock."""
        try:
            self.require_open()
            self._catalog.submit(request)
        except InferenceError as error:
            note_refusal(request, error)
            raise

    def listener(self, path: Path, users: Iterable[int | str]) -> Listener:
        """What lets other processes connect, from its `start` until the engine closes."""
        from pb_runtime.connections.listener import Listener

        self._listener = Listener(path, users, self._reactor, self.arena, self, self._submit)
        return self._listener

    # What there is.

    def find(self, name: str, version: int = -1) -> ModelInfo:
        with self._reactor.lock:
            return self._catalog.find(name, version).info

    def snapshot(self, name: str | None = None) -> dict[str, ModelSnapshot]:
        with self._reactor.lock:
            entries = self._catalog.entries
            names = entries if name is None else entries.keys() & {name}
            return {each: take_snapshot(entries[each]) for each in names}

    def snapshots(self) -> Iterator[ModelSnapshot]:
        """The lock is free in between."""
        with self._reactor.lock:
            names = sorted(self._catalog.entries)
        for name in names:
            yield from self.snapshot(name).values()

    def stub_usage(self) -> dict[int, StubUsage]:
        return self._meter.read(self._stub_pids())

    def gpu_usage(self) -> list[GpuUsage]:
        return self._gpu_meter.read(self._stub_pids())

    def metrics(self) -> dict[str, Any]:
        """The models' custom metrics."""
        families: dict[str, Any] = {}
        for name, page in self.metric_pages():
            if families.setdefault(name, page) is not page:
                families[name]["series"] += page["series"]
        return families

    def metric_pages(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The lock is free in between."""
        pages = self._catalog.metrics.pages()
        while True:
            with self._reactor.lock:
                page = next(pages, None)
            if page is None:
                return
            yield page

    def memory(self) -> dict[str, int]:
        memory = self._catalog.memory
        return {} if memory.limit is None else {"limit": memory.limit, "used": memory.used}

    def is_ready(self, name: str, version: int = -1) -> bool:
        return not self._refusal and can_serve(self._catalog.find, self._reactor, name, version)

    def status(self) -> dict[str, Any]:
        with self._reactor.lock:
            snapshots = self.snapshot()
            latest = {name: entry.latest for name, entry in self._catalog.entries.items()}
        models, memory = {}, self._catalog.memory
        for name, model in snapshots.items():
            state, reason = model.state, model.reason
            if (
                state == "READY"
                and (loaded := latest[name])
                and not is_ready(loaded, self._reactor)
            ):
                state, reason = "UNAVAILABLE", "its is_ready() does not return True"
            models[name] = {"state": state, "reason": reason, **describe(model)}
        return {
            "models": models,
            "arena": self.arena.usage(),
            "memory": {"limit": memory.limit, "used": memory.limit and memory.weigh()},
            "connections": 0 if self._listener is None else self._listener.count(),
            "metrics": self.metrics(),
            "log": {"dropped": log.dropped_records()},
        }

    def profile(self, name: str, seconds: float) -> Profile:
        self.require_open()
        return profile(self._catalog.find, self._reactor, name, seconds)

    # Loading and unloading.

    def discover(self, allow_empty: bool = False) -> dict[str, ModelSource]:
        return self._catalog.discover(allow_empty)

    def load_all(self, names: Iterable[str]) -> list[Future[None]]:
        """Start loading models side by side."""
        return self._catalog.load_all(names)

    def load(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        self._catalog.load(name, config, files)

    def add(
        self,
        name: str,
        model: object,
        config: GivenConfig,
        runtime: object,
        in_process: bool = False,
    ) -> None:
        """Block until a path or an object is loaded as a model. `runtime` is who was asked."""
        options = (
            replace(self._catalog.options, in_process=True) if in_process else self._catalog.options
        )
        self._catalog.add(addition_of(name, model, config, options, runtime))

    def unload(self, name: str, steps_too: bool = False) -> list[Future[None]]:
        """The futures end when its stubs are gone."""
        return self._catalog.unload(name, steps_too)

    def poller(self, seconds: float) -> Poller:
        """What keeps the models in step with their files, from its `start` to its `stop`."""
        return Poller(self._catalog, seconds)

    def time_limit(self, seconds: float | None, how: str) -> AbstractContextManager[None]:
        """End every stub that is still busy after `seconds`. `how` goes in its error."""
        return time_limit(self._catalog, self._reactor, seconds, how)

    def close(self, timeout: float = STOP_SECONDS) -> None:
        """Block until every stub is gone. Calls under way get most of `timeout` to finish.

        A signal handler may call this, whatever its thread was doing here.
        """
        if self._refusal == _FORKED:
            return
        reactor, listener, deadline = self._reactor, self._listener, time.monotonic() + timeout
        if was_held := is_held(reactor.lock):
            reactor.is_torn = True  # before any other thread can see the half-made step
        with released(self.arena.lock), released(reactor.lock):
            with reactor.lock:
                self._refusal = "the runtime is closed"
                reactor.give_way()
                if was_held:
                    self._rebuild(None, "the runtime was closed by a signal handler")
                if listener is not None:
                    listener.stop_admitting()
                self._abort(streams_only=True)
            try:
                reactor.conditions.wait_until(self._is_drained, timeout * _DRAIN_SHARE)
            finally:
                with reactor.lock:
                    self._abort(streams_only=False)
                    if listener is not None:
                        listener.close()
                self._catalog.close(deadline)
                self._close_reactor()
                self.arena.close()
                writer.flush(deadline)
                log.stop_writing(self._log_user, deadline)

    def _models(self) -> Iterator[Model]:
        return (model for entry in self._catalog.entries.values() for model in entry.models())

    def _stub_pids(self) -> set[int]:
        with self._reactor.lock:
            return {pid for model in self._models() for pid in model.pool.own_pids()}

    def _is_drained(self) -> bool:
        return not (self._calls or (self._listener is not None and self._listener.is_busy()))

    def _abort(self, streams_only: bool) -> None:
        error = partial(InferenceError, "the runtime was closed", Code.UNAVAILABLE)
        self._abort_calls(error, streams_only)
        if self._listener is not None:
            self._listener.abort(error, streams_only)

    def _trim(self) -> None:
        if (now := time.monotonic()) >= self._trim_due:
            self._trim_due = now + _TRIM_SECONDS
            self._reactor.offload(self._give_back_memory, _recall_slabs)

    def _give_back_memory(self) -> list[Slab]:
        self.arena.trim_idle()
        return self.arena.devices.retire_idle()

    def _repair(self, name: str | None) -> None:
        """An exception has cut short a step under the lock; see `models/repair.py`."""
        if not self._reactor.is_torn:
            return self._rebuild(name, "")
        # The step went on after a signal handler had closed the runtime in the middle of it.
        if isinstance(error := sys.exc_info()[1], Exception) and is_from_our_code(error):
            raise InferenceError(self._refusal, Code.UNAVAILABLE) from None

    def _rebuild(self, name: str | None, why: str) -> None:
        def error() -> InferenceError:
            return InferenceError(why, Code.UNAVAILABLE) if why else interrupted()

        names = repair(self._catalog, name, error)
        for call in [call for call in self._calls if call.request.model_name in names]:
            with suppress(Exception):  # its holder may be a scheduler that was replaced
                call.abort(error())
        if self._listener is not None:
            self._listener.drop_callers_of(names)
        self._reactor.timers.rearm()

    def _disown(self) -> None:
        self._refusal = _FORKED
        self._reactor.lock = self.arena.lock = cast(Any, ParentsLock(_FORKED))
        if self._listener is not None:
            self._listener.disown()
        for model in self._models():
            for instance in model.pool.processes():
                if instance.stub is not None:
                    instance.stub.disown()


def _recall_slabs(retired: list[Slab] | InferenceError) -> None:
    if isinstance(retired, InferenceError):
        log.log.error("cannot give idle memory back: %s", retired.message)
    else:
        recall(retired)


_FORKED = (
    "this runtime belongs to the process that was forked; create a Runtime in each process,"
    " after the fork, or give this one a `listen` path and use pb_runtime.connect"
)


@cache
def _engines() -> weakref.WeakSet[Engine]:
    """The process's engines, which a forked child must leave to its parent."""
    engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def disown() -> None:
        for engine in engines:
            engine._disown()

    os.register_at_fork(after_in_child=disown)
    return engines
