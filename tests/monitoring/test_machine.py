"""The CPU metrics follow the tightest cgroup, of either version, and else the machine."""

import os
from types import SimpleNamespace

import pytest

from pb_runtime.server.metrics import machine

CORE = min(os.sched_getaffinity(0))
OTHER_CORE = max(os.sched_getaffinity(0)) + 1
MEMINFO = {"proc/meminfo": "MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable:   600 kB\n"}


def unlimited(seconds):
    busy = f"cpu{OTHER_CORE} {900 * seconds} 0 0 0 0 0 0 0 0 0"
    ours = f"cpu{CORE} {20 * seconds} 0 {5 * seconds} {70 * seconds} {5 * seconds} 0 0 0 9 0"
    return {
        "proc/self/cgroup": "0::/pod",
        "proc/stat": f"cpu  1 1 1 1\n{ours}\n{busy}\n",
        "cgroup/pod/cpu.max": "max 100000",
        "cgroup/pod/memory.max": "max",
    }


def version_2(seconds):
    return {
        "proc/self/cgroup": "0::/pod/server",
        "cgroup/pod/server/cpu.max": "90000 100000",
        "cgroup/pod/server/memory.max": "max",
        "cgroup/pod/cpu.max": "50000 100000",
        "cgroup/pod/cpu.stat": f"usage_usec {125_000 * seconds}\nuser_usec 1",
        "cgroup/pod/memory.max": "5000",
        "cgroup/pod/memory.current": "3000",
        "cgroup/pod/memory.stat": "active_file 1\ninactive_file 1000",
    }


def version_1(seconds):
    """As in a container, which sees its own cgroup at the root."""
    return {
        "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/",
        "cgroup/cpu/cpu.cfs_quota_us": "50000",
        "cgroup/cpu/cpu.cfs_period_us": "100000",
        "cgroup/cpuacct/cpuacct.usage": f"{125_000_000 * seconds}",
        "cgroup/memory/memory.limit_in_bytes": "5000",
        "cgroup/memory/memory.usage_in_bytes": "3000",
        "cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
    }


@pytest.mark.parametrize(
    ("files", "total", "used"),
    [(unlimited, 1000 << 10, 400 << 10), (version_2, 5000, 2000), (version_1, 5000, 2000)],
)
def test_usage_is_of_what_the_server_may_use(tmp_path, monkeypatch, files, total, used):
    def move_to(seconds):
        monkeypatch.setattr(machine, "time", SimpleNamespace(monotonic=lambda: seconds))
        for name, text in (MEMINFO | files(seconds)).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    move_to(10)
    meter = machine.MachineMeter(tmp_path / "proc", tmp_path / "cgroup")
    move_to(12)
    expected = {"utilization": 0.25, "memory_total_bytes": total, "memory_used_bytes": used}
    assert meter.read() == meter.read() == expected


def test_what_the_kernel_does_not_tell_is_left_out(tmp_path):
    assert machine.MachineMeter(tmp_path, tmp_path).read() == {}
