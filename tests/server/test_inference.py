import asyncio
import json
import socket
from contextlib import closing
from importlib import import_module

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from serving import client_module, tensors
from support import wait_until

ONES = {"IN": np.ones(2, np.float32)}
EVERY_TYPE = {
    **{t: np.array([[np.iinfo(t).min, np.iinfo(t).max]], t) for t in ("i1", "i2", "i4", "i8")},
    **{t: np.array([0, np.iinfo(t).max], t) for t in ("u1", "u2", "u4", "u8")},
    **{t: np.array([0.1, -np.inf, np.nan], t) for t in ("f2", "f4", "f8")},
    "finite": np.array([0.1, 1e-40, 3e38], "f4"),
    "bool": np.array([True, False]),
    "text": np.array([["é\n".encode(), b""]], object),
    "empty": np.zeros((2, 0), "f4"),
}
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def report(client, **options):
    return json.loads(client.infer("report", [], **options).as_numpy("REPORT")[0])


def test_every_type_comes_back_as_it_went(client, protocol):
    result = client.infer("anything", tensors(protocol, EVERY_TYPE))
    for name, array in EVERY_TYPE.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)


def test_every_type_survives_json(server):
    inputs = tensors("http", EVERY_TYPE)
    for tensor in inputs:
        tensor.set_data_from_numpy(EVERY_TYPE[tensor.name()], binary_data=False)
    outputs = [client_module("http").InferRequestedOutput(name, False) for name in EVERY_TYPE]
    result = server.client("http").infer("anything", inputs, outputs=outputs)
    for name, array in EVERY_TYPE.items():
        expected = np.array([["é\n", ""]], object) if name == "text" else array
        np.testing.assert_array_equal(result.as_numpy(name), expected, strict=True)


def test_large_and_small_inputs_mix_and_leave_the_arena(server, client, protocol):
    sizes = {"a": 3, "b": 1_000_001, "c": 0, "d": 16_385, "e": 16_384, "f": 5_000_000}
    random = np.random.default_rng(0)
    arrays = {name: random.integers(256, size=size, dtype="u1") for name, size in sizes.items()}
    result = client.infer("anything", tensors(protocol, arrays))
    assert all(np.array_equal(result.as_numpy(name), array) for name, array in arrays.items())
    wait_until(lambda: server.metric("pb_arena_used_bytes") < 1_000_000)


def test_a_slow_reader_gets_its_own_bytes(server):
    """The reply waits in the transport as a view of a block, which must not be reused."""
    size = 6_000_000
    with closing(server.connect()) as slow:
        raw = {"Inference-Header-Content-Length": "0"}
        slow.request("POST", "/v2/models/echo/infer", np.full(size, 1, "f4").tobytes(), raw)
        response = slow.getresponse()
        for _ in range(2):
            server.client("http").infer("echo", tensors("http", {"IN": np.full(size, 2, "f4")}))
        assert (np.frombuffer(response.read()[-4 * size :], "f4") == 1).all()


@pytest.mark.parametrize("request_id", ["7", "", 'é"\\\r\n', "x" * 3000])
def test_each_request_gets_its_own_id_back(client, protocol, request_id):
    response = client.infer("echo", tensors(protocol, ONES), request_id=request_id).get_response()
    assert (response.get("id", "") if protocol == "http" else response.id) == request_id


