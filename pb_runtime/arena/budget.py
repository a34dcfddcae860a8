"""How much memory and CPU this process may use, which its cgroup may set below the machine's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_limit() -> int:
    """Of the arena: half of the memory."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *cgroup_limits(MEMBERSHIP, CGROUP_ROOT)]) // 2


def usable_cores() -> int:
    quotas = cgroup_quotas(MEMBERSHIP, CGROUP_ROOT)
    return max(int(min([len(os.sched_getaffinity(0)), *quotas])), 1)


def has_cpu_quota() -> bool:
    """Whether it is throttled before it has used the cores that it can run on."""
    cores = len(os.sched_getaffinity(0))
    return any(quota < cores for quota in cgroup_quotas(MEMBERSHIP, CGROUP_ROOT))


def cgroup_limits(membership: Path, root: Path) -> Iterator[int]:
    """In bytes."""
    return (limit for limit, _ in memory_cgroups(membership, root))


def cgroup_quotas(membership: Path, root: Path) -> Iterator[float]:
    """In cores."""
    return (cores for cores, _ in cpu_cgroups(membership, root))


def memory_cgroups(membership: Path, root: Path) -> Iterator[tuple[int, Path]]:
    """Each limit, with the folder of the cgroup that sets it."""
    for folder, is_v2 in _cgroups(membership, root, "memory"):
        name = "memory.max" if is_v2 else "memory.limit_in_bytes"
        with suppress(OSError, ValueError):  # absent, or "max"
            yield int((folder / name).read_text()), folder


def cpu_cgroups(membership: Path, root: Path) -> Iterator[tuple[float, Path]]:
    """Each quota, with the folder of the cgroup that sets it."""
    for folder, is_v2 in _cgroups(membership, root, "cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                yield quota / period, folder


def _cgroups(membership: Path, root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroup and of its ancestors, and whether each is of v2."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # Controllers that share a tree are mounted as "cpu,cpuacct", most often with a link.
            top, group = root / controller if controllers else root, Path(path.lstrip("/"))
            if not top.exists():
                top = root / controllers
            for folder in (group, *group.parents):
                yield top / folder, not controllers
