"""The checks that start no process. They import no package that could itself be what is broken."""

from __future__ import annotations

import errno
import mmap
import os
import platform
import resource
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from pb_runtime import __version__
from pb_runtime.arena import budget
from pb_runtime.arena.segment import Segment
from pb_runtime.cli.doctor.checks import Diagnosis, size_text

# What each extra lets one import. A package's name would miss conda's and onnxruntime-gpu.
EXTRAS = {
    "server": ("grpc", "httptools", "ngh2", "orjson", "posix_ipc", "prometheus_client", "uvloop"),
    "onnx": ("onnxruntime",),
    "torch": ("torch",),
    "trees": ("treelite",),
    "gpu": ("cupy", "pynvml"),
    **dict.fromkeys(("s3", "gcs", "azure"), ("obstore",)),
    "uv": ("uv",),
    "otel": ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http"),
    "ray": ("ray",),
}
_OLDEST_GLIBC = (2, 27)
_SEGMENT_SIZE = 64 << 20  # as the arena's first
_USUAL_FILES = 1024
_USUAL_PROCESSES = 1024
_SMALL_MEMORY = 512 << 20


def check_python() -> Iterator[Diagnosis]:
    library, version = platform.libc_ver()
    system = f"Linux {platform.release()}, {f'{library} {version}' if library else 'no glibc'}"
    text = f"{platform.python_version()} at {sys.executable}, pb-runtime {__version__}, {system}"
    if not os.access(sys.executable or "", os.X_OK):
        advice = "Each stub is a new process of that program, so use an ordinary Python"
        yield Diagnosis("FAIL", f"sys.executable, {sys.executable!r}, cannot be run", advice)
    elif library != "glibc" or tuple(map(int, version.split(".")[:2])) < _OLDEST_GLIBC:
        yield Diagnosis("WARN", text, "Use a system or an image with glibc 2.27 or later")
    else:
        yield Diagnosis("PASS", text)


def check_extras() -> Iterator[Diagnosis]:
    present = [name for name, modules in EXTRAS.items() if all(map(is_installed, modules))]
    absent = [name for name in EXTRAS if name not in present]
    advice = f"Optional, by pip install 'pb-runtime[NAME]': {', '.join(absent)}" if absent else ""
    yield Diagnosis("PASS", ", ".join(present) or "none", advice)


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # of its parent
        return False


def check_cpu() -> Iterator[Diagnosis]:
    usable, allowed = budget.usable_cores(), len(os.sched_getaffinity(0))
    quota = min(budget.cgroup_quotas(budget.MEMBERSHIP, budget.CGROUP_ROOT), default=None)
    text = f"{usable} of {os.cpu_count()} cores usable, "
    text += "no quota" if quota is None else f"under a quota of {quota:g}"
    if quota is not None and quota < 1:
        advice = "The kernel will pause a busy model several times a second. Allow a whole core"
        yield Diagnosis("WARN", text, advice)
    elif usable < allowed and not os.environ.get("OMP_NUM_THREADS"):
        advice = (
            f"A numerical library may start {allowed} threads, which the quota will pause."
            f" Set OMP_NUM_THREADS={usable}, or each model's PB_THREADS"
        )
        yield Diagnosis("WARN", text, advice)
    else:
        yield Diagnosis("PASS", text)


def check_memory() -> Iterator[Diagnosis]:
    arena = budget.default_limit()
    text = f"{size_text(2 * arena)}, of which the arena may use {size_text(arena)} by default"
    if 2 * arena < _SMALL_MEMORY:
        advice = "Each instance is a Python process. Raise the limit, or lower arena_limit"
        yield Diagnosis("WARN", text, advice)
    else:
        yield Diagnosis("PASS", text)


def check_limits() -> Iterator[Diagnosis]:
    files, processes = _limit(resource.RLIMIT_NOFILE), _limit(resource.RLIMIT_NPROC)
    problems = []
    if files is not None and files < _USUAL_FILES:
        advice = f"Each instance and connection takes some. Raise it: ulimit -n {_USUAL_FILES}"
        problems.append(Diagnosis("WARN", f"only {files} open files", advice))
    if processes is not None and processes < _USUAL_PROCESSES:
        advice = f"Every thread of this user counts. Raise it: ulimit -u {_USUAL_PROCESSES}"
        problems.append(Diagnosis("WARN", f"only {processes} processes", advice))
    if (size := _limit(resource.RLIMIT_FSIZE)) is not None and size < budget.default_limit():
        advice = "The arena is made of files in memory. Lift the limit: ulimit -f unlimited"
        problems.append(Diagnosis("WARN", f"a file may have only {size_text(size)}", advice))
    if (size := _limit(resource.RLIMIT_AS)) is not None:
        advice = "The arena and CUDA map more than they use. Lift the limit: ulimit -v unlimited"
        problems.append(Diagnosis("WARN", f"only {size_text(size)} of address space", advice))
    if (size := _limit(resource.RLIMIT_DATA)) is not None:
        advice = "Threads' stacks and models' weights count. Lift the limit: ulimit -d unlimited"
        problems.append(Diagnosis("WARN", f"only {size_text(size)} of private memory", advice))
    text = f"{files or 'unlimited'} open files, {processes or 'unlimited'} processes"
    yield from problems or [Diagnosis("PASS", text)]


def _limit(kind: int) -> int | None:
    soft = resource.getrlimit(kind)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def check_memfd() -> Iterator[Diagnosis]:
    try:
        segment = Segment.create(0, _SEGMENT_SIZE)
        segment.reserve(0, mmap.PAGESIZE)
        segment.discard(0, mmap.PAGESIZE)
    except OSError as error:
        advice = {
            errno.EFBIG: "Lift the limit on a file's size: ulimit -f unlimited",
            errno.ENOMEM: "Add memory, or lift the limit on address space: ulimit -v unlimited",
            errno.EMFILE: f"Raise the limit on open files: ulimit -n {_USUAL_FILES}",
        }.get(
            error.errno or 0,
            "The kernel, and any seccomp profile or sandbox, must allow memfd_create, file seals,"
            " fallocate and madvise",
        )
        yield Diagnosis("FAIL", f"cannot make shared memory: {error.strerror}", advice)
    else:
        yield Diagnosis("PASS", "shared memory can be made, sealed and given back")
