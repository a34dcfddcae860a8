"""Starting a server on loopback, be it ours or a peer, and loading two of them in turn."""

import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import tritonclient.grpc as grpc

from benchmarks.harness import Figure, Figures

SERVE = [sys.executable, "-m", "pb_runtime", "serve"]
ROUNDS = 5


@dataclass(frozen=True)
class Server:
    pid: int
    ports: dict[str, int]
    model: str


@contextmanager
def serving(command: list[str], repository: Path, model: str) -> Iterator[Server]:
    """For a command that takes Triton's flags."""
    ports = spare_ports("http", "grpc")
    flags = [
        f"--model-repository={repository}",
        *("--model-control-mode=explicit", f"--load-model={model}"),
        *(f"--{protocol}-address=127.0.0.1" for protocol in ports),
        *(f"--{protocol}-port={port}" for protocol, port in ports.items()),
        *("--allow-metrics=false", "--exit-timeout-secs=5"),
    ]
    with listening([*command, *flags], ports.values()) as pid:
        yield Server(pid, ports, model)


def triton_serving(repository: Path) -> AbstractContextManager[Server | None]:
    """The repository's `echo` in the Triton that PB_TRITONSERVER starts, if that is set."""
    command = os.environ.get("PB_TRITONSERVER")
    return serving(shlex.split(command), repository, "echo") if command else nullcontext()


def spare_ports(*names: str) -> dict[str, int]:
    with ExitStack() as held:
        spares = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        return {name: spare.getsockname()[1] for name, spare in zip(names, spares, strict=True)}


@contextmanager
def listening(command: list[str], ports: Iterable[int]) -> Iterator[int]:
    """The command's pid, once it listens. Triton and we do so once the models are loaded."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not all(map(_listens, ports)):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.005)
            yield process.pid
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def take_turns(
    run: Callable[[Server], tuple[float, float, float]], ours: Server, peer: Server | None
) -> Figures:
    """The medians of what `run` gives: seconds per request, their p99, and CPU for each."""
    servers = [ours, peer] if peer else [ours]
    runs = [[] for _ in servers]
    for number in range(ROUNDS):
        for index in sorted(range(len(servers)), reverse=number % 2):
            runs[index].append(run(servers[index]))
    figures = [Figure(*map(statistics.median, zip(*each, strict=True))) for each in runs]
    return figures[0], figures[1] if peer else None


def successes(server: Server) -> int:
    with grpc.InferenceServerClient(f"127.0.0.1:{server.ports['grpc']}") as client:
        [numbers] = client.get_inference_statistics(server.model).model_stats
    if numbers.inference_stats.fail.count:
        raise AssertionError(f"{numbers.inference_stats.fail.count} requests failed")
    return numbers.inference_stats.success.count


def rate(seconds: float) -> str:
    return f"{1 / seconds:,.{int(seconds > 0.01)}f}/s"
