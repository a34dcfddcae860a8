"""The families that have a series for each GPU, with Triton's names, label and units."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import Metric

from pb_runtime.server.core import Core
from pb_runtime.server.metrics.readings import SharedReading
from pb_runtime.snapshots import GpuUsage

# By the field of GpuUsage.
_FAMILIES = {
    "utilization": ("nv_gpu_utilization", "The share of time with a kernel running", "gauge"),
    "memory_total_bytes": ("nv_gpu_memory_total_bytes", "The memory of a GPU", "gauge"),
    "memory_used_bytes": ("nv_gpu_memory_used_bytes", "How much of that is in use", "gauge"),
    "power_usage": ("nv_gpu_power_usage", "The power that a GPU draws, in watts", "gauge"),
    "power_limit": ("nv_gpu_power_limit", "The most that it may draw, in watts", "gauge"),
    "energy": ("nv_energy_consumption", "Joules since the first reading", "counter"),
}


def gpu_reading(core: Core, kept_seconds: float) -> SharedReading[list[GpuUsage]]:
    """It is apart from the CPU's, which a sick GPU must not hold up."""
    return SharedReading(
        core.engine.gpu_usage if core.settings.gpu_metrics else list, kept_seconds, []
    )


def gpu_families(gpus: list[GpuUsage]) -> Iterator[Metric]:
    for field, heading in _FAMILIES.items():
        family = Metric(*heading)
        for gpu in gpus:
            if (value := getattr(gpu, field)) is not None:
                family.add_sample(family.name, {"gpu_uuid": gpu.uuid}, value)
        if family.samples:
            yield family
