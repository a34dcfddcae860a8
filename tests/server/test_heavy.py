"""A heavy request gets the right answer, in short turns of the loop and in bounded memory.

Turns are measured in CPU time, and only as a share of the whole request's.
"""

import gzip
import json
import re
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from server import models
from serving import Server, client_module, tensors
from support import wait_until, write_model

SIZE = 8 << 20
# Runs the server, and logs the CPU time of its loop's turns.
WATCHED = """
import asyncio, runpy, sys, time
from pb_runtime.server import process

async def watch():
    while True:
        before = time.thread_time()
        await asyncio.sleep(0.002)
        if (spent := time.thread_time() - before) > 0.001:
            print(f"turn: {spent:f}", file=sys.stderr, flush=True)

process.trim_when_idle = watch
runpy.run_module("pb_runtime", run_name="__main__")
"""
LAST = """
    def answer(request):
        x = request.inputs()[0].as_numpy()
        return {"COUNT": np.array([x.size]), "LAST": x.reshape(-1)[-1:]}
"""
MAKE = """
    kept = [pb_utils.MetricFamily("many", "Of series", pb_utils.MetricFamily.GAUGE)]

    def answer(request):
        asked = json.loads(request.parameters())
        kept.extend(kept[0].Metric(labels={"n": str(n)}) for n in range(asked.get("series", 0)))
        numbers = np.arange(asked["count"], dtype=np.float32)
        return {"OUT": np.full(len(numbers), "é", object) if asked.get("text") else numbers}
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    root = tmp_path_factory.mktemp("heavy")
    write_model(root, "last", models.source(LAST))
    write_model(root, "make", models.source(MAKE))
    models.write_echo(root)
    models.write_report(root)
    with Server(root, command=(sys.executable, "-c", WATCHED, "serve")) as server:
        yield server
        assert "internal error" not in server.log()


def turns(server):
    return [float(seconds) for seconds in re.findall(r"turn: (\S+)\n", server.log())]


@contextmanager
def bounded(server, size=None):
    process = Path(f"/proc/{server.process.pid}")
    (process / "clear_refs").write_text("5")  # which resets the peak
    earlier, resident = len(turns(server)), server.resident()
    yield
    server.request("GET", "/v2/health/live")
    spent = turns(server)[earlier:]
    assert max(spent) < sum(spent) / 4
    if size:
        peak = int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1]) << 10
        assert peak - resident < 10 * size


def repeated(element, size=SIZE):
    count = size // (len(element) + 1)
    return count, b"[%b]" % b",".join([element] * count)


def request(dtype, shape, data, more=b""):
    entry = b'{"data":%b,"name":"X","datatype":"%b","shape":%a}' % (data, dtype.encode(), shape)
    return b'{"inputs":[%b]%b}' % (entry, more)


def answers(reply):
    return [output["data"][0] for output in reply.json()["outputs"]]


@pytest.mark.parametrize(
    ("dtype", "element", "row", "last"),
    [
        ("UINT8", b"7", [], 7),
        ("INT16", b"[7]", [1], 7),
        ("FP32", b"-Infinity", [], -np.inf),
        ("BYTES", rb'"],\"\\"', [], '],"\\'),
    ],
)
def test_a_long_json_tensor(watched, dtype, element, row, last):
    count, data = repeated(element)
    body = gzip.compress(request(dtype, [count, *row], data), 1)
    with bounded(watched, SIZE):
        reply = watched.request("POST", "/v2/models/last/infer", body, {"Content-Encoding": "gzip"})
    assert answers(reply) == [count, last]


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_one_giant_string_there_and_back(watched, route):
    text = 'é"\n😀' * (SIZE // 4)
    body = json.dumps({"X": text}).encode()
    with bounded(watched, len(body)):
        reply = watched.request("POST", f"/v2/models/last/{route}", body)
    answer = reply.json() if route == "generate" else reply.events()[0]
    assert (answer["COUNT"], answer["LAST"] == text) == (1, True)


@pytest.mark.parametrize(("end", "phrase"), [(b"{}", '"outputs"'), (b"{]", "failed to parse")])
def test_a_long_member_that_nobody_reads_is_still_checked(watched, end, phrase):
    ignored = b',"ignored":[%b%b,{}]' % (b"{}," * (SIZE // 3), end)
    with bounded(watched, SIZE):
        reply = watched.request(
            "POST", "/v2/models/last/infer", request("INT8", [1], b"[1]", ignored)
        )
    assert phrase in reply.body.decode()


def test_very_many_parameters(watched):
    parameters = {f"key{number}": number for number in range(200_000)} | {"long": 'é"' * 100_000}
    with bounded(watched):
        reply = watched.request("POST", "/v2/models/report/generate", parameters)
    assert json.loads(reply.json()["REPORT"])["parameters"] == parameters


@pytest.mark.parametrize(
    ("members", "phrase"),
    [
        (
            b'"inputs":%b'
            % repeated(b'{"name":"X","datatype":"BOOL","shape":[],"data":[true]}')[1],
            "expected 1 inputs but got",
        ),
        (
            b'"inputs":[{"name":"X","datatype":"BOOL","shape":%b}]' % repeated(b"1")[1],
            f"has {SIZE // 2} dimensions",
        ),
        (b'"inputs":[{"name":"%b"}]' % (b"x" * SIZE), "invalid datatype for input 'xxx"),
    ],
    ids=["inputs", "shape", "name"],
)
def test_a_refusal_is_short(watched, members, phrase):
    reply = watched.request("POST", "/v2/models/echo/infer", b"{%b}" % members)
    assert (reply.status, phrase in reply.error, len(reply.body) < 2000) == (400, True, True)


def test_millions_of_binary_strings(watched):
    count = SIZE // 4
    entry = {"name": "X", "datatype": "BYTES", "shape": [count]}
    head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": 5 * count}}]})
    body, headers = (
        head.encode() + b"\1\0\0\0a" * count,
        {"Inference-Header-Content-Length": len(head)},
    )
    with bounded(watched, len(body)):
        reply = watched.request("POST", "/v2/models/last/infer", body, headers)
    assert answers(reply) == [count, "a"]


def test_typed_grpc_contents(watched):
    message = service_pb2.ModelInferRequest(model_name="last")
    entry = message.inputs.add(name="X", datatype="INT32", shape=[SIZE])
    entry.contents.int_contents.extend([1] * (SIZE - 1) + [-5])
    with grpc.insecure_channel(watched.grpc) as channel, bounded(watched, SIZE):
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        reply = service_pb2.ModelInferResponse.FromString(call(message.SerializeToString()))
    assert reply.raw_output_contents == [np.int64(SIZE).tobytes(), np.int32(-5).tobytes()]


@pytest.mark.parametrize("text", [False, True])
def test_a_long_json_reply(watched, text):
    count = SIZE // (8 if text else 2)
    body = {"inputs": [], "parameters": {"count": count, "text": text}}
    with bounded(watched):
        reply = watched.request("POST", "/v2/models/make/infer", body)
    assert reply.json()["outputs"][0]["data"] == (["é"] * count if text else list(range(count)))


def test_very_many_classes(watched):
    count = 400_000
    output = {"name": "OUT", "parameters": {"classification": count}}
    body = {"inputs": [], "outputs": [output], "parameters": {"count": count}}
    with bounded(watched):
        reply = watched.request("POST", "/v2/models/make/infer", body)
    assert reply.json()["outputs"][0]["data"] == [f"{n:f}:{n}" for n in reversed(range(count))]


def test_very_many_series(watched):
    count = 30_000
    watched.request(
        "POST", "/v2/models/make/generate", {"parameters": {"count": 1, "series": count}}
    )
    with bounded(watched):
        text = watched.request("GET", "/metrics", port="metrics").body.decode()
    samples = "".join(f'many{{n="{n}"}} 0\n' for n in range(count))
    assert f"# TYPE many gauge\n{samples}" in text


def test_copies_that_are_too_long_for_the_loop(watched, shared, protocol):
    array, client = np.arange(5 << 20, dtype=np.float32), watched.client(protocol)
    region = shared(2 * array.nbytes).register(client)
    region.write(0, array)
    [given] = tensors(protocol, {"IN": array})
    given.set_shared_memory(region.name, array.nbytes)
    wanted = client_module(protocol).InferRequestedOutput("OUT")
    wanted.set_shared_memory(region.name, array.nbytes, array.nbytes)
    client.infer("echo", [given], outputs=[wanted])
    client.unregister_system_shared_memory(region.name)
    assert region.read(array.nbytes, array.nbytes) == array.tobytes()
    wait_until(lambda: watched.metric("pb_arena_used_bytes") < 1 << 20)


def test_the_work_for_a_client_that_has_gone_stops(watched):
    count, data = repeated(b"[7]", 4 * SIZE)
    served = 'nv_inference_request_success{model="last",version="1"}'
    before = watched.metric(served)
    with closing(watched.connect()) as connection:
        connection.request("POST", "/v2/models/last/infer", request("INT8", [count, 1], data))
    seen = None
    while seen != (seen := len(turns(watched))):
        time.sleep(0.3)
    assert watched.metric(served) == before
