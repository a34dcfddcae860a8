"""What everyone else waits while the server handles heavy requests.

A figure is the worst latency of a health check or of a small inference, taken in turn.
"""

import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import grpc
from tritonclient.grpc import service_pb2

from benchmarks.harness import MODELS, Target, row

SIZE = 32 << 20
WITHIN_100_MS = Target("under 100 ms", lambda ours, _: ours * 1e3, "{:.0f} ms", lambda ms: ms < 100)


def worst_latency(prepare, clients=1):
    send = prepare(SIZE // clients)
    small = _json("FP32", 1, b"1")
    with _serving() as ports, ThreadPoolExecutor(clients) as pool:
        heavy = [pool.submit(send, ports) for _ in range(clients)]
        worst = 0.0
        while not all(each.done() for each in heavy):
            for path, body in (("/v2/health/live", None), ("/v2/models/by_handle/infer", small)):
                started = time.perf_counter()
                _call(path, body, {}, ports)
                worst = max(worst, time.perf_counter() - started)
            time.sleep(0.005)
        for each in heavy:
            each.result()
    return worst, None


def numbers(size):
    return partial(_call, "/v2/models/echo/infer", _json("FP32", size // 4, b"0.5"), {})


def one_string(size):
    return partial(_call, "/v2/models/strings/generate", b'{"IN":"%b"}' % (b"a" * size), {})


def binary_strings(size):
    count = size // 6
    entry = {"name": "IN", "datatype": "BYTES", "shape": [count]}
    head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": 6 * count}}]})
    headers = {"Inference-Header-Content-Length": len(head)}
    return partial(
        _call, "/v2/models/strings/infer", head.encode() + b"\2\0\0\0ab" * count, headers
    )


def typed_contents(size):
    message = service_pb2.ModelInferRequest(model_name="echo")
    entry = message.inputs.add(name="IN", datatype="FP32", shape=[size // 4])
    entry.contents.fp32_contents.extend([0.5] * (size // 4))
    return partial(_call_grpc, message.SerializeToString())


def _json(dtype: str, count: int, element: bytes) -> bytes:
    entry = b'{"name":"IN","datatype":"%b","shape":[%d],"data":[%b]}'
    data = (element + b",") * (count - 1) + element
    return b'{"inputs":[%b]}' % (entry % (dtype.encode(), count, data))


def _call(path: str, body: bytes | None, headers: dict, ports: dict[str, int]) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", ports["HTTP"])) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        reply = connection.getresponse()
        text = reply.read()
    if reply.status != 200:
        raise AssertionError(f"wrong answer: {reply.status} {text[:200]!r}")


def _call_grpc(message: bytes, ports: dict[str, int]) -> None:
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(f"127.0.0.1:{ports['GRPC']}", options) as channel:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message)


@contextmanager
def _serving() -> Iterator[dict[str, int]]:
    command = [
        *(sys.executable, "-m", "pb_runtime", "serve", f"--model-repository={MODELS / 'single'}"),
        *("--http-port=0", "--grpc-port=0", "--allow-metrics=false"),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = {}
            while len(ports) < 2:
                if not (line := process.stderr.readline()):
                    raise RuntimeError("the server did not start")
                if found := re.search(r"Started (HTTP|GRPC)\w+ at \S+:(\d+)", line):
                    ports[found[1]] = int(found[2])
            yield ports
        finally:
            process.terminate()
            process.communicate()


for _name, _work, *_arguments in (
    ("json", "32 MiB of JSON numbers, echoed", numbers),
    ("json-clients", "20 clients with 1.6 MiB of JSON each", numbers, 20),
    ("string", "one string of 32 MiB, echoed by generate", one_string),
    ("strings", "5 million binary strings, echoed as JSON", binary_strings),
    ("typed", "32 MiB of gRPC fp32_contents", typed_contents),
):
    _measure = partial(worst_latency, *_arguments)
    row(f"heavy-{_name}", f"worst probe beside {_work}", "", WITHIN_100_MS)(_measure)
