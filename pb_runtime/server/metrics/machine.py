"""The CPU and memory of the machine, or of the cgroup where that allows less. It all blocks."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pb_runtime.arena.budget import CGROUP_ROOT, cpu_cgroups, memory_cgroups


class _CpuReading(NamedTuple):
    """Both times only grow, and share a unit, for as long as the source stays the same."""

    source: object
    busy: float
    available: float


class MachineMeter:
    def __init__(self, proc: Path = Path("/proc"), cgroups: Path = CGROUP_ROOT) -> None:
        self._proc = proc
        self._membership = proc / "self/cgroup"
        self._cgroups = cgroups
        self._utilization = 0.0
        self._last = _CpuReading(None, 0, 0)
        with suppress(OSError, ValueError):
            self._last = self._read_cpu()

    def read(self) -> dict[str, float]:
        """By the end of each metric's name. What the kernel does not tell is left out."""
        figures: dict[str, float] = {}
        with suppress(OSError, ValueError):
            figures["utilization"] = self._utilization_since_last()
        with suppress(OSError, ValueError):
            figures["memory_total_bytes"], figures["memory_used_bytes"] = self._read_memory()
        return figures

    def _utilization_since_last(self) -> float:
        last, now = self._last, self._read_cpu()
        if now.source == last.source and now.available > last.available:
            share = (now.busy - last.busy) / (now.available - last.available)
            self._utilization = min(max(share, 0.0), 1.0)
        self._last = now
        return self._utilization

    def _read_cpu(self) -> _CpuReading:
        allowed = os.sched_getaffinity(0)
        quota = min(cpu_cgroups(self._membership, self._cgroups), default=None)
        if quota is not None and quota[0] <= len(allowed):
            with suppress(OSError, ValueError):  # nothing accounts for its time
                return _CpuReading(quota, self._cpu_seconds(quota[1]), time.monotonic() * quota[0])
        lines = re.findall(r"^cpu(\d+) (.*)", (self._proc / "stat").read_text(), re.MULTILINE)
        # A container's own /proc may number the cores anew.
        ours = [text for core, text in lines if int(core) in allowed] or [t for _, t in lines]
        cores = [[int(ticks) for ticks in text.split()[:8]] for text in ours]
        total, idle = sum(map(sum, cores)), sum(sum(core[3:5]) for core in cores)  # with iowait
        return _CpuReading(allowed, total - idle, total)

    def _cpu_seconds(self, folder: Path) -> float:
        if (folder / "cpu.max").exists():
            return _number(folder / "cpu.stat", "usage_usec") / 1e6
        below = folder.relative_to(self._cgroups / "cpu")
        return int((self._cgroups / "cpuacct" / below / "cpuacct.usage").read_text()) / 1e9

    def _read_memory(self) -> tuple[int, int]:
        total = _number(self._proc / "meminfo", "MemTotal") << 10
        limit = min(memory_cgroups(self._membership, self._cgroups), default=None)
        if limit is None or limit[0] >= total:
            return total, total - (_number(self._proc / "meminfo", "MemAvailable") << 10)
        is_v2 = (limit[1] / "memory.max").exists()
        used = int((limit[1] / f"memory.{'current' if is_v2 else 'usage_in_bytes'}").read_text())
        # The kernel drops these cached files before it kills anything.
        cached = _number(limit[1] / "memory.stat", f"{'' if is_v2 else 'total_'}inactive_file")
        return limit[0], max(used - cached, 0)


def _number(file: Path, key: str) -> int:
    if found := re.search(rf"^{key}:? +(\d+)", file.read_text(), re.MULTILINE):
        return int(found[1])
    raise ValueError(f"{file} has no {key}")
