"""The load of the GPUs, and each stub's memory on them. It blocks, so it never runs under the lock.

Whatever goes wrong costs only these figures.
"""

from __future__ import annotations

import re
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from pb_runtime.gpu import driver
from pb_runtime.gpu.nvml import MeteredGpu, open_gpus
from pb_runtime.log import log
from pb_runtime.snapshots import GpuUsage

_RETRY_SECONDS = 60.0


class GpuMeter:
    def __init__(self) -> None:
        self._gpus: list[MeteredGpu] | None = None
        self._retry_at = 0.0
        self._problem = ""
        self._lock = threading.Lock()

    def read(self, stubs: Collection[int]) -> list[GpuUsage]:
        """Of the processes on each GPU, only these stubs are named."""
        with self._lock:
            if time.monotonic() < self._retry_at:
                return []
            try:
                if self._gpus is None:
                    self._gpus = open_gpus() if driver.current().count() else []
                readings = [reading for gpu in self._gpus if (reading := gpu.read())]
            except Exception as error:  # `pynvml` may be any version, or another package's
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                if self._problem != str(error):
                    self._problem = str(error)
                    log.warning("there are no GPU metrics: %s", self._problem)
                return []
        return [each._replace(processes=_by_stub(each.processes, stubs)) for each in readings]


def _by_stub(sizes: Mapping[int, int], stubs: Collection[int]) -> dict[int, int]:
    """In a container, some drivers give the pids of the machine, which here are nobody's or
    someone else's. So a process counts only if it has loaded CUDA.
    """
    totals: Counter[int] = Counter()
    for pid, size in sizes.items():
        with suppress(OSError):  # it has gone
            stub = _stub_of(pid, stubs)
            if stub and b"/libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes():
                totals[stub] += size
    return dict(totals)


def _stub_of(pid: int, stubs: Collection[int]) -> int:
    """The stub that is this process, or has started it, or else 0. A driver may name a thread."""
    while pid:
        status = Path(f"/proc/{pid}/status").read_bytes()
        process, pid = map(int, re.findall(rb"^(?:Tgid|PPid):\s+(\d+)", status, re.MULTILINE))
        if process in stubs:
            return process
    return 0
