"""From one version's files to a model that is ready. Everything here blocks.

The first stub imports the file. If that has `auto_complete_config`, the stub runs
it and is then replaced, so that the hook leaves no state behind.
"""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from pb_runtime import repository
from pb_runtime.errors import InferenceError, restate
from pb_runtime.gpu import driver
from pb_runtime.host.instance import Instance
from pb_runtime.loading.backends import find_program
from pb_runtime.loading.ensemble_links import check_links
from pb_runtime.loading.interpreters import choose_interpreter
from pb_runtime.loading.launcher import Launcher
from pb_runtime.loading.loaded_files import LoadedFiles
from pb_runtime.loading.pool_plan import PoolPlan, plan_pool
from pb_runtime.loading.resizing import essence, resized
from pb_runtime.loading.scaler import Scaler
from pb_runtime.loading.services import CatalogView
from pb_runtime.loading.warmup import warm_up_ensemble
from pb_runtime.log import log
from pb_runtime.loop.threads import in_parallel
from pb_runtime.models.model import Model
from pb_runtime.options import count_option, flag_option
from pb_runtime.repository import Config, ModelSource, lfs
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
    """One version's. A load calls `load` or `resize`, and then `commit` or `roll_back`."""

    def __init__(
        self, catalog: CatalogView, model: Model, source: ModelSource, config: Config, folder: Path
    ) -> None:
        config = catalog.options.applied_to(config)
        self.model = model
        self._program = find_program(source, config, folder, catalog.options.backend_directory)
        self._catalog = catalog
        self._config = self._program.config
        self._source = source
        self._folder = folder
        self._gpus = range(driver.current().count())
        self._essence = essence(self._with_defaults(config))
        self._files = files = model.cleanup.enter_context(closing(LoadedFiles(source, folder)))
        interpreter = choose_interpreter(
            catalog.options, source, config, catalog.require_open, model.cleanup
        )
        self._environment = interpreter.environment
        interpreter = replace(interpreter, sources=files.sources)
        self._launcher = Launcher(catalog, model, self._program, folder, files, interpreter)
        self._scaler = Scaler(catalog.reactor, model, self._launcher, catalog.memory)
        self._plan: PoolPlan  # that the load under way will commit
        self._added: list[Instance] = []  # by that load

    def can_stay(self, source: ModelSource, config: Config, folder: Path) -> bool:
        """Whether a load would bring back the same model, if perhaps with other counts."""
        config = self._with_defaults(self._catalog.options.applied_to(config))
        is_same = (source, folder, essence(config)) == (self._source, self._folder, self._essence)
        return is_same and self._files.are_unchanged()

    def plan_resize(self, config: Config) -> bool:
        """For a `config` with which the model can stay. Says whether it takes more instances."""
        config = self._with_defaults(self._catalog.options.applied_to(config))
        self._files.accept_config()
        self._plan = plan_pool(resized(self.model.config, config), self._environment)
        with self._catalog.reactor.lock:
            return self._missing() > 0

    def _missing(self) -> int:
        places = set(map(self._launcher.place_of, self.model.pool.active))
        return self._plan.least - len(places.intersection(self._plan.places()))

    def resize(self) -> None:
        """Boot the instances that it takes."""
        with self._catalog.reactor.lock:
            if self._scaler.is_held:  # the load has failed already, in another version
                return
            self._scaler.is_held = True
            self._added = self._launcher.add(self._plan, self._missing())
        in_parallel(instance.start for instance in self._added)

    def commit(self) -> None:
        """Under the lock, as the model takes over."""
        self._added = []
        self.model.reconfigure(self._plan.config)
        self._scaler.follow(self._plan)

    def roll_back(self) -> None:
        """Under the lock, for a model that has stayed through a load that failed."""
        for instance in self._added:
            if instance in self.model.pool.active:
                self._launcher.retire(instance)
        self._added = []
        self._scaler.follow(self._scaler.plan)

    def load(self, is_wanted: bool) -> None:
        """If it `is_wanted`, it gets an instance even where it could start asleep."""
        try:
            self._load(is_wanted)
        except InferenceError as error:
            # The model may have opened one itself, and failed in words that do not say so.
            if "Git LFS" not in error.message and (pointer := self._files.find_lfs_pointer()):
                raise restate(error, f"{error.message}. Note {pointer}: {lfs.POINTER}") from None
            raise

    def _load(self, is_wanted: bool) -> None:
        catalog, model, launcher = self._catalog, self.model, self._launcher
        shown = self._with_defaults(self._config)
        [first] = launcher.add(plan_pool(shown, self._environment), 1)
        stub, config = launcher.import_in(first), self._config
        if has_hook := "auto_complete_config" in stub.hooks:
            config = json.loads(stub.call("auto_complete_config", config=json.dumps(shown)))
        config = repository.complete_config(
            config, cpu_fallback=catalog.options.cpu_fallback, gpus=self._gpus
        )
        _warn_of_ignored(config)
        cpu_only = bool(self._gpus) and self._needs_cpu_inputs(config)
        model.configure(config, catalog.options.strict, cpu_only)
        self._plan = plan = plan_pool(config, self._environment)
        model.pool.least, count = plan.least, max(plan.least, is_wanted)
        if has_hook or not count:
            launcher.discard(first)
        launcher.replan(plan)
        launcher.add(plan, count - len(model.pool.active))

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
        in_parallel([instance.start for instance in model.pool.active])
        self._files.remember()

    def _needs_cpu_inputs(self, config: Config) -> bool:
        is_on_gpus = all(group["kind"] == "KIND_GPU" for group in config["instance_group"])
        usual = not (self._program.reads_gpu_inputs and is_on_gpus)
        return flag_option(config, "FORCE_CPU_ONLY_INPUT_TENSORS", usual)

    def _with_defaults(self, config: Config) -> Config:
        cpu_fallback = self._catalog.options.cpu_fallback
        return repository.add_defaults(config, cpu_fallback=cpu_fallback, gpus=self._gpus)
