"""The CPU and memory of the stubs. It reads /proc, so it never runs under the lock."""

from __future__ import annotations

import time
from collections.abc import Collection

from pb_runtime import linux
from pb_runtime.snapshots import StubUsage

# To weigh a process, the kernel walks its page tables. So a weight is kept for a while.
_LEAST_KEPT_SECONDS = 2.0
_MOST_WEIGHED_PER_SECOND = 20


class StubMeter:
    def __init__(self) -> None:
        self._weights: dict[int, tuple[float, int]] = {}  # when, and bytes

    def read(self, pids: Collection[int]) -> dict[int, StubUsage]:
        """A process that has gone is left out."""
        kept_seconds = max(_LEAST_KEPT_SECONDS, len(pids) / _MOST_WEIGHED_PER_SECOND)
        usage, weights = {}, {}
        for pid in pids:
            if (seconds := linux.cpu_seconds(pid)) is None:
                continue
            now, weight = time.monotonic(), self._weights.get(pid)
            if weight is None or now - weight[0] >= kept_seconds:
                weight = now, linux.proportional_bytes(pid)
            usage[pid], weights[pid] = StubUsage(now, seconds, weight[1]), weight
        self._weights = weights
        return usage
