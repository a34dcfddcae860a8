"""Making one version's instances, and booting their stubs: at the load, and at any later time.

With PB_PRELOAD, each stub is a fork of a template. A template lives for as long as the pool has
an instance that uses it.
"""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.instance import Instance, State
from pb_runtime.host.process import Interpreter
from pb_runtime.host.stub import Starter, Stub
from pb_runtime.host.template import Forker, Template, TemplateLost
from pb_runtime.host.watchdog import Limits, Watchdog
from pb_runtime.loading.backends import ModelProgram
from pb_runtime.loading.loaded_files import LoadedFiles
from pb_runtime.loading.pool_plan import Place, PoolPlan
from pb_runtime.loading.recycling import Handover
from pb_runtime.loading.services import CatalogView, ModelServices
from pb_runtime.loading.warmup import warm_up
from pb_runtime.log import About, log, model_log
from pb_runtime.models.model import Model
from pb_runtime.options import count_option, seconds_option
from pb_runtime.scheduling.pool import FINALIZE_SECONDS

_LOST_THREADS = (
    "model '%s' has started threads that its instances will not have, since they are forks: %s."
    " Start them in after_fork(self, args), and see that they hold no lock"
)
_SHARED_CHANNELS = (
    "model '%s' has pipes or sockets open (%d), which its instances will share, since they are"
    " forks. If execute() uses one, such as a connection or a pool of processes, an instance can"
    ' get another\'s answer. Open them in after_fork(self, args), or set PB_PRELOAD to "import"'
)


