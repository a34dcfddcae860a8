"""One scrape, in steps that are each short, however many models and series there are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from prometheus_client import Metric

from pb_runtime.log import dropped_records
from pb_runtime.server.core import Core
from pb_runtime.server.metrics.gpus import gpu_families, gpu_reading
from pb_runtime.server.metrics.machine import MachineMeter
from pb_runtime.server.metrics.models import (
    ScrapedVersion,
    gpu_memory_family,
    model_families,
    scraped,
)
from pb_runtime.server.metrics.readings import SharedReading
from pb_runtime.server.metrics.settings import MetricSettings
from pb_runtime.server.metrics.text import add_histogram, render, sample_names
from pb_runtime.server.steps import MANY, joined, pause
from pb_runtime.snapshots import GpuUsage, StubUsage

_MACHINE = {
    "utilization": "The busy share of the cores that the server may use, from 0 to 1",
    "memory_total_bytes": "The memory of the machine, or the limit of the cgroup",
    "memory_used_bytes": "How much of that is in use",
}
_MEMORY = {
    "limit": "The --memory-limit of the models' processes",
    "used": "Their proportional memory, at the latest weighing",
}
_ARENA = {
    "limit": "The most shared memory that the arena may use",
    "used": "Shared memory that holds tensors and messages",
    "committed": "Shared memory that the kernel has given to the arena",
}


_Usage = tuple[dict[str, float], dict[int, StubUsage]]  # of the machine, and of the stubs


class Exporter:
    def __init__(self, core: Core, settings: MetricSettings) -> None:
        self._core = core
        self._settings = settings
        self._model_families = list(model_families(settings))
        self._gpus = gpu_reading(core, settings.kept_seconds)
        self._usage: SharedReading[_Usage] | None = None
        if settings.cpu:
            machine, read_stubs = MachineMeter(), core.engine.stub_usage
            self._usage = SharedReading(
                lambda: (machine.read(), read_stubs()), settings.kept_seconds, ({}, {})
            )

    async def render(self) -> bytes:
        machine, stubs = await self._usage.get() if self._usage else ({}, {})
        gpus = await self._gpus.get()
        models = []
        for model in self._core.engine.snapshots():
            for version in model.versions:
                await pause()
                models.append(scraped(version, stubs, self._settings))
        parts, previous = [], ""
        for family in self._families(models, machine, gpus):
            await pause()
            parts.append(render(family, family.name != previous))
            previous = family.name
        return await joined(parts)

    def _families(
        self, models: list[ScrapedVersion], machine: dict[str, float], gpus: list[GpuUsage]
    ) -> Iterator[Metric]:
        """One with many samples comes as several in a row."""
        taken = set()  # a name that comes twice fails the whole scrape
        for family in chain(
            self._of_models(models, gpus), self._of_server(machine), gpu_families(gpus)
        ):
            taken.update(sample_names(family))
            yield family
        for name, custom in self._core.engine.metric_pages():
            if name not in taken:
                yield _custom(name, custom)

    def _of_models(self, models: list[ScrapedVersion], gpus: list[GpuUsage]) -> Iterator[Metric]:
        on_gpus = [gpu_memory_family(gpus)] if gpus else []
        for name, description, kind, add in self._model_families + on_gpus:
            family = Metric(name, description, kind)
            for model in models:
                if len(family.samples) >= MANY:
                    yield family
                    family = Metric(name, description, kind)
                add(family, model)
            yield family

    def _of_server(self, machine: dict[str, float]) -> Iterator[Metric]:
        core = self._core
        yield from _gauges("nv_cpu_{}", _MACHINE, machine)
        yield from _gauges("pb_arena_{}_bytes", _ARENA, core.engine.arena.usage())
        yield from _gauges("pb_memory_{}_bytes", _MEMORY, core.engine.memory())
        text = "Log records that were dropped, because the log could not keep up"
        family = Metric("pb_log_records_dropped", text, "counter")
        family.add_sample(family.name, {}, dropped_records())
        yield family
        text = "Requests that were refused for one of the server's limits"
        yield _counts("pb_requests_refused", text, "limit", core.refusals)
        text = "Connections and gRPC calls that the server ended, to protect its other clients"
        yield _counts("pb_connections_dropped", text, "reason", core.dropped_connections)


def _gauges(
    name: str, descriptions: dict[str, str], values: Mapping[str, float]
) -> Iterator[Metric]:
    for key, value in values.items():
        if key in descriptions:
            family = Metric(name.format(key), descriptions[key], "gauge")
            family.add_sample(family.name, {}, value)
            yield family


def _counts(name: str, description: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = Metric(name, description, "counter")
    for key, count in counts.items():
        family.add_sample(name, {label: key}, count)
    return family


def _custom(name: str, custom: dict[str, Any]) -> Metric:
    family = Metric(name, custom["description"], custom["kind"])
    for each in custom["series"]:
        if custom["kind"] == "histogram":
            add_histogram(family, each["labels"], each["buckets"], each["count"], each["sum"])
        else:
            family.add_sample(name, each["labels"], each["value"])
    return family
