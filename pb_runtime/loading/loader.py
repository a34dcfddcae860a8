"""From one version's files to a model that is ready. Everything here blocks.

The first stub imports the file. If that has `auto_complete_config`, the stub runs
it and is then replaced, so that the hook leaves no state behind.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pb_runtime import repository
from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.gpu import driver
from pb_runtime.host.instance import Instance
from pb_runtime.host.stub import Stub
from pb_runtime.host.watchdog import Limits, Watchdog
from pb_runtime.loading.backends import find_program
from pb_runtime.loading.ensemble_links import check_links
from pb_runtime.loading.interpreters import choose_interpreter
from pb_runtime.loading.loaded_files import LoadedFiles
from pb_runtime.loading.recycling import Handover
from pb_runtime.loading.services import CatalogView, ModelServices
from pb_runtime.loading.warmup import warm_up, warm_up_ensemble
from pb_runtime.log import log
from pb_runtime.loop.threads import in_parallel
from pb_runtime.models.model import Model
from pb_runtime.options import count_option, flag_option, seconds_option
from pb_runtime.repository import Config, ModelSource, lfs
from pb_runtime.repository.config import DEFAULT_FILES
from pb_runtime.scheduling.dynamic import DynamicBatcher
from pb_runtime.scheduling.ensemble import Ensemble
from pb_runtime.scheduling.sequence import SequenceBatcher
from pb_runtime.scheduling.sequence_inputs import States


def load_ensemble(catalog: CatalogView, model: Model, config: Config) -> None:
    """The models of its steps are loaded already."""
    ensemble = Ensemble(config, catalog)
    _warn_of_ignored(config)
    with catalog.reactor.lock:
        check_links(config, catalog.find)
        if ensemble.is_decoupled():
            config = config | {"model_transaction_policy": {"decoupled": True}}
    model.configure(config, catalog.options.strict)
    with catalog.reactor.lock:
        model.scheduler, model.make_scheduler = ensemble, partial(Ensemble, config, catalog)
    warm_up_ensemble(model, catalog.reactor, catalog.arena)


def _warn_of_ignored(config: Config) -> None:
    for field in repository.ignored_fields(config):
        log.warning("model '%s': the config field %s has no effect here", config["name"], field)
    for key, text in repository.unfilled_parameters(config).items():
        log.warning("model '%s': parameter %s is the unfilled %s", config["name"], key, text)


class Loader:
    """Boots one version's stubs: now, and again after each crash."""

    def __init__(
        self, catalog: CatalogView, model: Model, source: ModelSource, config: Config, folder: Path
    ) -> None:
        config = catalog.options.applied_to(config)
        self._program = find_program(source, config, folder, catalog.options.backend_directory)
        self._catalog = catalog
        self._model = model
        self._config = self._program.config
        self._folder = folder
        self._gpus = range(driver.current().count())
        self._limits = Limits(
            seconds_option(config, "PB_LOAD_TIMEOUT"),
            seconds_option(config, "PB_EXECUTE_TIMEOUT"),
            count_option(config, "PB_MAX_RSS_MB", 0) << 20 or None,
        )
        self._services = ModelServices(catalog, model)
        self._files = model.cleanup.enter_context(closing(LoadedFiles(source, folder)))
        self._interpreter = replace(
            choose_interpreter(catalog.options, source, config), sources=self._files.sources
        )

    def load(self) -> None:
        try:
            self._load()
        except InferenceError as error:
            # The model may have opened one itself, and failed in words that do not say so.
            if (pointer := self._files.find_lfs_pointer()) and pointer != self._backends_own_file():
                raise restate(error, f"{error.message}. Note {pointer}: {lfs.POINTER}") from None
            raise

    def _backends_own_file(self) -> Path:
        """A built-in backend looks at this one itself."""
        name = self._config["default_model_filename"] or DEFAULT_FILES.get(self._config["backend"])
        return self._folder / str(name) if not self._program.import_path else Path()

    def _load(self) -> None:
        catalog, model = self._catalog, self._model
        first = self._add_instance()
        config = repository.complete_config(
            self._auto_complete(first), cpu_fallback=catalog.options.cpu_fallback, gpus=self._gpus
        )
        _warn_of_ignored(config)
        cpu_only = bool(self._gpus) and flag_option(config, "FORCE_CPU_ONLY_INPUT_TENSORS", True)
        model.configure(config, catalog.options.strict, cpu_only)
        placements = list(self._placements(config))
        instances = [first, *(self._add_instance() for _ in placements[1:])]

        reactor = catalog.reactor
        limit = count_option(config, "PB_MAX_QUEUE_SIZE", catalog.options.queue_limit)
        if "sequence_batching" in config:
            states = States(config, model.directory, catalog.arena, cpu_only)
            make = partial(SequenceBatcher, config, model.pool, reactor, limit, states)
            model.make_scheduler = make
        else:
            model.make_scheduler = partial(
                DynamicBatcher, config, model.pool, reactor.timers, limit
            )
        with reactor.lock:
            model.scheduler = model.make_scheduler()
        in_parallel(
            partial(instance.start, partial(self._prepare, args))
            for instance, args in zip(instances, placements, strict=True)
        )
        self._files.remember()

    def _add_instance(self) -> Instance:
        instance = Instance(self._model.name, self._services, self._interpreter)
        with self._catalog.reactor.lock:
            self._catalog.require_open()
            if self._model.closed:
                raise self._model.stopped_error()
            self._model.pool.add(instance)
            # A thread cannot be killed, and may be standing at a breakpoint.
            if self._limits != Limits() and not self._interpreter.in_process:
                on_leak = partial(self._recycle, instance)
                Watchdog(self._catalog.reactor, instance, self._limits, on_leak)
        return instance

    def _recycle(self, old: Instance, size: int) -> None:
        with suppress(InferenceError):  # it is being stopped
            Handover(self._catalog.reactor, self._model.pool, old, self._add_instance())
            message = "model '%s' holds %d MB, more than its PB_MAX_RSS_MB; replacing its process"
            log.warning(message, old.model_name, size >> 20)

    def _import(self, instance: Instance) -> Stub:
        stub = instance.launch()
        if not stub.hooks:
            stub.hooks = stub.call(
                "load",
                file=str(self._program.file),
                version_dir=str(self._folder),
                import_path=[str(folder) for folder in self._program.import_path],
            )
        return stub

    def _auto_complete(self, instance: Instance) -> Config:
        cpu_fallback = self._catalog.options.cpu_fallback
        config = repository.add_defaults(self._config, cpu_fallback=cpu_fallback, gpus=self._gpus)
        stub = self._import(instance)
        if "auto_complete_config" not in stub.hooks:
            return self._config
        completed: Config = json.loads(stub.call("auto_complete_config", config=json.dumps(config)))
        stub.end()
        return completed

    def _placements(self, config: Config) -> Iterator[dict[str, str]]:
        """The arguments of `initialize`, for each instance."""
        model = self._model
        for group in config["instance_group"]:
            for index in range(group["count"]):
                for device in group["gpus"] or [0]:
                    yield {
                        "model_config": json.dumps(config),
                        "model_instance_kind": group["kind"].removeprefix("KIND_"),
                        "model_instance_name": f"{group['name']}_{index}",
                        "model_instance_device_id": str(device),
                        "model_repository": str(model.directory),
                        "model_version": str(model.version),
                        "model_name": model.name,
                    }

    def _prepare(self, args: dict[str, str], instance: Instance) -> int:
        model = self._model
        self._files.warn_of_changes()
        stub = self._import(instance)
        is_async = "async execute" in stub.hooks
        usual = sys.maxsize if is_async and model.decoupled else 1
        concurrency = count_option(model.config, "PB_CONCURRENCY", usual)
        if concurrency > 1 and not is_async:
            raise InferenceError(
                "PB_CONCURRENCY needs `async def execute`; to run a plain execute() several"
                " times at once, raise the count of its instance_group",
                Code.INVALID_ARG,
            )
        stub.call("initialize", args=args)
        warm_up(model, stub, self._catalog.reactor, self._catalog.arena)
        return concurrency
