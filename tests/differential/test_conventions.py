"""Details of Triton's server that clients, dashboards and start-up scripts rely on."""

import json
import math
import socket
import threading
from contextlib import contextmanager, suppress

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from differential import servers
from serving import PROTOCOLS, client_module, tensors
from support import IMPORTS, write_model

ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("Y", request.inputs()[0].as_numpy())])
            for request in requests
        ]
"""
TELLER = """
class TritonPythonModel:
    def initialize(self, args):
        kind = pb_utils.MetricFamily.HISTOGRAM
        self.family = pb_utils.MetricFamily(name="sizes", description="Sizes", kind=kind)
        self.sizes = self.family.Metric(labels={}, buckets=[0.00001, 0.5, 1, 20_000_000])
        self.sizes.observe(12_345_678)

    def execute(self, requests):
        for request in requests:
            if request.inputs()[0].as_numpy()[0] == b"fail":
                error = pb_utils.TritonError("told to fail", pb_utils.TritonError.INVALID_ARG)
                return [pb_utils.InferenceResponse(error=error)]
            told = np.array([request.parameters()], object)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", told)])]
"""


def declare(dtype="FP32", labels=""):
    tensor = f"data_type: TYPE_{dtype} dims: -1"
    labelled = f'label_filename: "{labels}"' if labels else ""
    return f'input {{ name: "X" {tensor} }} output {{ name: "Y" {tensor} {labelled} }}\n'


def write_ensemble(root, name, step, labels=""):
    (root / name / "1").mkdir(parents=True)
    maps = 'input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }'
    steps = f'step {{ model_name: "{step}" model_version: -1 {maps} }}'
    config = f'platform: "ensemble" {declare(labels=labels)} ensemble_scheduling {{ {steps} }}'
    (root / name / "config.pbtxt").write_text(config)
    return root / name


@pytest.fixture(scope="module", params=servers.KINDS)
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param) / "models"
    write_model(root, "teller", TELLER, declare("STRING"))
    scores = write_model(root, "scores", ECHO, declare(labels="labels.txt"))
    (scores / "labels.txt").write_bytes(b"cat\ndog\ncaf\xe9\n")
    write_ensemble(root, "inner", "scores")
    write_ensemble(root, "outer", "inner")
    (write_ensemble(root, "renamed", "scores", "own.txt") / "own.txt").write_text("chat\n")
    flags = [
        "--load-mod=*",  # shortened, as the next two are
        "--grpc-infer-response-comp=low",
        r"--http-header-forward=(?-i)^X-User-[[:alpha:]]+\z",
        r"--grpc-header-forward-pattern=(?-i)^\Qx.user\E$|^X-Team$",
    ]
    with servers.start(request.param, root, *flags) as started:
        yield started


def told(server, parameters=None, headers=None):
    given = {"name": "X", "datatype": "BYTES", "shape": [1], "data": [""]}
    body = {"inputs": [given], "parameters": parameters or {}}
    reply = server.request("POST", "/v2/models/teller/infer", body, headers)
    return json.loads(reply.json()["outputs"][0]["data"][0])


def test_only_a_successful_infer_is_compressed(server):
    def encoding(method, path, body=None):
        reply = server.request(method, path, body, {"Accept-Encoding": "gzip, deflate"})
        return reply.status, reply.headers["Content-Encoding"]

    given = {"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}
    assert encoding("POST", "/v2/models/scores/infer", {"inputs": [given]}) == (200, "gzip")
    assert encoding("POST", "/v2/models/ghost/infer", {"inputs": [given]}) == (404, None)
    assert encoding("POST", "/v2/models/scores/generate", {"X": 1}) == (200, None)
    assert encoding("GET", "/v2/models/scores/config") == (200, None)


def test_bounds_and_counts_are_plain_numbers(server):
    lines = server.request("GET", "/metrics", port="metrics").body.decode().splitlines()
    assert {line for line in lines if line.startswith("sizes")} == {
        'sizes_bucket{le="1e-05"} 0',
        'sizes_bucket{le="0.5"} 0',
        'sizes_bucket{le="1"} 0',
        'sizes_bucket{le="20000000"} 1',
        'sizes_bucket{le="+Inf"} 1',
        "sizes_sum 12345678",
        "sizes_count 1",
    }


def test_a_models_first_error_is_an_event_and_a_refusal_is_not(server):
    failed = server.request("POST", "/v2/models/teller/generate_stream", {"X": "fail"})
    assert (failed.status, failed.events()) == (400, [{"error": "told to fail"}])
    assert failed.headers["Content-Type"].startswith("text/event-stream")
    refused = server.request("POST", "/v2/models/ghost/generate_stream", {"X": "fail"})
    assert (refused.status, refused.headers["Content-Type"]) == (404, "application/json")


def test_a_header_pattern_may_mind_case(server):
    headers = {"X-User-Name": "ada", "x-user-role": "b", "X-User-1": "c"}
    assert told(server, headers=headers) == {"X-User-Name": "ada"}
    inputs = tensors("grpc", {"X": np.array([""], object)})
    headers = {"x.user": "ada", "x-user": "b", "x-team": "c"}
    result = server.client("grpc").infer("teller", inputs, headers=headers)
    assert json.loads(result.as_numpy("Y")[0]) == {"x.user": "ada"}


def test_a_parameter_need_not_be_finite(server):
    parameters = told(server, {"a": math.nan, "b": -math.inf})
    assert (math.isnan(parameters["a"]), parameters["b"]) == (True, -math.inf)
    inputs = tensors("grpc", {"X": np.array([""], object)})
    result = server.client("grpc").infer("teller", inputs, parameters={"a": math.inf})
    assert json.loads(result.as_numpy("Y")[0]) == {"a": math.inf}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("model", "labels"),
    [
        *((name, [b":cat", b":dog", b":caf\xe9"]) for name in ("scores", "inner", "outer")),
        ("renamed", [b":chat", b"", b""]),
    ],
)
def test_an_ensemble_has_its_own_labels_or_else_its_steps(server, protocol, model, labels):
    client = server.client(protocol)
    wanted = client_module(protocol).InferRequestedOutput("Y", class_count=3)
    result = client.infer(model, tensors(protocol, {"X": np.float32([3, 2, 1])}), outputs=[wanted])
    assert result.as_numpy("Y").tolist() == [
        b"%d.000000:%d%b" % (3 - index, index, label) for index, label in enumerate(labels)
    ]


def test_a_load_takes_json_written_by_hand_and_a_path_from_the_root(server):
    config = """{
        backend: 'python',
        "input": [{"name": "X", "data_type": "type_fp32", "dims": [1,], "optional": "true"},],
        "output": {"name": "Y", "data_type": "TYPE_FP32", "dims": 1},
        "parameters": {"note": {"string_value": 'it\\'s "a: [1,]"\n'}},
    }"""
    client = server.client("grpc")
    files = {"file:/1/x/../model.py": (IMPORTS + ECHO).encode()}
    client.load_model("sent", config=config, files=files)
    loaded = client.get_model_config("sent").config
    assert loaded.parameters["note"].string_value == 'it\'s "a: [1,]"\n'
    assert loaded.input[0].optional
    assert loaded.input[0].dims == loaded.output[0].dims == [1]
    assert client.infer("sent", tensors("grpc", {"X": np.float32([4])})).as_numpy("Y") == [4]


@contextmanager
def counting_relay(address):
    """Yields an address that leads to `address`, and the sizes of the chunks that come back."""
    host, port = address.split(":")
    sizes = []

    def copy(source, target, sizes):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                sizes.append(len(chunk))
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    def relay(listener):
        with listener.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            threading.Thread(target=copy, args=(near, far, []), daemon=True).start()
            copy(far, near, sizes)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", sizes


@pytest.mark.parametrize("accepted", list(grpc.Compression))
def test_grpc_compresses_only_in_a_way_that_the_client_accepts(server, accepted):
    zeros = bytes(100_000)
    request = service_pb2.ModelInferRequest(model_name="scores", raw_input_contents=[zeros])
    request.inputs.add(name="X", datatype="FP32", shape=[len(zeros) // 4])
    options = [("grpc.compression_enabled_algorithms_bitset", 1 | 1 << accepted)]
    with (
        counting_relay(server.grpc) as (address, sizes),
        grpc.insecure_channel(address, options) as channel,
    ):
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert response.raw_output_contents == [zeros]
    assert (sum(sizes) < len(zeros)) == (accepted != grpc.Compression.NoCompression)
