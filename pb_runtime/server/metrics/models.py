"""The families that have a series for each loaded version of a model."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from prometheus_client import Metric

from pb_runtime.server.metrics.settings import MetricSettings
from pb_runtime.server.metrics.text import Labels, add_histogram, add_totals, number_label
from pb_runtime.snapshots import GpuUsage, Latencies, StubUsage, VersionSnapshot, histograms
from pb_runtime.snapshots.distribution import Distribution, percentiles


class ScrapedVersion(NamedTuple):
    snapshot: VersionSnapshot
    labels: Labels
    latencies: Latencies  # folded, if any family reads them
    stubs: dict[str, StubUsage]  # by label


class ModelFamily(NamedTuple):
    name: str
    description: str
    kind: str
    add: Callable[[Metric, ScrapedVersion], None]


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
    ("nv_model_load_duration_secs", "Time that its load took", lambda m: m.load_seconds),
)


def _as_zeros(latencies: Latencies) -> Distribution:
    """A 0 for each time inside execute: tensors go by handle, so moving them takes none."""
    return latencies.compute


# A stage of a request: its name, its description, and its durations.
_STAGES: tuple[tuple[str, str, Callable[[Latencies], Distribution]], ...] = (
    ("request", "Time from acceptance to the last response", attrgetter("request")),
    ("queue", "Time spent waiting for an instance", attrgetter("queue")),
    ("compute_input", "Always 0: inputs go by handle", _as_zeros),
    ("compute_infer", "Time inside execute", attrgetter("compute")),
    ("compute_output", "Always 0: outputs go by handle", _as_zeros),
)


def model_families(settings: MetricSettings) -> Iterator[ModelFamily]:
    counters = _COUNTS + _LATENCIES if settings.counter_latencies else _COUNTS
    for kind, columns in (("counter", counters), ("gauge", _GAUGES)):
        for name, description, read in columns:
            yield ModelFamily(name, description, kind, partial(_add_value, read))
    yield ModelFamily("nv_inference_request_failure", "Requests that failed", "counter", _failures)
    yield ModelFamily("pb_batch_size", "Inferences in a call of execute", "histogram", _batch_sizes)
    if settings.cpu:
        cpu, memory = (partial(_add_stubs, field) for field in ("cpu_seconds", "memory_bytes"))
        yield ModelFamily("pb_stub_cpu_seconds_total", "CPU time of a process", "counter", cpu)
        yield ModelFamily("pb_stub_memory_bytes", "Its proportional memory", "gauge", memory)
    if settings.summary_latencies:
        for stage, description, pick in _STAGES:
            add = partial(_add_summary, pick, settings.summary_quantiles)
            yield ModelFamily(f"nv_inference_{stage}_summary_us", description, "summary", add)
    if settings.histogram_latencies:
        description = "Time from acceptance to the first response"
        add = partial(_add_durations, attrgetter("first_response"))
        yield ModelFamily(histograms.FIRST_RESPONSE, description, "histogram", add)
        for stage, description, pick in _STAGES:
            name = f"nv_inference_{stage}_duration_histogram_us"
            yield ModelFamily(name, description, "histogram", partial(_add_durations, pick))


def gpu_memory_family(gpus: list[GpuUsage]) -> ModelFamily:
    description = "The memory of a process and of its children on a GPU"
    return ModelFamily("pb_stub_gpu_memory_bytes", description, "gauge", partial(_add_gpus, gpus))


def scraped(
    version: VersionSnapshot, usage: Mapping[int, StubUsage], settings: MetricSettings
) -> ScrapedVersion:
    tags = sorted(version.info.config.get("metric_tags", {}).items())
    labels = {_tag_label(key): value for key, value in tags}
    labels |= {"model": version.info.name, "version": str(version.info.version)}
    is_read = settings.summary_latencies or settings.histogram_latencies
    latencies = version.latencies.fold() if is_read else version.latencies
    stubs = {label: usage[pid] for label, pid in _labelled(version) if pid in usage}
    return ScrapedVersion(version, labels, latencies, stubs)


def _tag_label(key: str) -> str:
    """A name that Prometheus cannot take would fail the scrape, and those with `__` are its own."""
    return "_" + re.sub(r"[^a-zA-Z0-9_]", "_", key).lstrip("_")


def _labelled(version: VersionSnapshot) -> Iterator[tuple[str, int]]:
    """While one process replaces another, both have its label, and the second gets a number."""
    seen: Counter[str] = Counter()
    for label, pid in version.stubs:
        seen[label] += 1
        yield label if seen[label] == 1 else f"{label}#{seen[label]}", pid


def _add_value(
    read: Callable[[VersionSnapshot], float], family: Metric, model: ScrapedVersion
) -> None:
    family.add_sample(family.name, model.labels, read(model.snapshot))


def _failures(family: Metric, model: ScrapedVersion) -> None:
    for reason in _REASONS:
        count = model.snapshot.statistics.failures[reason]
        family.add_sample(family.name, {**model.labels, "reason": reason}, count)


def _batch_sizes(family: Metric, model: ScrapedVersion) -> None:
    """The bounds are the powers of two, up to the first that holds a full batch."""
    info, batches = model.snapshot.info, model.snapshot.statistics.batches
    if "ensemble_scheduling" in info.config:
        return
    bounds = [1 << power for power in range(max(info.max_batch_size - 1, 0).bit_length() + 1)]
    counts = [(size, tally.count) for size, tally in batches.items()]
    within = [(bound, sum(count for size, count in counts if size <= bound)) for bound in bounds]
    total = sum(size * count for size, count in counts)
    add_histogram(family, model.labels, within, sum(count for _, count in counts), total)


def _add_stubs(field: str, family: Metric, model: ScrapedVersion) -> None:
    for label, usage in model.stubs.items():
        family.add_sample(family.name, {**model.labels, "stub": label}, getattr(usage, field))


def _add_gpus(gpus: list[GpuUsage], family: Metric, model: ScrapedVersion) -> None:
    for label, pid in _labelled(model.snapshot):
        for gpu in gpus:
            if pid in gpu.processes:
                labels = {**model.labels, "stub": label, "gpu_uuid": gpu.uuid}
                family.add_sample(family.name, labels, gpu.processes[pid])


def _add_summary(
    pick: Callable[[Latencies], Distribution],
    shares: tuple[float, ...],
    family: Metric,
    model: ScrapedVersion,
) -> None:
    durations = pick(model.latencies)
    if pick is _as_zeros:
        found, total = [0.0] * len(shares) if durations.slices else None, 0
    else:
        found, total = percentiles([durations], shares), durations.total
    add_totals(family, model.labels, durations.observations, total // 1000)
    for share, ns in zip(shares, found or [math.nan] * len(shares), strict=True):
        labels = {**model.labels, "quantile": number_label(share)}
        family.add_sample(family.name, labels, round(ns / 1000, 1))


def _add_durations(
    pick: Callable[[Latencies], Distribution], family: Metric, model: ScrapedVersion
) -> None:
    durations, bounds = pick(model.latencies), model.latencies.buckets[family.name]
    count, unit = durations.observations, histograms.nanoseconds_per_unit(family.name)
    if pick is _as_zeros:
        within, total = [(bound, count if bound >= 0 else 0) for bound in bounds], 0
    else:
        counts = dict(zip(durations.bounds, durations.within, strict=True))
        within, total = [(bound, counts[bound * unit]) for bound in bounds], durations.total
    add_histogram(family, model.labels, within, count, total / unit)
