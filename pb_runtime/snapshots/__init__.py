"""What the engine tells a face about its models: plain data, which any thread may keep and read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pb_runtime.snapshots.distribution import Distribution, present_slice
from pb_runtime.snapshots.histograms import Buckets

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Declared:
    """A tensor of a config. Shapes begin with -1 for the batch, if the model batches."""

    dtype: str
    outer: Shape  # as the caller sees it
    inner: Shape  # as the model sees it, after `reshape`
    optional: bool
    ragged: bool


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """What never changes about one loaded version. A reload makes a new one."""

    name: str
    version: int
    directory: Path  # the model's own folder, above its versions
    config: dict[str, Any]
    decoupled: bool
    max_batch_size: int
    inputs: Mapping[str, Declared]
    outputs: Mapping[str, Declared]
    labels: Mapping[str, list[bytes] | str]  # by output; a string says why they could not be read
    takes_cpu_inputs_only: bool  # although there are GPUs


@dataclass(slots=True)
class Tally:
    count: int = 0
    ns: int = 0


@dataclass(slots=True)
class Statistics:
    """What one version has done since it was loaded. Times are in nanoseconds."""

    inferences: int = 0  # successful requests, each counted by its batch size
    last_ns: int = 0  # on the monotonic clock
    success: Tally = field(default_factory=Tally)
    failure: Tally = field(default_factory=Tally)
    queue_ns: int = 0  # of successful requests
    compute_ns: int = 0  # inside execute(), once for each request of a batch
    failures: Counter[str] = field(default_factory=Counter)  # by Triton's reason
    batches: dict[int, Tally] = field(default_factory=dict)  # by size

    def copy(self) -> Statistics:
        return Statistics(
            self.inferences,
            self.last_ns,
            Tally(self.success.count, self.success.ns),
            Tally(self.failure.count, self.failure.ns),
            self.queue_ns,
            self.compute_ns,
            self.failures.copy(),
            {size: Tally(tally.count, tally.ns) for size, tally in self.batches.items()},
        )


class Latencies(NamedTuple):
    """Of one version. `fold` them before reading them, and not under the lock."""

    buckets: Buckets
    request: Distribution  # from acceptance to the last response, of those that succeeded
    queue: Distribution  # of the same requests
    compute: Distribution  # inside execute(), once for each request of a batch
    streamed: Distribution | None  # to the first response, if the model is decoupled

    @property
    def first_response(self) -> Distribution:
        return self.streamed or self.request

    def fold(self) -> Latencies:
        present = present_slice()
        return Latencies(
            self.buckets,
            self.request.fold(present),
            self.queue.fold(present),
            self.compute.fold(present),
            self.streamed and self.streamed.fold(present),
        )


class StubUsage(NamedTuple):
    read_at: float  # on the monotonic clock
    cpu_seconds: float
    memory_bytes: int  # a page that several processes use is divided among them


class GpuUsage(NamedTuple):
    """Of a GPU, or a MIG instance. None is a figure that its driver does not give."""

    ordinal: int
    uuid: str  # as NVML writes it, with `GPU-` or `MIG-` in front
    name: str
    utilization: float | None  # from 0 to 1
    memory_total_bytes: int | None
    memory_used_bytes: int | None
    power_usage: float | None  # in watts
    power_limit: float | None
    energy: float | None  # in joules, since the first reading
    processes: dict[int, int]  # bytes, by pid


@dataclass(frozen=True)
class VersionSnapshot:
    info: ModelInfo
    statistics: Statistics
    executions: int
    waiting: int  # requests that no instance has yet
    restarts: int
    pids: list[int]
    ready_pids: list[int]
    template_pids: list[int]
    instances: int  # that are ready, and get new work
    wakes: int
    evictions: int  # times that it gave up idle instances for the memory limit
    latencies: Latencies
    load_seconds: float
    stubs: list[tuple[str, int]]  # the label and pid of each process, templates included


@dataclass(frozen=True)
class ModelSnapshot:
    """All that goes by one name. Its state is known without asking any `is_ready` hook."""

    name: str
    state: str  # READY, LOADING or UNAVAILABLE
    reason: str
    versions: list[VersionSnapshot]  # those that it serves, oldest first
    last_versions: list[int]  # those that it serves, or served before its unload
    steps: list[str]  # of an ensemble
    has_failed: bool  # its last load did
    is_unloading: bool
