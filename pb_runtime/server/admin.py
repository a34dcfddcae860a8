"""Everything but inference, as plain data in the shape of the protocol's JSON."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import version as version_of
from typing import Any

from pb_runtime.errors import Code, InferenceError, NotInRepository
from pb_runtime.repository.buckets.failures import FetchFailed
from pb_runtime.server.core import Core, in_thread
from pb_runtime.server.cuda_region import CudaRegion
from pb_runtime.server.plan import parse_version
from pb_runtime.server.refusals import invalid, log, shown
from pb_runtime.snapshots import Declared, ModelSnapshot, VersionSnapshot

Document = dict[str, Any]

_EXTENSIONS = (
    *("classification", "sequence", "model_repository", "model_repository(unload_dependents)"),
    *("schedule_policy", "model_configuration", "system_shared_memory", "cuda_shared_memory"),
    *("binary_tensor_data", "parameters", "statistics", "trace", "logging"),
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
    # One that is being added, was unloaded, or that a client failed to add, takes no
    # traffic away from the others.
    names = [
        name
        for name, model in core.engine.snapshot().items()
        if model.versions or (model.has_failed and name not in core.declined)
    ]
    return await in_thread(lambda: all(map(core.engine.is_ready, names)))


async def model_ready(core: Core, name: str, version: str) -> bool:
    return await in_thread(partial(core.engine.is_ready, name, parse_version(version)))


def model_metadata(core: Core, name: str, version: str) -> Document:
    models = [each.info for each in _versions(core, name, version)]
    model = models[-1]
    return {
        "name": name,
        "versions": [str(each.version) for each in models],
        "platform": model.config["platform"] or model.config["backend"],
        "inputs": _tensors(model.inputs),
        "outputs": _tensors(model.outputs),
    }


def _tensors(declared: Mapping[str, Declared]) -> list[Document]:
    return [
        {"name": name, "datatype": entry.dtype, "shape": list(entry.outer)}
        for name, entry in declared.items()
    ]


def model_config(core: Core, name: str, version: str) -> Document:
    return core.model(name, parse_version(version)).config


def _versions(core: Core, name: str, version: str) -> list[VersionSnapshot]:
    """The version that is named, or else all of them, oldest first."""
    number = parse_version(version)
    core.engine.require_open()
    while True:
        loaded = [each for model in core.engine.snapshot(name).values() for each in model.versions]
        if chosen := [each for each in loaded if number in (-1, each.info.version)]:
            return chosen
        core.model(name, number)  # which raises and says why, unless it has just been loaded


def served(core: Core) -> list[VersionSnapshot]:
    models = sorted(core.engine.snapshot().items())
    return [version for _, model in models for version in model.versions]


def statistics(core: Core, name: str, version: str) -> Document:
    return {"model_stats": [statistics_of(model) for model in counted(core, name, version)]}


def counted(core: Core, name: str, version: str) -> list[VersionSnapshot]:
    """The versions whose statistics are asked for."""
    try:
        return _versions(core, name, version) if name else served(core)
    except InferenceError as error:
        phrase = f"requested model '{name}' is not available"
        if version and any(model.info.name == name for model in served(core)):
            phrase = f"requested model version is not available for model '{name}'"
        raise invalid(f"{phrase}: {error.message}") from None


def statistics_of(model: VersionSnapshot) -> Document:
    """Tensors reach a stub by handle, so no time goes to `compute_input` or `compute_output`."""
    numbers = model.statistics
    count = numbers.success.count
    last_ns = numbers.last_ns and time.time_ns() - (time.monotonic_ns() - numbers.last_ns)
    return {
        "name": model.info.name,
        "version": str(model.info.version),
        "last_inference": last_ns // 1_000_000,
        "inference_count": numbers.inferences,
        "execution_count": model.executions,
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
    try:
        found = core.engine.discover(allow_empty=True)
    except FetchFailed as error:  # a bucket's outage must not hide the models that are serving
        log.warning("the index has only the models that were loaded: %s", error.message)
        found = {}
    rows: dict[str, list[Document]] = {name: [{"name": name}] for name in found}
    rows |= {name: _rows(model) for name, model in core.engine.snapshot().items()}
    flat = [row for _, each in sorted(rows.items()) for row in each]
    for row in flat:
        if row.get("state") == "READY" and not core.engine.is_ready(
            row["name"], int(row["version"])
        ):
            row.update(state="UNAVAILABLE", reason="its is_ready() does not return True")
    return flat


def _rows(entry: ModelSnapshot) -> list[Document]:
    state, reason = entry.state, entry.reason
    if state == "UNAVAILABLE" and entry.is_unloading:
        state, reason = "UNLOADING", ""
    row = {"name": entry.name, "state": state} | ({"reason": reason} if reason else {})
    return [{**row, "version": str(version)} for version in entry.last_versions] or [row]


async def load(core: Core, name: str, config: str | None, files: Mapping[str, bytes]) -> None:
    _require_control(core)
    had_failed = any(model.has_failed for model in core.engine.snapshot(name).values())
    try:
        await in_thread(partial(core.engine.load, name, config, files))
    except InferenceError as error:
        if core.engine.snapshot(name) and not had_failed:
            core.declined.add(name)
        # Whatever the cause, it lies in the files that the client chose.
        code = error.code if error.code is Code.UNAVAILABLE else Code.INVALID_ARG
        cause = error.message.removeprefix(f"failed to load '{name}': ")
        message = f"load failed for model '{name}': {cause}"
        if isinstance(error, NotInRepository):
            message = f"failed to load '{name}', {cause}"
        raise InferenceError(message, code, traceback=error.traceback) from None


async def unload(core: Core, name: str, dependents: bool) -> None:
    """The model takes no request once this returns, and its open ones go on to their end."""
    _require_control(core)
    await in_thread(partial(core.engine.unload, name, dependents))


def _require_control(core: Core) -> None:
    if reason := core.settings.no_model_control:
        raise InferenceError(reason, Code.UNAVAILABLE)


def log_settings(core: Core, changes: Mapping[str, Any]) -> Document:
    if core.logs is None:
        message = "logging belongs to the application that this server is mounted in"
        raise InferenceError(message, Code.UNSUPPORTED)
    core.logs.update(changes)
    return dict(core.logs.settings)


def trace_settings(core: Core, model: str, changes: Mapping[str, Any]) -> Document:
    """The server's, if `model` is ""."""
    if core.tracer is None:
        message = "tracing belongs to the application that this server is mounted in"
        raise InferenceError(message, Code.UNSUPPORTED)
    if model and not any(each.versions for each in core.engine.snapshot(model).values()):
        raise invalid(f"Request for unknown model : {shown(model)}")
    return core.tracer.update(model, changes)


def register_cuda(core: Core, name: str, raw_handle: bytes, device_id: int, byte_size: int) -> None:
    core.regions.register(name, partial(CudaRegion, name, raw_handle, device_id, byte_size))
