"""Loading, reloading and unloading the models that the router serves.

A new model is loaded beside the old one and takes over in one step. The old one
then finishes its requests and its sequences before it stops, so a reload fails
no request, and a failed reload changes nothing. A version that has not changed stays as
it is, unless nothing at all has: then the reload is what was asked for.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from pb_runtime import repository
from pb_runtime.arena.arena import Arena
from pb_runtime.errors import Code, InferenceError, NotInRepository, restate
from pb_runtime.host.instance import State
from pb_runtime.loading import overrides
from pb_runtime.loading.additions import Addition
from pb_runtime.loading.loader import Loader, load_ensemble
from pb_runtime.loading.memory import MemoryLimit
from pb_runtime.loading.roots import Location, Roots
from pb_runtime.loading.turns import Turns
from pb_runtime.log import log
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.threads import STOP_SECONDS, in_background, in_parallel
from pb_runtime.models.entry import Entry
from pb_runtime.models.metrics import Metrics
from pb_runtime.models.model import Model
from pb_runtime.models.router import Router
from pb_runtime.options import Options
from pb_runtime.repository import Config, ModelSource
from pb_runtime.repository.config import is_ensemble
from pb_runtime.repository.discovery import version_folders
from pb_runtime.scheduling.deadlock import break_deadlock
from pb_runtime.scheduling.ensemble_plan import steps_of

Listing = Callable[[], dict[str, ModelSource]]


class Catalog(Router):
    def __init__(
        self, reactor: Reactor, arena: Arena, roots: Sequence[Location], options: Options
    ) -> None:
        super().__init__()
        self.reactor = reactor
        self.arena = arena
        self._roots = Roots(roots, options)
        self.options = options
        self.metrics = Metrics()
        self.memory = MemoryLimit(reactor, self.entries, options.memory_limit)
        self._turns = Turns(reactor, options.loads_at_once)
        self._loaders: dict[Model, Loader] = {}
        self._overrides: list[ModelSource] = []
        self._additions: dict[str, Addition] = {}
        self._closed = False

    def require_open(self) -> None:
        if self._closed:
            raise InferenceError("the runtime is closed", Code.UNAVAILABLE)

    # Loading. These block.

    def discover(self, allow_empty: bool = False) -> dict[str, ModelSource]:
        added = {name: addition.source for name, addition in self._additions.copy().items()}
        return self._roots.discover(allow_empty) | added

    def load_all(self, names: Iterable[str]) -> list[Future[None]]:
        """Start loading models side by side. BLS from one's `initialize` waits for another."""
        with self.reactor.lock:
            entries = [self._begin_load(name) for name in dict.fromkeys(names)]
        listing = self._listing()
        return [
            self._start_load(each, partial(self._load, each, listing, False)) for each in entries
        ]

    def load(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        """Load or reload a model, optionally with a JSON config and files in place of its own."""
        with self.reactor.lock:
            entry = self._begin_load(name)
        # On a thread of its own, a load comes to a proper end even if its caller is interrupted.
        self._start_load(
            entry, partial(self._load, entry, self._listing(), True, config, files)
        ).result()

    def add(self, addition: Addition) -> None:
        """Load a model that no repository holds. Later loads of its name load it again."""
        with self.reactor.lock:
            entry = self._begin_load(addition.source.name)
        self._start_load(entry, partial(self._add, entry, addition)).result()

    def _listing(self) -> Listing:
        """For loads that start together. With a look each, N models would take N squared."""
        look, lock = cache(partial(self.discover, allow_empty=True)), threading.Lock()

        def listing() -> dict[str, ModelSource]:
            with lock:
                return look()

        return listing

    def _begin_load(self, name: str) -> Entry:
        self.require_open()
        entry = self.entries.setdefault(name, Entry(name))
        entry.loads += 1
        return entry

    def _start_load(self, entry: Entry, load: Callable[[], None]) -> Future[None]:
        try:
            return in_background(partial(self._in_turn, entry, load))
        except InferenceError as error:
            self._end_load(entry)
            refused: Future[None] = Future()
            refused.set_exception(restate(error, model=entry.name))
            return refused

    def _end_load(self, entry: Entry) -> None:
        with self.reactor.lock:
            entry.loads -= 1
            self._unpark(entry)
            if not entry.found and not entry.loads:  # a mistyped name leaves no trace
                self.entries.pop(entry.name, None)

    def _load(
        self,
        entry: Entry,
        listing: Listing,
        reload: bool,
        config: str | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        if reload or entry.latest is None:
            self._replace(entry, self._source(entry.name, listing, config, files), config)

    def _add(self, entry: Entry, addition: Addition) -> None:
        was_found = entry.found
        try:
            self._replace(entry, self._fetch(addition.source), None)
        except BaseException:
            entry.found = was_found  # a first add that fails leaves no trace
            addition.close()
            raise
        if (old := self._additions.get(entry.name)) is not None:
            old.close()
        self._additions[entry.name] = addition

    def _in_turn(self, entry: Entry, load: Callable[[], None]) -> None:
        try:
            with entry.turn:
                load()
        except InferenceError as error:
            message = f"failed to load '{entry.name}': {error.message}"
            entry.error = restate(error, message, entry.name)
            if not self._closed:
                outcome = "\nThe model as it was before goes on serving." if entry.latest else ""
                log.error(
                    "%s%s", restate(entry.error), outcome, event="load", about={"model": entry.name}
                )
            raise restate(entry.error) from None
        finally:
            self._end_load(entry)

    def _source(
        self, name: str, listing: Listing, config: str | None, files: Mapping[str, bytes] | None
    ) -> ModelSource:
        if files:
            if config is None:
                raise InferenceError("files need a config to go with them", Code.INVALID_ARG)
            self._overrides.append(overrides.unpack(name, files))
            return self._overrides[-1]
        if name in self._additions:
            return self._fetch(self._additions[name].find())
        if name not in (sources := listing()):
            message = f"failed to poll from model repository, which holds {list(sources)}"
            raise NotInRepository(message)
        return self._fetch(sources[name])

    def _fetch(self, source: ModelSource) -> ModelSource:
        with self.reactor.lock:
            entry = self.entries[source.name]
            entry.found = True  # so that a failed download counts as a failed load
            in_use = {model.directory for model in entry.models()}
        return self._roots.fetch(source, in_use)

    def _replace(self, entry: Entry, source: ModelSource, override: str | None) -> None:
        entry.found = True
        models: list[Model] = []  # the new ones
        staying: dict[int, Loader] = {}
        old_steps = entry.steps
        try:
            config = repository.read_config(source, override)
            if has_steps := is_ensemble(config):
                config = repository.complete_config(self.options.applied_to(config))
                self._load_steps(entry, config)
            folders = repository.versions(source, config)
            asked_for = config, version_folders(source.directory)
            staying = self._staying(entry, source, config, folders, asked_for == entry.asked_for)
            models = [
                Model(entry.name, version, source.directory, self.reactor, self.arena)
                for version in folders
                if version not in staying
            ]
            entry.booting = models
            if has_steps:
                in_parallel(partial(load_ensemble, self, model, config) for model in models)
            else:
                for model in models:
                    self._loaders[model] = Loader(
                        self, model, source, config, folders[model.version]
                    )
                self._boot(entry, models, list(staying.values()), config)
            served = sorted([*models, *(each.model for each in staying.values())], key=_version)
            with self.reactor.lock:
                self.require_open()
                for model in served if not has_steps else ():
                    self._loaders[model].commit()
                old, entry.booting, entry.error = entry.serve(served), [], None
                entry.asked_for = asked_for
                if not has_steps:
                    entry.steps = []
        except BaseException:
            with self.reactor.lock:
                for loader in staying.values():
                    loader.roll_back()
            self._stop(models, time.monotonic() + STOP_SECONDS)
            entry.booting, entry.steps = [], old_steps
            raise
        versions = ", ".join(map(str, entry.versions))
        log.info("loaded model '%s', version %s", entry.name, versions, about={"model": entry.name})
        if old:
            in_background(partial(self._retire, entry, old, None))

    def _staying(
        self,
        entry: Entry,
        source: ModelSource,
        config: Config,
        folders: Mapping[int, Path],
        is_asked_again: bool,
    ) -> dict[int, Loader]:
        """The versions that a load leaves running."""
        with self.reactor.lock:
            healthy = [m for m in entry.versions.values() if m.pool.state() is State.READY]
            loaders = [self._loaders[model] for model in healthy if model in self._loaders]
        staying = {
            version: loader
            for loader in loaders
            if (version := loader.model.version) in folders
            and loader.can_stay(source, config, folders[version])
        }
        return {} if is_asked_again and staying.keys() == folders.keys() else staying

    def _boot(self, entry: Entry, new: list[Model], staying: list[Loader], config: Config) -> None:
        models = [*new, *(loader.model for loader in staying)]
        with self.reactor.lock:
            replaced = [model for model in entry.versions.values() if model not in models]
            # A model that is awake is replaced only by one that has shown that it can start.
            is_wanted = self.options.loads_awake or any(model.pool.active for model in replaced)
        growing = [loader for loader in staying if loader.plan_resize(config)]
        jobs: list[Callable[[], None]] = [loader.resize for loader in staying]
        jobs += [partial(self._loaders[model].load, is_wanted) for model in new]
        with ExitStack() as room:
            if new or growing:
                room.enter_context(self._turns.take(models))
                room.enter_context(self.memory.room_to_load(models, replaced))
            in_parallel(jobs)

    def _load_steps(self, entry: Entry, config: Config) -> None:
        with self.reactor.lock:
            names = dict.fromkeys(step.model_name for step in steps_of(config))
            steps = [self.entries.setdefault(name, Entry(name)) for name in names]
            for step in steps:
                if circle := step.path_to(entry):
                    message = f"the ensemble contains itself: {' -> '.join([entry.name, *circle])}"
                    raise InferenceError(message, Code.INVALID_ARG)
            entry.steps = steps
            for request in [r for each in self.entries.values() for r in each.parked]:
                break_deadlock(request)
        for name, loading in zip(names, self.load_all(names), strict=True):
            if isinstance(error := loading.exception(), InferenceError):
                phrase = f"ensemble {entry.name} contains models that are not available"
                raise restate(error, f"{phrase} or ambiguous: {name}. {error.message}")
            loading.result()

    # Unloading. These block.

    def unload(self, name: str, steps_too: bool = False) -> list[Future[None]]:
        """Take a model out of service now. The futures end when its stubs are gone."""
        entry = self.entries.get(name)
        if entry is None:
            return []
        with entry.turn, self.reactor.lock:
            old, steps, entry.steps, entry.error = entry.serve([]), entry.steps, [], None
            self.reactor.conditions.review()  # a replaced model may be waiting for its sequences
        retiring = in_background(partial(self._retire, entry, old, STOP_SECONDS))
        if not steps_too:
            return [retiring]
        retiring.result()
        return [future for step in steps for future in self.unload(step.name, True)]

    def close(self, deadline: float) -> None:
        with self.reactor.lock:
            self._closed = True
            models = [model for entry in self.entries.values() for model in entry.models()]
        self._stop(models, deadline)
        with self.reactor.lock:
            for entry in self.entries.values():
                entry.serve([])
                entry.retiring.clear()
                entry.loads = 0
                self._unpark(entry)
        for source in self._overrides:
            overrides.remove(source)
        while self._additions:
            self._additions.popitem()[1].close()
        self._roots.close()

    def _retire(self, entry: Entry, models: list[Model], patience: float | None) -> None:
        def is_drained() -> bool:
            # Once a name is unloaded, no request can reach its sequences any more.
            return all(m.is_idle() if entry.latest else not m.unanswered for m in models)

        self.reactor.conditions.wait_until(lambda: self._closed or is_drained(), patience)
        if not self._closed:
            self._stop(models, time.monotonic() + STOP_SECONDS)
            with self.reactor.lock:
                entry.retiring = [model for model in entry.retiring if model not in models]

    def _stop(self, models: list[Model], deadline: float) -> None:
        with self.reactor.lock:
            instances = [instance for model in models for instance in model.pool.all()]
            templates = [template for model in models for template in model.pool.templates]
            for model in models:
                model.close()
            self.reactor.conditions.review()  # a load may be waiting for its turn
        # The templates go last, since they clean up what their forks have shared.
        for processes in (instances, templates):
            in_parallel(partial(each.stop, deadline) for each in processes)
        with self.reactor.lock:
            for model in models:
                model.close()  # again, for what a stub that died meanwhile gave back
                self.metrics.forget(model)
                model.cleanup.close()
                self._loaders.pop(model, None)
        for source in [
            s for s in self._overrides if any(m.directory == s.directory for m in models)
        ]:
            overrides.remove(source)


def _version(model: Model) -> int:
    return model.version
