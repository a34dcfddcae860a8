"""What metrics and tracing cost a 64 B request.

The differences are a few percent, which is less than perf_analyzer's runs differ by. So a plain
socket asks two servers in short turns. One process can be a tenth slower than its twin for all its
life, so each pair is started several times. The release comes from this clone's history.
"""

import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.harness import MODELS, SMALL, duration, interleave, payload, row, times_at_most
from benchmarks.servers import serving

RELEASE = "2bbead3"
CALLS, ROUNDS, STARTS = 300, 10, 9
_BODY = payload(SMALL).tobytes()
_REQUEST = (
    b"POST /v2/models/echo/infer HTTP/1.1\r\nInference-Header-Content-Length: 0\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)
# It runs a round for each line that it reads, and prints the times.
_EMBEDDED = f"""
import sys, time, numpy as np, pb_runtime
with pb_runtime.Runtime(sys.argv[1]) as runtime:
    inputs = {{"IN": np.arange({SMALL // 4}, dtype=np.float32)}}
    for _ in sys.stdin:
        assert np.array_equal(runtime.infer("echo", inputs)["OUT"], inputs["IN"])
        times = [time.perf_counter()]
        for _ in range({CALLS}):
            runtime.infer("echo", inputs)
            times.append(time.perf_counter())
        print(*np.diff(times), flush=True)
"""


def _show(seconds: float) -> str:
    return "" if math.isnan(seconds) else duration(seconds)


@contextmanager
def _asking(python: list[str], *flags: str) -> Iterator:
    command = [*python, "-m", "pb_runtime", "serve", *flags]
    with (
        serving(command, MODELS / "portable", "echo") as server,
        socket.create_connection(("127.0.0.1", server.ports["http"])) as wire,
    ):

        def run() -> list[float]:
            seconds = []
            for _ in range(CALLS):
                started = time.perf_counter()
                wire.sendall(_REQUEST)
                reply = wire.recv(4096)
                seconds.append(time.perf_counter() - started)
                if not reply.endswith(_BODY):
                    raise AssertionError(f"wrong answer: {reply}")
            return seconds

        yield run


@contextmanager
def _calling(python: list[str]) -> Iterator:
    command = [*python, "-c", _EMBEDDED, MODELS / "portable/echo"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:

        def run() -> list[float]:
            os.write(host.stdin.fileno(), b"\n")
            return list(map(float, host.stdout.readline().split()))

        yield run


def _beside_release(side):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=MODELS.parents[1], capture_output=True
        )
        if archive.returncode:
            return math.nan, None
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        released = ["env", "-C", folder, f"PYTHONPATH={folder}/stub", sys.executable]
        return _compare(partial(side, [sys.executable]), partial(side, released))


def _with_flags(*flags: str):
    return _compare(partial(_asking, [sys.executable], *flags), partial(_asking, [sys.executable]))


def _compare(start_ours, start_peer):
    """The figures of the pair whose ratio is the median."""
    pairs = []
    for _ in range(STARTS):
        with start_ours() as ours, start_peer() as peer:
            pairs.append(interleave(ours, peer, rounds=ROUNDS))
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[STARTS // 2]


@row("watch-embedded", "64 B echo, default settings", "the release", times_at_most(1.03), _show)
def embedded():
    return _beside_release(_calling)


@row("watch-served", "HTTP, 64 B, default settings", "the release", times_at_most(1.03), _show)
def served():
    return _beside_release(_asking)


@row("watch-metrics", "HTTP, 64 B, histograms and summaries on", "off", times_at_most(1.1))
def metrics():
    return _with_flags(*(f"--metrics-config={k}_latencies=true" for k in ("histogram", "summary")))


@row("watch-tracing", "HTTP, 64 B, tracing on but not sampled", "off", times_at_most(1.03))
def tracing():
    settings = "mode=opentelemetry", "level=TIMESTAMPS", "rate=1000000000"
    return _with_flags(*(f"--trace-config={setting}" for setting in settings))
