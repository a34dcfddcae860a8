"""Each is refused with its cause. The `server` fixture checks that none was an internal error."""

import copy
import gzip
import json
import socket
from contextlib import ExitStack, closing

import grpc
import pytest
from google.protobuf import text_format
from tritonclient.grpc import service_pb2

from support import wait_until

INFER = "/v2/models/anything/infer"
GRPC_INFER = "/inference.GRPCInferenceService/ModelInfer"


def one_input(**fields):
    entry = {"name": "x", "datatype": "INT8", "shape": [1], "data": [1]} | fields
    return {"inputs": [{key: value for key, value in entry.items() if value is not None}]}


def binary(server, dtype, shape, data, declared=None):
    size = {"binary_data_size": len(data) if declared is None else declared}
    head = json.dumps(one_input(datatype=dtype, shape=shape, data=None, parameters=size)).encode()
    return server.request(
        "POST", INFER, head + data, {"Inference-Header-Content-Length": len(head)}
    )


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (b"", "failed to parse"),
        (b'{"inputs": [', "failed to parse"),
        (b'{"id":"a",}', "failed to parse"),
        (b'{"inputs": "\xff"}', "failed to parse"),
        (b'{"x": NaN, "inputs": [], "id": "\\ud800"}', "failed to parse"),
        (b"[]", "must be an object"),
        (b"[" * 200_000, "nested more than 100"),
        (b"[NaN," + b"[" * 200_000, "nested more than 100"),
        (b'{"a":' * 101 + b"1" + b"}" * 101, "nested more than 100"),
        ({}, "lacks 'inputs'"),
        (one_input(name=""), "'name' must be"),
        (one_input(datatype="FP33"), "invalid datatype"),
        (one_input(shape=[-1]), "none of them negative"),
        (one_input(shape=[1.0]), "whole numbers"),
        (one_input(shape=[1] * 33), "33 dimensions"),
        (one_input(shape=[2**32, 2**32]), "overflows"),
        (one_input(shape=[0, 2**62], data=[]), "overflows"),
        (one_input(shape=[2]), "has 1 values, but its shape [2] needs 2"),
        (one_input(data=[128]), "out of range for INT8"),
        (one_input(datatype="FP32", data=[1e39]), "out of range for FP32"),
        (one_input(data=[1.5]), "cannot hold 1.5"),
        (one_input(data=[True]), "cannot hold True"),
        (one_input(shape=[2], data=[[1], 2]), "cannot hold [1]"),
        (one_input(datatype="BYTES"), "cannot hold 1"),
        (one_input(data=None), "only one of"),
        (one_input(parameters={"binary_data_size": 1}), "only one of"),
        (one_input(parameters={"shared_memory_region": "r"}), "must be specified along with"),
        (one_input() | {"parameters": {"priority": -1}}, "'priority' must be"),
        (one_input() | {"parameters": {"sequence_start": 1}}, "'sequence_start' must be"),
        (one_input() | {"parameters": {"a": {}}}, "parameter 'a' has invalid type"),
        (one_input() | {"outputs": [{"name": "x", "parameters": {"classification": 0}}]}, ">= 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_refused_with_its_cause(server, body, phrase):
    reply = server.request("POST", INFER, body)
    assert reply.status == 400
    assert phrase in reply.error


ODD_VALUES = (None, True, -1, 2**64, 0.5, "", "\0é", [], [[]], [None], {}, {"a": {}})
VALID = {
    INFER: {
        "id": "a",
        "parameters": {"sequence_id": 0, "timeout": 0, "binary_data_output": False, "own": 1},
        **one_input(parameters={}),
        "outputs": [{"name": "x", "parameters": {"binary_data": False, "classification": 1}}],
    },
    "/v2/models/scores/generate": {"id": "a", "IN": [[1, 2, 3]], "parameters": {"priority": 0}},
    "/v2/models/anything/generate_stream": {"x": [1], "parameters": {"own": 1}},
    "/v2/repository/index": {"ready": True},
    "/v2/repository/models/ghost/load": {"parameters": {"config": "{", "file:1/a": "AA=="}},
    "/v2/repository/models/ghost/unload": {"parameters": {"unload_dependents": True}},
    "/v2/systemsharedmemory/region/r/register": {"key": "/pb-test-no", "offset": 0, "byte_size": 1},
    "/v2/cudasharedmemory/region/r/register": {
        "raw_handle": {"b64": "AA=="},
        "device_id": 0,
        "byte_size": 1,
    },
}


def variants(node):
    """`node`, with each one of its parts in turn left out, or replaced by each odd value."""
    yield from ODD_VALUES
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        for value in variants(node[key]):
            changed = copy.copy(node)
            changed[key] = value
            yield changed
        changed = copy.copy(node)
        del changed[key]
        yield changed


@pytest.mark.parametrize("path", VALID)
def test_no_odd_value_anywhere_is_a_server_error(server, path):
    with closing(server.connect()) as connection:
        for body in variants(VALID[path]):
            connection.request("POST", path, json.dumps(body).encode())
            response = connection.getresponse()
            text = response.read()
            assert response.status in (200, 400), (body, text)


@pytest.mark.parametrize(
    ("dtype", "shape", "data", "declared", "phrase"),
    [
        ("INT32", [2], bytes(4), None, "Expected 8, got 4"),
        ("INT32", [2], bytes(4), 8, "adds up to 8, but 4 bytes follow"),
        ("INT32", [2], bytes(9), 8, "unexpected additional input data"),
        ("INT8", [2**40], b"", 2**40, "but 0 bytes follow"),
        ("BYTES", [2**40], bytes(8), None, "Expected at least"),
        ("BYTES", [1], b"\xff\xff\xff\xffabc", None, "end in the middle"),
        ("BYTES", [1], b"\xff\xff\0\0" + bytes(20_000), None, "end in the middle"),
        ("BYTES", [2], b"\x04\0\0\0abcd", None, "2 string elements for inference input 'x', got 1"),
        ("BYTES", [1], bytes(8), None, "4 more bytes follow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sizes_must_agree_with_shapes(server, dtype, shape, data, declared, phrase):
    reply = binary(server, dtype, shape, data, declared)
    assert reply.status == 400
    assert phrase in reply.error


def test_bytes_that_json_cannot_carry_are_not_mangled(server):
    assert "binary_data" in binary(server, "BYTES", [1], b"\x01\0\0\0\xff").error


@pytest.mark.parametrize(
    ("headers", "body", "status", "phrase"),
    [
        ({"Inference-Header-Content-Length": "-1"}, b"{}", 400, "must be a number of bytes"),
        ({"Inference-Header-Content-Length": "3"}, b"{}", 400, "larger than the body"),
        ({"Content-Length": str(1 << 40)}, b"", 413, "--http-max-input-size"),
        ({}, bytes(5 << 20), 413, "--http-max-decoded-size"),
        ({"Content-Encoding": "gzip"}, gzip.compress(bytes(5 << 20)), 413, "expands to more"),
        ({"Content-Encoding": "gzip"}, gzip.compress(b"{}")[:-4], 400, "cut short"),
        ({"Content-Encoding": "gzip"}, b"plain text", 400, "not valid 'gzip'"),
        ({"Content-Encoding": "br"}, b"{}", 400, "unsupported Content-Encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_headers_and_limits_are_checked(server, headers, body, status, phrase):
    reply = server.request("POST", INFER, body, headers)
    assert reply.status == status
    assert phrase in reply.error


@pytest.mark.parametrize("port", ["http", "metrics"])
@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/" + "a" * (1 << 20), {}),
        ("/v2", {"Long": "a" * (1 << 20)}),
        ("/v2", {f"Many-{index}": "a" * 1000 for index in range(1000)}),
    ],
    ids=["url", "long", "many"],
)
def test_a_head_has_a_limit(server, port, path, headers):
    reply = server.request("GET", path, headers=headers, port=port)
    assert (reply.status, "headers of the request exceed" in reply.error) == (431, True)


def test_that_limit_is_for_each_request_and_a_long_header_is_quick_to_read(server):
    with closing(server.connect()) as connection:
        for _ in range(6):
            connection.request("GET", "/v2", headers={"Accept-Encoding": f"gzip{' ' * 200_000}x"})
            assert json.load(connection.getresponse())["name"] == "triton"


@pytest.mark.parametrize("count", [1, 300_000])
def test_an_offer_of_http2_is_ignored(server, count):
    body = json.dumps(one_input(shape=[count], data=[7] * count)).encode()
    with closing(server.connect()) as connection:
        for _ in range(2):
            connection.request("POST", INFER, body, {"Connection": "Upgrade", "Upgrade": "h2c"})
            assert json.load(connection.getresponse())["outputs"][0]["data"] == [7] * count


def test_a_declared_size_takes_no_memory_until_it_is_sent(server):
    before = server.resident()
    with ExitStack() as stack:
        for _ in range(16):
            connection = stack.enter_context(closing(server.connect()))
            connection.request("POST", INFER, b"{", {"Content-Length": 4 << 20})
        assert server.request("GET", "/v2").status == 200
        assert server.resident() < before + (16 << 20)


def test_a_chunked_body_has_the_same_limit(server):
    assert server.request("POST", INFER, iter([bytes(1 << 20)] * 33)).status == 413


def test_an_abandoned_upload_gives_its_block_back(server):
    with closing(server.connect()) as connection:
        headers = {"Content-Length": 30 << 20, "Inference-Header-Content-Length": 0}
        connection.request("POST", "/v2/models/echo/infer", bytes(8 << 20), headers)
        wait_until(lambda: server.metric("pb_arena_used_bytes") >= 30 << 20)
        connection.sock.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: server.metric("pb_arena_used_bytes") < 1 << 20)


def message(text):
    request = service_pb2.ModelInferRequest(model_name="anything")
    return text_format.Merge(text, request).SerializeToString()


X = 'inputs { name: "x" datatype: "%s" shape: %s %s }'


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b"\xff\xff", "not a ModelInferRequest"),
        (b"\x3a\x05abc", "not a ModelInferRequest"),
        (b"\x1a\x01\xff", "not a ModelInferRequest"),
        (b"\x2a\x01\xff", "not a ModelInferRequest"),
        (b"\x3a\x00" * 110_000, "more than 100000"),
        (message('model_version: "x"'), "failed to get model version"),
        (message(X % ("INT8", -1, "")), "none of them negative"),
        (message(X % ("INT8", [2**62, 4], "")), "overflows"),
        (message(X % ("INT8", 2, "") + 'raw_input_contents: "a"'), "Expected 2, got 1"),
        (message(X % ("INT8", 1, "") + 'raw_input_contents: ["a", "b"]'), "have no input"),
        (message(X % ("INT8", 1, "") * 2 + 'raw_input_contents: "a"'), "no entry for 'x'"),
        (message(X % ("INT8", 1, "contents { int_contents: 300 }")), "out of range"),
        (message(X % ("FP16", 1, "contents { fp32_contents: 1 }")), "only in raw_input_contents"),
        (message(X % ("BYTES", 1, "") + 'raw_input_contents: "abcd"'), "end in the middle"),
        (message('parameters { key: "a" value {} }'), "parameter 'a' has invalid type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_grpc_is_an_invalid_argument(server, data, phrase):
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(GRPC_INFER)(data)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert phrase in caught.value.details()


@pytest.mark.parametrize(
    ("limit", "body", "headers"),
    [
        ("http-max-input-size", None, {"Content-Length": str(33 << 20)}),
        ("http-max-decoded-size", b" " * (5 << 20), {}),
        ("max-json-depth", b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", {}),
        ("headers", None, {"X-Long": "x" * (300 << 10)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_refusal_is_counted_under_its_limit(server, limit, body, headers):
    counted = f'pb_requests_refused{{limit="{limit}"}}'
    before = server.metric(counted)
    assert limit in server.request("POST", "/v2/models/echo/infer", body, headers).error
    assert server.metric(counted) == before + 1
