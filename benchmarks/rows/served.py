"""`pb-runtime serve` beside Triton, on the same models, under perf_analyzer.

PB_PERF_ANALYZER is the command that starts it, if it is not on the PATH. Each round is
one run of it. A figure is the inverse of the median throughput, and CPU is the server's.
"""

import csv
import os
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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

IMAGE = 588 << 10
ROUNDS = 3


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


@dataclass(frozen=True)
class Server:
    pid: int
    ports: dict[str, int]
    model: str


def measure(load: Load):
    if not (analyzer := _analyzer()):
        return None, None
    theirs = MODELS / ("batched" if load.clients > 1 else "portable")
    ours = (MODELS / "single", "by_handle") if load.by_handle else (theirs, "echo")
    with ExitStack() as running:
        serve = [sys.executable, "-m", "pb_runtime", "serve"]
        servers = [running.enter_context(serving(serve, *ours))]
        if triton := os.environ.get("PB_TRITONSERVER"):
            servers.append(running.enter_context(serving(shlex.split(triton), theirs, "echo")))
        for server in servers:
            _check_an_answer(server, load)
        runs = [[] for _ in servers]
        for number in range(ROUNDS):
            for index in sorted(range(len(servers)), reverse=number % 2):
                runs[index].append(_run(analyzer, servers[index], load))
    figures = [Figure(*map(statistics.median, zip(*each, strict=True))) for each in runs]
    return figures[0], figures[1] if triton else None


@contextmanager
def triton_round(load: Load):
    """What measures Triton once under a load, or None where that cannot be done."""
    analyzer, triton = _analyzer(), os.environ.get("PB_TRITONSERVER")
    if not (analyzer and triton):
        yield None
        return
    with serving(shlex.split(triton), MODELS / "portable", "echo") as server:
        _check_an_answer(server, load)
        yield lambda: Figure(*_run(analyzer, server, load))


def _analyzer() -> str | None:
    return os.environ.get("PB_PERF_ANALYZER") or shutil.which("perf_analyzer")


@contextmanager
def serving(command: list[str], repository: Path, model: str) -> Iterator[Server]:
    with socket.socket() as one, socket.socket() as other:
        ports = {}
        for protocol, spare in (("http", one), ("grpc", other)):
            spare.bind(("127.0.0.1", 0))
            ports[protocol] = spare.getsockname()[1]
    flags = [
        f"--model-repository={repository}",
        *("--model-control-mode=explicit", f"--load-model={model}"),
        *(f"--{protocol}-address=127.0.0.1" for protocol in ports),
        *(f"--{protocol}-port={port}" for protocol, port in ports.items()),
        *("--allow-metrics=false", "--exit-timeout-secs=5"),
    ]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, *flags], stdout=log, stderr=log) as process,
    ):
        try:
            while not all(map(_listens, ports.values())):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield Server(process.pid, ports, model)
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _run(analyzer: str, server: Server, load: Load) -> tuple[float, float, float]:
    """Seconds per request, their 99th percentile, and the server's CPU seconds for each."""
    with (
        grpc.InferenceServerClient(f"127.0.0.1:{server.ports['grpc']}") as client,
        tempfile.NamedTemporaryFile("r") as report,
    ):
        flags = [
            *("-m", server.model, "-i", load.protocol),
            *("-u", f"127.0.0.1:{server.ports[load.protocol]}"),
            *("--shape", f"IN:{load.size // 4}", "--concurrency-range", str(load.clients)),
            # Three windows, however much they differ: the rounds take care of noise.
            *("-p", str(load.window_ms), "-s", "999", "-f", report.name),
        ]
        if load.shared_memory:
            flags += ["--shared-memory", "system", "--output-shared-memory-size", str(load.size)]
        before = _successes(client, server.model)
        with metered(server.pid) as spent:
            run = subprocess.run([*shlex.split(analyzer), *flags], capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"perf_analyzer failed:\n{run.stdout}{run.stderr}")
        [figures] = csv.DictReader(report)
        cpu = spent.cpu / (_successes(client, server.model) - before)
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


def _successes(client, model: str) -> int:
    [numbers] = client.get_inference_statistics(model).model_stats
    if numbers.inference_stats.fail.count:
        raise AssertionError(f"{numbers.inference_stats.fail.count} requests failed")
    return numbers.inference_stats.success.count


def _rate(seconds: float) -> str:
    return f"{1 / seconds:,.{int(seconds > 0.01)}f}/s"


def _add(name: str, work: str, target: float, load: Load) -> None:
    peer = "Triton (PB_TRITONSERVER)"
    row(f"served-{name}", work, peer, times_as_fast(target), _rate)(partial(measure, load))


for _protocol, _title, _targets in (
    ("http", "HTTP", (1.5, 2, 1.5, 2)),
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
