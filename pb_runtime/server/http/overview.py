"""`GET /v2/overview`: all that `pb-runtime top` shows, in one document.

Counts only grow, so a reader gets rates from two documents of the same `run`.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import orjson

from pb_runtime.server.core import Core
from pb_runtime.server.http.exchange import JSON, HttpExchange
from pb_runtime.server.metrics.gpus import gpu_reading
from pb_runtime.server.metrics.readings import SharedReading
from pb_runtime.server.steps import joined, pause
from pb_runtime.snapshots import GpuUsage, ModelSnapshot, StubUsage
from pb_runtime.snapshots.figures import describe

_KEPT_SECONDS = 0.2

_Run = tuple[str, SharedReading[dict[int, StubUsage]], SharedReading[list[GpuUsage]]]
_runs: WeakKeyDictionary[Core, _Run] = WeakKeyDictionary()


async def overview(exchange: HttpExchange) -> None:
    core, engine = exchange.core, exchange.core.engine
    if core not in _runs:
        _runs[core] = (
            secrets.token_hex(8),
            SharedReading(engine.stub_usage, _KEPT_SECONDS, {}),
            gpu_reading(core, _KEPT_SECONDS),
        )
    run, of_stubs, of_gpus = _runs[core]
    usage, gpus = await of_stubs.get(), await of_gpus.get()
    models: list[bytes] = []
    for model in engine.snapshots():
        if model.versions or model.has_failed or model.state == "LOADING":
            models.append((b"," if models else b"") + orjson.dumps(_of_model(model, usage, gpus)))
        await pause()
    server = {"run": run, "arena": engine.arena.usage(), "memory": engine.memory()}
    rest = orjson.dumps({**server, "gpus": list(map(_of_gpu, gpus))})
    await exchange.reply(200, [JSON], [await joined([b'{"models":[', *models, b"],", rest[1:]])])


def _of_gpu(gpu: GpuUsage) -> dict[str, Any]:
    return {field: value for field, value in gpu._asdict().items() if field != "processes"}


def _of_model(
    model: ModelSnapshot, usage: Mapping[int, StubUsage], gpus: list[GpuUsage]
) -> dict[str, Any]:
    stubs = [
        {"label": label, "pid": pid, **usage[pid]._asdict()}
        for version in model.versions
        for label, pid in version.stubs
        if pid in usage
    ]
    pids = [pid for version in model.versions for _, pid in version.stubs]
    return {
        "name": model.name.encode(errors="replace").decode(),  # a folder's may not be UTF-8
        "state": model.state,
        "steps": model.steps,
        "read_at": time.monotonic(),
        **describe(model),
        "stubs": stubs,
        "gpu_memory_bytes": sum(gpu.processes.get(pid, 0) for gpu in gpus for pid in pids),
    }
