"""Which metrics a server exports. The defaults are Triton's."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class MetricSettings:
    counter_latencies: bool = True
    summary_latencies: bool = False
    histogram_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)
    cpu: bool = True  # the CPU and memory of the machine, and of each stub
    kept_seconds: float = 2.0  # for how long one reading of those, or of the GPUs, is used
