"""Small JSON requests from 32 connections, by wrk, which leaves the server most of the CPU.

The bodies all differ, and are more than a cache of ours holds.
"""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

import numpy as np

from benchmarks import peers
from benchmarks.harness import MODELS, SMALL, check, metered, row, times_as_fast
from benchmarks.servers import SERVE, Server, rate, serving, take_turns, triton_serving

BODIES = 4096
CONNECTIONS = 32
SCRIPT = Path(__file__).with_name("bodies.lua")


class Endpoint(NamedTuple):
    path: str
    body: Callable[[list[float]], dict]
    answer: Callable[[dict], list[float]]


INFER = Endpoint(
    "/v2/models/echo/infer",
    lambda data: {
        "inputs": [{"name": "IN", "datatype": "FP32", "shape": [1, len(data)], "data": data}]
    },
    lambda reply: reply["outputs"][0]["data"],
)
GENERATE = Endpoint("/v2/models/echo/generate", lambda data: {"IN": data}, lambda it: it["OUT"])
MOSEC = GENERATE._replace(path="/inference")


def measure(ours: Endpoint, start_peer, theirs: Endpoint):
    if not shutil.which("wrk"):
        return None, None
    with serving(SERVE, MODELS / "batched", "echo") as server, start_peer() as peer:
        return take_turns(lambda each: _run(each, ours if each is server else theirs), server, peer)


def _run(server: Server, endpoint: Endpoint) -> tuple[float, float, float]:
    url = f"http://127.0.0.1:{server.ports['http']}{endpoint.path}"
    rows = np.random.default_rng(0).random((BODIES, SMALL // 4)).round(4)
    bodies = [json.dumps(endpoint.body(each)) for each in rows.tolist()]
    with urlopen(url, bodies[0].encode()) as reply:  # wrk checks only the status
        check(np.float32(endpoint.answer(json.load(reply))), np.float32(rows[0]))
    with tempfile.NamedTemporaryFile("w") as file:
        print(*bodies, sep="\n", file=file, flush=True)
        command = ["wrk", "-t1", f"-c{CONNECTIONS}", "-d2s", "-s", SCRIPT, url, "--", file.name]
        with metered(server.pid) as spent:
            printed = subprocess.run(command, capture_output=True, check=True).stdout
    figures = json.loads(printed.splitlines()[-1])
    if figures["errors"]:
        raise AssertionError(f"{figures['errors']} requests failed")
    count = figures["requests"]
    return figures["us"] / count / 1e6, figures["p99_us"] / 1e6, spent.cpu / count


_triton = partial(triton_serving, MODELS / "batched")
for _name, _endpoint, _peer, _target, *_theirs in (
    ("infer", INFER, "Triton", 1.2, _triton, INFER),
    ("generate", GENERATE, "Triton", 1.2, _triton, GENERATE),
    ("mosec", GENERATE, "Mosec", 1, peers.mosec, MOSEC),
):
    _work = f"HTTP JSON to {_endpoint.path.rpartition('/')[2]}, 64 B, 32 clients, batched"
    _measure = partial(measure, _endpoint, *_theirs)
    row(f"json-{_name}", _work, _peer, times_as_fast(_target), rate)(_measure)
