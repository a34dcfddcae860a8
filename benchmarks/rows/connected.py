"""Calls from a connected process, which this one is, to `pb-runtime serve --listen`."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import orjson

import pb_runtime
from benchmarks import peers
from benchmarks.harness import (
    LARGE,
    MODELS,
    SMALL,
    Target,
    check,
    inferring,
    interleave,
    payload,
    row,
    times_as_fast,
    times_at_most,
)
from benchmarks.rows import served
from benchmarks.servers import ROUNDS, SERVE, serving

RECIPES = Path(__file__).parents[2] / "examples/recipes"
WORKERS = 4


@contextmanager
def connected(repository: Path, model: str):
    """A connection, and its socket's path."""
    with tempfile.TemporaryDirectory() as folder:
        serve = [*SERVE, f"--listen={folder}/pb.sock"]
        with (
            serving(serve, repository, model),
            pb_runtime.connect(f"{folder}/pb.sock") as it,
        ):
            yield it, f"{folder}/pb.sock"


@row("connected-small", "64 B from a connected process", "Triton over HTTP", times_as_fast(2))
def small():
    with connected(MODELS / "portable", "echo") as (runtime, _):
        ours = inferring(runtime, "echo", payload(SMALL), 2000)
        return _beside_triton(ours, served.Load("http", SMALL))


@row(
    "connected-by-handle",
    "16 MiB from a connection's empty, by handle",
    "Triton over shared memory",
    times_as_fast(20),
)
def by_handle():
    with connected(MODELS / "single", "by_handle") as (runtime, _):
        array = runtime.empty(LARGE // 4, "float32")
        array[:] = payload(LARGE)
        ours = inferring(runtime, "by_handle", array, 2000)
        return _beside_triton(ours, served.Load("http", LARGE, shared_memory=True))


@row("connected-large", "16 MiB from a connected process's heap", "np.copyto", times_at_most(1.5))
def from_heap():
    array = payload(LARGE)
    with connected(MODELS / "single", "echo") as (runtime, _):
        return interleave(inferring(runtime, "echo", array, 8), peers.copying(array, 8))


@row(
    "connected-workers",
    "requests in a batch: four uvicorn workers with one client each, and one stub",
    "",
    Target("above 1", lambda ours, peer: ours, "{:.2f}", lambda size: size > 1),
    "{:.2f}".format,
)
def workers():
    """No worker ever has two requests open, so a larger batch mixes those of several."""
    with connected(MODELS / "batched", "echo") as (runtime, path), ThreadPoolExecutor() as pool:
        ready = [pool.submit(_ask_own_worker, path, runtime) for _ in range(WORKERS)]
        for each in ready:
            each.result()
        model = runtime.status()["models"]["echo"]
        check(len(model["pids"]), 1)
        return model["inferences"] / model["executions"], None


def _ask_own_worker(path: str, runtime) -> None:
    array = payload(SMALL)
    inputs = [{"name": "IN", "datatype": "FP32", "shape": [1, 16], "data": array.tolist()}]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        fd, environment = listener.fileno(), os.environ | {"PB_SOCKET": path}
        command = [sys.executable, "-m", "uvicorn", "kserve_app:app", f"--fd={fd}"]
        command += ["--log-level=error"]
        worker = subprocess.Popen(command, cwd=RECIPES, pass_fds=[fd], env=environment)
        client = HTTPConnection(*listener.getsockname())
    with worker, closing(client):
        try:
            while runtime.status()["connections"] <= WORKERS and worker.poll() is None:
                time.sleep(0.05)
            for _ in range(2000):
                client.request("POST", "/v2/models/echo/infer", orjson.dumps({"inputs": inputs}))
                check(orjson.loads(client.getresponse().read())["outputs"][0]["data"], array)
        finally:
            worker.terminate()


def _beside_triton(ours, load: served.Load):
    """Triton's side is perf_analyzer's, which is quicker than any Python client."""
    with served.triton_round(load) as theirs:
        if theirs is None:
            return interleave(ours)[0], None
        runs = [(*interleave(ours, rounds=2), theirs()) for _ in range(ROUNDS)]
    return tuple(statistics.median_low(side) for side in zip(*runs, strict=True))
