"""What the runtime does when one model's stubs ask: BLS, logs, metrics and model control."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, get_args, get_origin

from pb_runtime.arena.arena import Arena
from pb_runtime.errors import Code, InferenceError, StubCrashed, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.instance import Instance, State
from pb_runtime.host.session import Reply
from pb_runtime.loading.memory import MemoryLimit
from pb_runtime.log import model_log
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.threads import answer_later
from pb_runtime.models.entry import Entry
from pb_runtime.models.metrics import Metrics
from pb_runtime.models.model import Model
from pb_runtime.models.readiness import can_serve
from pb_runtime.options import Options
from pb_runtime.request import Request
from pb_runtime.wire.structs import WireError

# What a stub may ask for, with each argument's type. Anything else is a corrupt message.
_SERVICES: dict[str, dict[str, Any]] = {
    "log": {"level": int, "message": str, "token": int},
    "audit": {"finding": str},
    "metric_family": {"name": str, "description": str, "kind": str},
    "metric": {"name": str, "labels": dict[str, str], "bounds": list[float]},
    "metric_update": {"series": int, "how": str, "value": float},
    "metric_value": {"series": int},
    "device_lost": {"fault": str, "details": str},
    "load_model": {"name": str, "config": str, "files": dict[str, bytes]},
    "unload_model": {"name": str, "dependents": bool},
    "is_model_ready": {"name": str, "version": str},
}


class CatalogView(Protocol):
    """What a model's loader and its services need of the catalog that has made them."""

    reactor: Reactor
    arena: Arena
    options: Options
    metrics: Metrics
    memory: MemoryLimit
    entries: dict[str, Entry]

    def require_open(self) -> None: ...

    def find(self, name: str, version: int = -1) -> Model: ...

    def submit(self, request: Request) -> None: ...

    def load(self, name: str, config: str | None, files: Mapping[str, bytes] | None) -> None: ...

    def unload(self, name: str, steps_too: bool) -> object: ...


class ModelServices:
    def __init__(self, catalog: CatalogView, model: Model) -> None:
        self.reactor = catalog.reactor
        self.arena = catalog.arena
        self.executed: Callable[[Batch], None] = model.count_batch
        self._catalog = catalog
        self._model = model
        self._log = log = model_log(model.name)
        metrics = catalog.metrics
        self._immediate: dict[str, Callable[..., Any]] = {
            "audit": lambda finding: log.add(logging.INFO, "%s", finding, event="audit"),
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
            phrase = f"Model {request.model_name} - Error when running inference: "
            if error.code is Code.NOT_FOUND:
                phrase += "Failed for execute the inference request."
                phrase += f" Model '{request.model_name}' is not ready. "
            raise restate(error, phrase + error.message) from None

    def serve(
        self, instance: Instance, method: str, arguments: dict[str, Any], reply: Reply
    ) -> None:
        types = _SERVICES.get(method)
        if types is None or types.keys() != arguments.keys():
            raise WireError(f"there is no service {method!r} that takes {sorted(arguments)}")
        if not all(_is_a(arguments[name], kind) for name, kind in types.items()):
            raise WireError(f"an argument of the service {method!r} has the wrong type")
        if method == "log":
            self._add_to_log(instance, **arguments)
            reply(None)
        elif method in self._immediate:
            try:
                reply(self._immediate[method](**arguments))
            except InferenceError as error:
                reply(error)
        elif method == "device_lost":
            _blame_device(instance, **arguments)
        else:
            instance.has_asked |= instance.state is not State.READY
            reply = partial(self._end_asking, instance, arguments["name"], reply)
            job = partial(self._blocking[method], instance, **arguments)
            answer_later(job, self.reactor.lock, reply)

    def _add_to_log(self, instance: Instance, level: int, message: str, token: int) -> None:
        """`token` is that of the request that the model was working on, or 0."""
        about = instance.about
        if instance.stub is not None and (found := instance.stub.session.open.get(token)):
            about = {**about, **found[0].ids()}
        self._log.add(level, "%s", message, about=about)

    def _end_asking(self, instance: Instance, name: str, reply: Reply, result: Any) -> None:
        """One that has heard of a model which is still loading may ask again until it is ready."""
        entry = self._catalog.entries.get(name)
        instance.has_asked &= result is False and entry is not None and entry.loads > 0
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
        return can_serve(self._catalog.find, self.reactor, name, number)

    def _refuse_own_load(self, caller: Instance, name: str) -> None:
        if name == self._model.name and caller.state is not State.READY:
            raise InferenceError(f"model '{name}' cannot load or unload itself while it starts")


def _blame_device(instance: Instance, fault: str, details: str) -> None:
    if (stub := instance.stub) is not None:
        message = f"{stub.name} ended after {fault}, from which CUDA cannot recover"
        stub.kill(StubCrashed(message, traceback=str(details)))


def _is_a(value: Any, kind: Any) -> bool:
    if type(value) is not (get_origin(kind) or kind):
        return False
    inner = get_args(kind)
    if isinstance(value, dict):
        return all((type(key), type(item)) == inner for key, item in value.items())
    return not inner or all((type(item),) == inner for item in value)