def test_the_asyncio_clients_work(server, protocol):
    async def run():
        module = import_module(f"tritonclient.{protocol}.aio")
        async with module.InferenceServerClient(getattr(server, protocol)) as client:
            assert await client.is_model_ready("echo")
            calls = [tensors(protocol, {"IN": np.float32([n])}) for n in range(40)]
            return await asyncio.gather(*(client.infer("echo", inputs) for inputs in calls))

    assert [result.as_numpy("OUT")[0] for result in asyncio.run(run())] == list(range(40))


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_bodies_may_be_compressed(server, algorithm):
    arrays = {"IN": np.arange(100_000, dtype="f4")}
    both = dict.fromkeys(
        ("request_compression_algorithm", "response_compression_algorithm"), algorithm
    )
    for protocol, options in {"http": both, "grpc": {"compression_algorithm": algorithm}}.items():
        result = server.client(protocol).infer("echo", tensors(protocol, arrays), **options)
        assert np.array_equal(result.as_numpy("OUT"), arrays["IN"])
    accepted = {"Accept-Encoding": f"br, identity;q=0.1, {algorithm};q=0.5"}
    reply = server.request("POST", "/v2/models/report/infer", {"inputs": []}, accepted)
    assert reply.headers["Content-Encoding"] == algorithm


def test_a_chunked_body_needs_no_length(server):
    chunks = iter([b'{"IN":', b"[1,2]}"])
    assert server.request("POST", "/v2/models/echo/generate", chunks).json()["OUT"] == [1, 2]


def test_classification_ranks_each_row_and_names_it(client, protocol):
    scores = {"IN": np.float32([[0.5, 2, 1], [3, 3, -1]])}
    top = client_module(protocol).InferRequestedOutput("OUT", class_count=2)
    assert client.infer("scores", tensors(protocol, scores), outputs=[top]).as_numpy(
        "OUT"
    ).tolist() == [
        [b"2.000000:1:dog", b"1.000000:2"],
        [b"3.000000:0:cat", b"3.000000:1:dog"],
    ]


def test_parameters_and_forwarded_headers_reach_the_model(client):
    parameters = {"n": -1, "text": "é", "on": True, "x-user": "forged"}
    headers = {"x-user": "ada", "x-other": "no"}
    seen = report(client, parameters=parameters, headers=headers, priority=1, timeout=9_000_000)
    assert seen["parameters"] == parameters | {"x-user": "ada"}
    assert seen["timeout"] == 9_000_000


def test_the_trace_context_reaches_the_model(client):
    context = {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}
    assert report(client, headers=dict(context))["trace"] == context
    assert report(client, headers={"traceparent": "nonsense"})["trace"] is None


def test_a_models_exception_comes_with_its_line(client):
    with pytest.raises(InferenceServerException, match=r"(?s)ValueError: boom.*model\.py"):
        report(client, parameters={"raise": "boom"})


def test_a_long_error_keeps_its_start(client):
    with pytest.raises(InferenceServerException, match="ValueError: ééé"):
        report(client, parameters={"raise": "é" * 20_000})


def test_grpc_takes_typed_contents_and_fields_that_it_does_not_know(server):
    request = service_pb2.ModelInferRequest(model_name="anything")
    request.inputs.add(name="n", datatype="INT8", shape=[2]).contents.int_contents.extend([-1, 2])
    request.inputs.add(name="s", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"\0")
    request.MergeFromString(b"\xf8\x07\x01")  # field 127, a number
    with grpc.insecure_channel(server.grpc) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert response.raw_output_contents == [b"\xff\x02", b"\x01\0\0\0\0"]


def test_an_http_disconnect_cancels_the_request(server, tmp_path):
    inputs = [{"name": "IN", "datatype": "FP32", "shape": [1], "data": [1]}]
    body = json.dumps({"inputs": inputs, "parameters": {"folder": str(tmp_path)}})
    with closing(server.connect()) as connection:
        connection.request("POST", "/v2/models/held/infer", body)
        wait_until((tmp_path / "reached").exists)
        connection.sock.shutdown(socket.SHUT_RDWR)
    wait_until((tmp_path / "cancelled").exists)


def test_a_grpc_cancel_cancels_the_request(server, tmp_path):
    call = server.client("grpc").async_infer(
        "held", tensors("grpc", ONES), lambda **_: None, parameters={"folder": str(tmp_path)}
    )
    wait_until((tmp_path / "reached").exists)
    call.cancel()
    wait_until((tmp_path / "cancelled").exists)