class Launcher:
    """Its methods take the lock themselves."""

    def __init__(
        self,
        catalog: CatalogView,
        model: Model,
        program: ModelProgram,
        folder: Path,
        files: LoadedFiles,
        interpreter: Interpreter,
    ) -> None:
        self._catalog = catalog
        self._reactor = catalog.reactor
        self._model = model
        self._program = program
        self._folder = folder
        self._files = files
        self._interpreter = interpreter
        self._services = ModelServices(catalog, model)
        self._limits = Limits(
            seconds_option(program.config, "PB_LOAD_TIMEOUT"),
            seconds_option(program.config, "PB_EXECUTE_TIMEOUT"),
            count_option(program.config, "PB_MAX_RSS_MB", 0) << 20 or None,
        )
        self._has_booted = False
        self._templates: dict[tuple[str, ...], Template] = {}
        # The plan of each instance and template. The first gets its own once the config is whole.
        self._plans: dict[Instance, tuple[PoolPlan, Place]] = {}

    def place_of(self, instance: Instance) -> Place:
        return self._plans[instance][1]

    def add(self, plan: PoolPlan, count: int) -> list[Instance]:
        """Up to `count` more instances, in the first free places. The caller starts them."""
        with self._reactor.lock:
            taken = set(map(self.place_of, self._model.pool.active))
            free = (place for place in plan.places() if place not in taken)
            return [self._add(plan, place) for _, place in zip(range(count), free, strict=False)]

    def import_in(self, instance: Instance) -> Stub:
        """Block until the model's file is imported, in the template if the instance has one."""
        stub = (instance.template or instance).launch()
        if not stub.hooks:
            stub.hooks = stub.call(
                "load",
                file=str(self._program.file),
                version_dir=str(self._folder),
                import_path=[str(folder) for folder in self._program.import_path],
                host_path=self._interpreter.import_path,
            )
        return stub

    def replan(self, plan: PoolPlan) -> None:
        """For those that have only imported the file: the same plan, with the config complete."""
        self._plans = {each: (plan, place) for each, (_, place) in self._plans.items()}

    def discard(self, instance: Instance) -> None:
        """Block until an instance that has not started is gone, with its template."""
        for each in filter(None, (instance, instance.template)):
            each.stop(time.monotonic())
        with self._reactor.lock:
            self._model.pool.discard(instance)
            self._model.pool.templates.clear()
            self._templates.clear()
            self._plans.clear()

    def retire(self, instance: Instance) -> None:
        """Let it finish what it has begun, and then stop it."""
        self._model.pool.retire(instance, partial(self._forget, instance))

    def _forget(self, instance: Instance) -> None:
        del self._plans[instance]
        used = {each.template for each in self._model.pool.all()}
        for key, template in list(self._templates.items()):
            if template not in used:
                del self._templates[key]
                stop = partial(template.stop, time.monotonic() + FINALIZE_SECONDS)
                self._reactor.offload(stop, partial(self._forget_template, template))

    def _forget_template(self, template: Template, outcome: object) -> None:
        self._model.pool.templates.remove(template)
        del self._plans[template]

    def _add(self, plan: PoolPlan, place: Place) -> Instance:
        self._catalog.require_open()
        if self._model.closed:
            raise self._model.stopped_error()
        template = None
        label = plan.name_of(place)
        starter: Starter
        starter = own = self._interpreter_for(label, plan.threads.variables)
        if plan.preload and not self._interpreter.in_process:
            template = self._template_for(plan, place)
            usual = {**os.environ, **self._interpreter.environment, **plan.threads.variables}
            settings = {
                "title": own.environment["PB_STUB_TITLE"],
                "variables": {name: usual.get(name) for name in plan.threads.for_template()},
                "threads": plan.threads.count,
                "is_chosen": plan.threads.is_chosen,
            }
            starter = Forker(template, settings, own.on_line)
        instance = Instance(self._model.name, self._services, starter, self._prepare)
        instance.template, instance.about = template, self._about(label)
        self._plans[instance] = plan, place
        self._model.pool.add(instance)
        self._watch(instance, self._limits)
        return instance

    def _template_for(self, plan: PoolPlan, place: Place) -> Template:
        """What `initialize` builds depends on its device, so each device has its own."""
        kind = plan.config["instance_group"][place[0]]["kind"]
        key = (kind, str(place[2])) if plan.preload == "initialize" else ()
        if key not in self._templates:
            label = f"template_gpu{place[2]}" if key[:1] == ("KIND_GPU",) else "template"
            variables = plan.threads.for_template() | {"PB_STUB_TEMPLATE": "1"}
            starter = self._interpreter_for(label, variables)
            template = Template(self._model.name, self._services, starter, self._prepare_template)
            template.about = self._about(label)
            self._templates[key] = template
            self._plans[template] = plan, place
            self._model.pool.templates.append(template)
            self._watch(template, Limits(self._limits.load_seconds))
        return self._templates[key]

    def _about(self, label: str) -> About:
        return {"model": self._model.name, "version": str(self._model.version), "instance": label}

    def _interpreter_for(self, label: str, variables: dict[str, str]) -> Interpreter:
        model, usual, on_line = self._model, self._interpreter, None
        variables = variables | {"PB_STUB_TITLE": f"pb-stub {model.name}/{model.version} {label}"}
        if self._catalog.options.logs_output:
            variables["PB_STUB_LOGS"], add = "1", model_log(model.name).add
            on_line = partial(add, logging.INFO, "%s", event="output", about=self._about(label))
        return replace(usual, environment=usual.environment | variables, on_line=on_line)

    def _watch(self, instance: Instance, limits: Limits) -> None:
        # A thread cannot be killed, and may be standing at a breakpoint.
        if limits != Limits() and not self._interpreter.in_process:
            Watchdog(self._reactor, instance, limits, partial(self._recycle, instance))

    def _recycle(self, old: Instance, size: int) -> None:
        if old in self._model.pool.active:
            with suppress(InferenceError):  # it is being stopped
                new = self._add(*self._plans[old])
                Handover(self._reactor, self._model.pool, old, new, partial(self._forget, old))
                message = "model '%s' holds %d MB, more than its PB_MAX_RSS_MB"
                log.warning(
                    f"{message}; replacing its process", old.model_name, size >> 20, about=old.about
                )

    # Booting. These block.

    def _prepare_template(self, template: Instance) -> int:
        plan, place = self._plan_of(template)
        self._files.warn_of_changes()
        stub = self.import_in(template)
        if has_initialized := plan.preload == "initialize":
            stub.call("initialize", args=plan.arguments(self._model, place))
        threads, channels = stub.call("seal", has_initialized=has_initialized)
        if threads:
            log.warning(_LOST_THREADS, self._model.name, ", ".join(threads), about=template.about)
        if channels and plan.most > 1:
            log.warning(_SHARED_CHANNELS, self._model.name, channels, about=template.about)
        return 0

    def _prepare(self, instance: Instance) -> int:
        model, (plan, place) = self._model, self._plan_of(instance)
        # What a sleeping model writes as it first wakes is no change to its files.
        is_first_wake = instance.is_waking and not self._has_booted and self._files.are_unchanged()
        if isinstance(instance.template, Template):
            stub = _fork(instance, instance.template)
        else:
            self._files.warn_of_changes()
            stub = self.import_in(instance)
        is_async = "async execute" in stub.hooks
        usual = sys.maxsize if is_async and model.decoupled else 1
        concurrency = count_option(model.config, "PB_CONCURRENCY", usual)
        if concurrency > 1 and not is_async:
            raise InferenceError(
                "PB_CONCURRENCY needs `async def execute`; to run a plain execute() several"
                " times at once, raise the count of its instance_group",
                Code.INVALID_ARG,
            )
        args = plan.arguments(model, place)
        if instance.template is None or plan.preload == "import":
            stub.call("initialize", args=args)
        if plan.preload:
            stub.call("after_fork", args=args)
        warm_up(model, stub, self._reactor, self._catalog.arena)
        if is_first_wake:
            self._files.remember()
        self._has_booted = True
        return concurrency

    def _plan_of(self, instance: Instance) -> tuple[PoolPlan, Place]:
        if (found := self._plans.get(instance)) is None:
            raise self._model.stopped_error()
        return found


def _fork(instance: Instance, template: Template) -> Stub:
    """If the template dies meanwhile, the instance waits for its successor."""
    while True:
        template.wait_until_ready(lambda: instance.state is State.STOPPED)
        with suppress(TemplateLost):
            stub = instance.launch()
            stub.hooks = template.hooks
            return stub
