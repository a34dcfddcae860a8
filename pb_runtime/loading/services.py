"""What the runtime does when one model's stubs ask: BLS, logs, metrics and model control."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from pb_runtime.errors import Code, InferenceError, StubCrashed, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.instance import Instance, State
from pb_runtime.host.session import Reply
from pb_runtime.loop.threads import in_background
from pb_runtime.models.model import Model
from pb_runtime.models.readiness import can_serve
from pb_runtime.request import Request

if TYPE_CHECKING:
    from pb_runtime.loading.catalog import Catalog


class ModelServices:
    def __init__(self, catalog: Catalog, model: Model) -> None:
        self.reactor = catalog.reactor
        self.arena = catalog.arena
        self.executed: Callable[[Batch], None] = model.statistics.record_batch
        self._catalog = catalog
        self._model = model
        self._log = logging.getLogger(f"pb_runtime.model.{model.name}")
        metrics = catalog.metrics
        self._immediate: dict[str, Callable[..., Any]] = {
            "log": lambda level, message: self._log.log(level, "%s", message),
            "metric_family": partial(metrics.add_family, model),
            "metric": partial(metrics.add_series, model),
            "metric_update": metrics.update,
            "metric_value": metrics.value,
        }
        self._blocking: dict[str, Callable[..., Any]] = {
            "load_model": self._load_model,
            "unload_model": self._unload_model,
            "is_model_ready": self._is_model_ready,
        }

    def infer(self, request: Request) -> None:
        if request.model_name in self._catalog.entries:
            self._model.callees.add(request.model_name)
        try:
            self._catalog.submit(request)
        except InferenceError as error:
            if error.code is not Code.NOT_FOUND:
                raise
            phrase = f"Failed for execute the inference request. Model '{request.model_name}'"
            raise restate(error, f"{phrase} is not ready. {error.message}") from None

    def serve(
        self, instance: Instance, method: str, arguments: dict[str, Any], reply: Reply
    ) -> None:
        if method in self._immediate:
            try:
                reply(self._immediate[method](**arguments))
            except InferenceError as error:
                reply(error)
        elif method == "device_lost":
            _blame_device(instance, **arguments)
        else:
            job = partial(self._blocking[method], instance, **arguments)
            in_background(partial(self._reply_later, job, reply))

    def _reply_later(self, job: Callable[[], Any], reply: Reply) -> None:
        try:
            result = job()
        except InferenceError as error:
            result = error
        except Exception as error:
            result = InferenceError(f"{type(error).__name__}: {error}", Code.INVALID_ARG)
        with self.reactor.lock:
            reply(result)

    def _load_model(
        self, caller: Instance, name: str, config: str, files: dict[str, bytes]
    ) -> None:
        self._refuse_own_load(caller, name)
        try:
            self._catalog.load(name, config or None, files)
        except InferenceError as error:
            raise restate(error, f"Failed to load model: {error.message}") from None

    def _unload_model(self, caller: Instance, name: str, dependents: bool) -> None:
        self._refuse_own_load(caller, name)
        # Without waiting: the caller may be what keeps that model busy.
        self._catalog.unload(name, dependents)

    def _is_model_ready(self, caller: Instance, name: str, version: str) -> bool:
        try:
            number = int(version or -1)
        except ValueError:
            return False
        return can_serve(self._catalog, self.reactor, name, number)

    def _refuse_own_load(self, caller: Instance, name: str) -> None:
        if name == self._model.name and caller.state is not State.READY:
            raise InferenceError(f"model '{name}' cannot load or unload itself while it starts")


def _blame_device(instance: Instance, fault: str, details: str) -> None:
    if (stub := instance.stub) is not None:
        message = f"{stub.name} ended after {fault}, from which CUDA cannot recover"
        stub.kill(StubCrashed(message, traceback=str(details)))
