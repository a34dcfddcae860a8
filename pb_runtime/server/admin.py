"""Everything but inference, as plain data in the shape of the protocol's JSON."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import version as version_of
from typing import Any

from pb_runtime.errors import Code, InferenceError
from pb_runtime.loading.status import state_of
from pb_runtime.models.contract import Declared
from pb_runtime.models.entry import Entry
from pb_runtime.models.model import Model
from pb_runtime.models.readiness import can_serve
from pb_runtime.server.core import Core, in_thread
from pb_runtime.server.cuda_region import CudaRegion
from pb_runtime.server.plan import parse_version
from pb_runtime.server.refusals import invalid

Document = dict[str, Any]

_EXTENSIONS = (
    *("classification", "sequence", "model_repository", "model_repository(unload_dependents)"),
    *("schedule_policy", "model_configuration", "system_shared_memory", "cuda_shared_memory"),
    *("binary_tensor_data", "parameters", "statistics", "logging"),
)
_version = cache(partial(version_of, "pb-runtime"))


def server_metadata(core: Core) -> Document:
    return {"name": core.settings.name, "version": _version(), "extensions": list(_EXTENSIONS)}


async def server_ready(core: Core) -> bool:
    try:
        core.engine.require_open()
    except InferenceError:
        return False
    if core.stopping.is_set() or not core.settings.strict_readiness:
        return not core.stopping.is_set()
    with core.engine.reactor.lock:
        # One that is being added, was unloaded, or that a client failed to add, takes no
        # traffic away from the others.
        names = [
            entry.name
            for entry in core.engine.catalog.entries.values()
            if entry.latest or (entry.error and entry.name not in core.declined)
        ]
    return await in_thread(lambda: all(_is_ready(core, name, -1) for name in names))


async def model_ready(core: Core, name: str, version: str) -> bool:
    return await in_thread(partial(_is_ready, core, name, parse_version(version)))


def _is_ready(core: Core, name: str, version: int) -> bool:
    engine = core.engine
    return not engine.refusal and can_serve(engine.catalog, engine.reactor, name, version)


def model_metadata(core: Core, name: str, version: str) -> Document:
    models = _models(core, name, version)
    model = models[-1]
    return {
        "name": name,
        "versions": [str(each.version) for each in models],
        "platform": model.config["platform"] or model.config["backend"],
        "inputs": _tensors(model.contract.inputs),
        "outputs": _tensors(model.contract.outputs),
    }


def _tensors(declared: dict[str, Declared]) -> list[Document]:
    return [
        {"name": name, "datatype": entry.dtype, "shape": list(entry.outer)}
        for name, entry in declared.items()
    ]


def model_config(core: Core, name: str, version: str) -> Document:
    return core.model(name, parse_version(version)).config


def _models(core: Core, name: str, version: str) -> list[Model]:
    """The version that is named, or else all of them, oldest first."""
    with core.engine.reactor.lock:
        model = core.model(name, number := parse_version(version))
        versions = core.engine.catalog.entries[name].versions
        return list(versions.values()) if number == -1 else [model]


def served(core: Core) -> list[Model]:
    """Under the lock."""
    entries = sorted(core.engine.catalog.entries.items())
    return [model for _, entry in entries for model in entry.versions.values()]


def statistics(core: Core, name: str, version: str) -> Document:
    with core.engine.reactor.lock:
        try:
            models = _models(core, name, version) if name else served(core)
        except InferenceError as error:
            phrase = f"requested model '{name}' is not available"
            if version and any(model.name == name for model in served(core)):
                phrase = f"requested model version is not available for model '{name}'"
            raise invalid(f"{phrase}: {error.message}") from None
        return {"model_stats": [_statistics(model) for model in models]}


def _statistics(model: Model) -> Document:
    """Tensors reach a stub by handle, so no time goes to `compute_input` or `compute_output`."""
    numbers = model.statistics
    count = numbers.success.count
    last_ns = numbers.last_ns and time.time_ns() - (time.monotonic_ns() - numbers.last_ns)
    return {
        "name": model.name,
        "version": str(model.version),
        "last_inference": last_ns // 1_000_000,
        "inference_count": numbers.inferences,
        "execution_count": executions(model),
        "inference_stats": {
            "success": _duration(count, numbers.success.ns),
            "fail": _duration(numbers.failure.count, numbers.failure.ns),
            "queue": _duration(count, numbers.queue_ns),
            **_compute(count, numbers.compute_ns),
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": size, **_compute(tally.count, tally.ns)}
            for size, tally in sorted(numbers.batches.items())
        ],
        "memory_usage": [],
    }


def executions(model: Model) -> int:
    if "ensemble_scheduling" in model.config:
        return model.statistics.success.count
    return sum(tally.count for tally in model.statistics.batches.values())


def _compute(count: int, ns: int) -> Document:
    return {
        "compute_input": _duration(count, 0),
        "compute_infer": _duration(count, ns),
        "compute_output": _duration(count, 0),
    }


def _duration(count: int, ns: int) -> Document:
    return {"count": count, "ns": ns}


async def index(core: Core, only_ready: bool) -> list[Document]:
    rows = await in_thread(partial(_index, core))
    return [row for row in rows if not only_ready or row.get("state") == "READY"]


def _index(core: Core) -> list[Document]:
    found = core.engine.catalog.discover(allow_empty=True)
    rows: dict[str, list[Document]] = {name: [{"name": name}] for name in found}
    with core.engine.reactor.lock:
        for entry in core.engine.catalog.entries.values():
            rows[entry.name] = _rows(entry)
    flat = [row for _, each in sorted(rows.items()) for row in each]
    for row in flat:
        if row.get("state") == "READY" and not _is_ready(core, row["name"], int(row["version"])):
            row.update(state="UNAVAILABLE", reason="its is_ready() does not return True")
    return flat


def _rows(entry: Entry) -> list[Document]:
    state, reason = state_of(entry)
    if state == "UNAVAILABLE" and entry.retiring and not entry.latest:
        state, reason = "UNLOADING", ""
    row = {"name": entry.name, "state": state} | ({"reason": reason} if reason else {})
    return [{**row, "version": str(version)} for version in entry.last_versions] or [row]


async def load(core: Core, name: str, config: str | None, files: Mapping[str, bytes]) -> None:
    _require_control(core)
    entries = core.engine.catalog.entries
    had_failed = name in entries and entries[name].error is not None
    try:
        await in_thread(partial(core.engine.catalog.load, name, config, files))
    except InferenceError as error:
        if name in entries and not had_failed:
            core.declined.add(name)
        # Whatever the cause, it lies in the files that the client chose.
        code = error.code if error.code is Code.UNAVAILABLE else Code.INVALID_ARG
        cause = error.message.removeprefix(f"failed to load '{name}': ")
        message = f"load failed for model '{name}': {cause}"
        if cause.startswith("failed to poll"):
            message = f"failed to load '{name}', {cause}"
        raise InferenceError(message, code, traceback=error.traceback) from None


async def unload(core: Core, name: str, dependents: bool) -> None:
    """The model takes no request once this returns, and its open ones go on to their end."""
    _require_control(core)
    await in_thread(partial(core.engine.catalog.unload, name, dependents))


def _require_control(core: Core) -> None:
    if reason := core.settings.no_model_control:
        raise InferenceError(reason, Code.UNAVAILABLE)


def log_settings(core: Core, changes: Mapping[str, Any]) -> Document:
    if core.logs is None:
        message = "logging belongs to the application that this server is mounted in"
        raise InferenceError(message, Code.UNSUPPORTED)
    core.logs.update(changes)
    return dict(core.logs.settings)


def no_tracing() -> InferenceError:
    return InferenceError(
        "the server does not support tracing; a request's W3C trace context reaches the model"
        " as request.trace().get_context()",
        Code.UNSUPPORTED,
    )


def register_cuda(core: Core, name: str, raw_handle: bytes, device_id: int, byte_size: int) -> None:
    core.regions.register(name, partial(CudaRegion, name, raw_handle, device_id, byte_size))
