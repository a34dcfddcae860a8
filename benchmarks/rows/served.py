"""`pb-runtime serve` beside Triton, on the same models, under perf_analyzer.

PB_PERF_ANALYZER is the command that starts it, if it is not on the PATH. Each round is
one run of it. A figure is the inverse of the median throughput, and CPU is the server's.
"""

import csv
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpc
import tritonclient.http as http

from benchmarks.harness import (
    LARGE,
    MODELS,
    SMALL,
    Figure,
    check,
    metered,
    payload,
    row,
    times_as_fast,
)
from benchmarks.servers import SERVE, Server, rate, serving, successes, take_turns, triton_serving

IMAGE = 588 << 10


@dataclass(frozen=True)
class Load:
    protocol: str
    size: int
    clients: int = 1
    shared_memory: bool = False
    by_handle: bool = False  # our model asks for no copy, which Triton has no way to say

    @property
    def shape(self) -> list[int]:
        return [1, self.size // 4] if self.clients > 1 else [self.size // 4]

    @property
    def window_ms(self) -> int:
        return 700 if self.size == LARGE and not self.shared_memory else 300


def measure(load: Load):
    if not (analyzer := _analyzer()):
        return None, None
    theirs = MODELS / ("batched" if load.clients > 1 else "portable")
    ours = (MODELS / "single", "by_handle") if load.by_handle else (theirs, "echo")
    with serving(SERVE, *ours) as server, triton_serving(theirs) as triton:
        for each in filter(None, (server, triton)):
            _check_an_answer(each, load)
        return take_turns(partial(_run, analyzer, load=load), server, triton)


@contextmanager
def triton_round(load: Load):
    """What measures Triton once under a load, or None where that cannot be done."""
    with triton_serving(MODELS / "portable") as server:
        if not (server and (analyzer := _analyzer())):
            yield None
            return
        _check_an_answer(server, load)
        yield lambda: Figure(*_run(analyzer, server, load))


def _analyzer() -> str | None:
    return os.environ.get("PB_PERF_ANALYZER") or shutil.which("perf_analyzer")


def _run(analyzer: str, server: Server, load: Load) -> tuple[float, float, float]:
    """Seconds per request, their 99th percentile, and the server's CPU seconds for each."""
    with tempfile.NamedTemporaryFile("r") as report:
        flags = [
            *("-m", server.model, "-i", load.protocol),
            *("-u", f"127.0.0.1:{server.ports[load.protocol]}"),
            *("--shape", f"IN:{load.size // 4}", "--concurrency-range", str(load.clients)),
            # Three windows, however much they differ: the rounds take care of noise.
            *("-p", str(load.window_ms), "-s", "999", "-f", report.name),
        ]
        if load.shared_memory:
            flags += ["--shared-memory", "system", "--output-shared-memory-size", str(load.size)]
        before = successes(server)
        with metered(server.pid) as spent:
            run = subprocess.run([*shlex.split(analyzer), *flags], capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"perf_analyzer failed:\n{run.stdout}{run.stderr}")
        [figures] = csv.DictReader(report)
        cpu = spent.cpu / (successes(server) - before)
    return 1 / float(figures["Inferences/Second"]), float(figures["p99 latency"]) / 1e6, cpu


def _check_an_answer(server: Server, load: Load) -> None:
    """By the load's own way, since perf_analyzer checks nothing. It warms the server, too."""
    library = grpc if load.protocol == "grpc" else http
    array = payload(load.size).reshape(load.shape)
    given = library.InferInput("IN", load.shape, "FP32")
    with library.InferenceServerClient(f"127.0.0.1:{server.ports[load.protocol]}") as client:
        if not load.shared_memory:
            given.set_data_from_numpy(array)
            return check(client.infer(server.model, [given]).as_numpy("OUT"), array)
        with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as region:
            region.write(array.tobytes() + bytes(load.size))
            client.register_system_shared_memory("check", Path(region.name).name, 2 * load.size)
            given.set_shared_memory("check", load.size)
            wanted = library.InferRequestedOutput("OUT")
            wanted.set_shared_memory("check", load.size, offset=load.size)
            client.infer(server.model, [given], outputs=[wanted])
            client.unregister_system_shared_memory("check")
            check(np.fromfile(region.name, array.dtype, offset=load.size), array)


def _add(name: str, work: str, target: float, load: Load) -> None:
    row(f"served-{name}", work, "Triton", times_as_fast(target), rate)(partial(measure, load))


for _protocol, _title, _targets in (
    ("http", "HTTP", (1.3, 1.5, 1.5, 2)),
    ("grpc", "gRPC", (1.1, 1.1, 1.3, 1.3)),
):
    _loads = {
        "small": ("64 B, one client", Load(_protocol, SMALL)),
        "batched": ("64 B, 32 clients, batched", Load(_protocol, SMALL, clients=32)),
        "image": ("588 KiB", Load(_protocol, IMAGE)),
        "large": ("16 MiB", Load(_protocol, LARGE)),
    }
    for (_name, (_work, _load)), _target in zip(_loads.items(), _targets, strict=True):
        _add(f"{_protocol}-{_name}", f"{_title}, {_work}", _target, _load)

_add("shm-large", "shared memory, 16 MiB", 1.8, Load("http", LARGE, shared_memory=True))
_add(
    "shm-view",
    "shared memory, 16 MiB, copy=False",
    4,
    Load("http", LARGE, shared_memory=True, by_handle=True),
)
