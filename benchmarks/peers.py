"""What pb-runtime is measured against: a copy, a pipe, a real Triton, and Mosec."""

import importlib.util
import multiprocessing
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from benchmarks.harness import MODELS, Round, echoing
from benchmarks.servers import Server, listening, spare_ports


def copying(array: np.ndarray, calls: int) -> Round:
    """One `np.copyto`, into memory that is already mapped."""
    target = array.copy()

    def copy():
        np.copyto(target, array)
        return target

    return echoing(copy, array, calls)


@contextmanager
def piping(array: np.ndarray, calls: int) -> Iterator[Round]:
    """An echo by another process, through `multiprocessing.Pipe`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_echo, args=(theirs,))
    worker.start()
    theirs.close()

    def echo():
        ours.send(array)
        return ours.recv()

    try:
        yield echoing(echo, array, calls)
    finally:
        ours.close()
        worker.join()


def _echo(connection) -> None:
    with suppress(EOFError):
        while True:
            connection.send(connection.recv())


@contextmanager
def triton(repository: Path) -> Iterator[str | None]:
    """The gRPC address of the Triton that PB_TRITONSERVER starts, or None if that is not set."""
    command = os.environ.get("PB_TRITONSERVER")
    if not command:
        yield None
        return
    port = spare_ports("grpc")["grpc"]
    flags = [
        f"--model-repository={repository}",
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}"),
        *("--allow-http=false", "--allow-metrics=false", "--exit-timeout-secs=5"),
    ]
    with listening([*shlex.split(command), *flags], [port]):
        yield f"127.0.0.1:{port}"


@contextmanager
def mosec() -> Iterator[Server | None]:
    """A batched echo in Mosec, if that is installed."""
    if importlib.util.find_spec("mosec") is None:
        yield None
        return
    ports = spare_ports("http")
    flags = ["--address=127.0.0.1", f"--port={ports['http']}", "--log-level=error"]
    with listening([sys.executable, str(MODELS / "mosec_echo.py"), *flags], ports.values()) as pid:
        yield Server(pid, ports, "echo")
