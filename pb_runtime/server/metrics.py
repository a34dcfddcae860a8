"""Prometheus metrics, read from the models' statistics when they are scraped.

So a request pays nothing for them. Names that start with `nv_` are Triton's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric, generate_latest

from pb_runtime.log import dropped_records
from pb_runtime.server import admin
from pb_runtime.server.core import Core
from pb_runtime.server.steps import MANY, joined, pause
from pb_runtime.snapshots import VersionSnapshot

CONTENT_TYPE = b"text/plain; charset=utf-8"

_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
_Column = tuple[str, str, Callable[[VersionSnapshot], float]]

_COUNTS: tuple[_Column, ...] = (
    (
        "nv_inference_request_success",
        "Requests that succeeded",
        lambda m: m.statistics.success.count,
    ),
    ("nv_inference_count", "Inferences; a batch of n counts n", lambda m: m.statistics.inferences),
    ("nv_inference_exec_count", "Calls of execute", lambda m: m.executions),
    (
        "pb_stub_restarts",
        "Restarts of the model's processes",
        lambda m: m.restarts,
    ),
    ("pb_model_wakes", "Times that a request has woken the model", lambda m: m.wakes),
    ("pb_model_evictions", "Times that it has given way for --memory-limit", lambda m: m.evictions),
)
_LATENCIES: tuple[_Column, ...] = (
    (
        "nv_inference_request_duration_us",
        "Time from acceptance to the last response",
        lambda m: m.statistics.success.ns // 1000,
    ),
    (
        "nv_inference_queue_duration_us",
        "Time spent waiting for an instance",
        lambda m: m.statistics.queue_ns // 1000,
    ),
    ("nv_inference_compute_input_duration_us", "Always 0: inputs go by handle", lambda m: 0),
    (
        "nv_inference_compute_infer_duration_us",
        "Time inside execute",
        lambda m: m.statistics.compute_ns // 1000,
    ),
    ("nv_inference_compute_output_duration_us", "Always 0: outputs go by handle", lambda m: 0),
)
_GAUGES: tuple[_Column, ...] = (
    (
        "nv_inference_pending_request_count",
        "Requests that wait for an instance",
        lambda m: m.waiting,
    ),
    ("pb_model_instances", "Instances that are ready; 0 while it sleeps", lambda m: m.instances),
)
_MEMORY = {
    "limit": "The --memory-limit of the models' processes",
    "used": "Their proportional memory, at the latest weighing",
}
_ARENA = {
    "limit": "The most shared memory that the arena may use",
    "used": "Shared memory that holds tensors and messages",
    "committed": "Shared memory that the kernel has given to the arena",
}


@dataclass(frozen=True)
class MetricSettings:
    counter_latencies: bool = True


class Exporter:
    def __init__(self, core: Core, settings: MetricSettings) -> None:
        self._core = core
        self._counters = _COUNTS + _LATENCIES if settings.counter_latencies else _COUNTS

    async def render(self) -> bytes:
        parts, previous = [], ""
        for family in self._families():
            await pause()
            parts.append(_render(family, family.name != previous))
            previous = family.name
        return await joined(parts)

    def _families(self) -> Iterator[Metric]:
        """One with many samples comes as several in a row."""
        engine = self._core.engine
        models = admin.served(self._core)
        groups = [models[at : at + MANY] for at in range(0, len(models) or 1, MANY)]
        ours = [_per_model(column, "counter", some) for column in self._counters for some in groups]
        ours += [_per_model(column, "gauge", some) for column in _GAUGES for some in groups]
        ours += map(_failures, groups)
        ours += _sizes("arena", _ARENA, engine.arena.usage())
        ours += _sizes("memory", _MEMORY, engine.memory())
        text = "Log records that were dropped, because the log could not keep up"
        ours.append(family := Metric("pb_log_records_dropped", text, "counter"))
        family.add_sample(family.name, {}, dropped_records())
        text = "Requests that were refused for one of the server's limits"
        ours.append(family := Metric("pb_requests_refused", text, "counter"))
        for limit, count in self._core.refusals.items():
            family.add_sample(family.name, {"limit": limit}, count)
        text = "Connections and gRPC calls that the server ended, to protect its other clients"
        ours.append(family := Metric("pb_connections_dropped", text, "counter"))
        for reason, count in self._core.dropped_connections.items():
            family.add_sample(family.name, {"reason": reason}, count)
        yield from ours
        taken = {family.name for family in ours}  # a name that comes twice fails the whole scrape
        for name, custom in engine.metric_pages():
            if name not in taken:
                yield _custom(name, custom)


def _per_model(column: _Column, kind: str, models: list[VersionSnapshot]) -> Metric:
    name, description, read = column
    family = Metric(name, description, kind)
    for model in models:
        family.add_sample(name, _labels(model), read(model))
    return family


def _sizes(of: str, descriptions: dict[str, str], sizes: dict[str, int]) -> Iterator[Metric]:
    for key, value in sizes.items():
        if key in descriptions:
            family = Metric(f"pb_{of}_{key}_bytes", descriptions[key], "gauge")
            family.add_sample(family.name, {}, value)
            yield family


def _failures(models: list[VersionSnapshot]) -> Metric:
    family = Metric("nv_inference_request_failure", "Requests that failed", "counter")
    for model in models:
        for reason in _REASONS:
            labels = {**_labels(model), "reason": reason}
            family.add_sample(family.name, labels, model.statistics.failures[reason])
    return family


def _labels(model: VersionSnapshot) -> dict[str, str]:
    return {"model": model.info.name, "version": str(model.info.version)}


def _custom(name: str, custom: dict[str, Any]) -> Metric:
    family = Metric(name, custom["description"], custom["kind"])
    for series in custom["series"]:
        labels = series["labels"]
        if custom["kind"] != "histogram":
            family.add_sample(name, labels, series["value"])
            continue
        buckets = {_bound(bound): count for bound, count in series["buckets"]}
        for bound, count in (buckets | {"+Inf": series["count"]}).items():
            family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{name}_sum", labels, series["sum"])
        family.add_sample(f"{name}_count", labels, series["count"])
    return family


def _bound(bound: float) -> str:
    """As Triton writes it. A query matches a label's text, so le="1.0" is not le="1"."""
    return f"{bound:.16g}" if math.isfinite(bound) else "+Inf" if bound > 0 else "-Inf"


class _One:
    def __init__(self, family: Metric) -> None:
        self.collect = lambda: [family]


def _render(family: Metric, with_heading: bool) -> bytes:
    """In Triton's form, which scripts parse: no `_total` on a counter, and plain numbers."""
    text = generate_latest(_One(family))
    description, kind, *samples = text.split(b"\n")
    if family.type == "counter":
        added, name = f"{family.name}_total".encode(), family.name.encode()
        description, kind = description.replace(added, name, 1), kind.replace(added, name, 1)
    heading = [description, kind] if with_heading else []
    return b"\n".join([*heading, *map(_with_plain_number, samples)])


def _with_plain_number(sample: bytes) -> bytes:
    """The library writes 12345678 as 1.2345678e+07, and 3 as 3.0."""
    series, _, text = sample.rpartition(b" ")
    if not text or not math.isfinite(value := float(text)):
        return sample
    is_count = value.is_integer() and abs(value) < 2**64
    return b"%b %r" % (series, int(value) if is_count else value)
