"""gRPC clients that share no code with grpcio: grpcurl (Go), and @grpc/grpc-js (Node.js).

`make test-clients` installs them, and says where they are.
"""

import base64
import json
import os
import subprocess
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import model_config_pb2, service_pb2

from server import models
from serving import PATIENCE, Server, make_certificate
from support import wait_until

pytestmark = pytest.mark.clients
SERVICE = "inference.GRPCInferenceService"


@pytest.fixture(scope="module", params=["plain", "tls"])
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("clients")
    models.write_all(root / "models")
    flags, pems = ["--http-max-input-size=30000000"], ()
    if request.param == "tls":
        key, certificate = pems = make_certificate(root)
        flags += ["--grpc-use-ssl-mutual=1", f"--grpc-root-cert={certificate}"]
        flags += [f"--grpc-server-key={key}", f"--grpc-server-cert={certificate}"]
        flags += ["--grpc-infer-response-compression-level=low"]
    with Server(root / "models", *flags) as started:
        started.pems = pems
        yield started
        assert "internal error" not in started.log()


def grpcurl(server, *arguments, requests=(), flags=()):
    security = ["-plaintext"]
    if server.pems:
        key, certificate = server.pems
        security = ["-cacert", certificate, "-cert", certificate, "-key", key]
    data = ["-d", "@"] if requests else []
    command = ["grpcurl", *security, "-max-msg-sz=99000000", *flags, *data, server.grpc, *arguments]
    text = "".join(map(json.dumps, requests))
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE)


def encoded(data):
    return base64.b64encode(data).decode()


def echo_request(content, model="echo"):
    layout = {"name": "IN", "datatype": "FP32", "shape": [len(content) // 4]}
    return {"model_name": model, "inputs": [layout], "raw_input_contents": [encoded(content)]}


def test_grpcurl_needs_no_proto_file(server):
    assert SERVICE in grpcurl(server, "list").stdout.split()
    assert grpcurl(server, "describe").stdout.count("is a service") == 4
    assert "ModelInferRequest" in grpcurl(server, "describe", f"{SERVICE}.ModelInfer").stdout
    assert "max_batch_size" in grpcurl(server, "describe", "inference.ModelConfig").stdout
    assert "not found" in grpcurl(server, "describe", "inference.Nothing").stderr
    health = grpcurl(server, "grpc.health.v1.Health/Check")
    assert json.loads(health.stdout) == {"status": "SERVING"}


@pytest.mark.parametrize("size", [4, 20 << 20])
def test_grpcurl_infers(server, size):
    content = os.urandom(size)
    done = grpcurl(server, f"{SERVICE}/ModelInfer", requests=[echo_request(content)])
    assert json.loads(done.stdout)["rawOutputContents"] == [encoded(content)]


def test_grpcurl_streams(server):
    text = {"name": "TEXT", "datatype": "BYTES", "shape": [1]}
    text["contents"] = {"bytes_contents": [encoded(b"one two three")]}
    requests = [{"model_name": "words", "inputs": [text]}] * 2
    done = grpcurl(server, f"{SERVICE}/ModelStreamInfer", requests=requests)
    assert done.returncode == 0 and done.stdout.count(encoded(b"\3\0\0\0two")) == 2


def test_grpcurl_is_told_each_cause(server, tmp_path):
    def failure(request, *flags):
        return grpcurl(server, f"{SERVICE}/ModelInfer", requests=[request], flags=flags).stderr

    assert "NotFound" in (text := failure(echo_request(bytes(4), "é%"))) and "'é%'" in text
    assert "--http-max-input-size" in failure(echo_request(bytes(31_000_000)))
    held = echo_request(bytes(4), "held")
    held["parameters"] = {"folder": {"string_param": str(tmp_path)}}
    assert "DeadlineExceeded" in failure(held, "-max-time=2")
    wait_until((tmp_path / "cancelled").exists)


def test_grpc_js(server, tmp_path):
    schemas = FileDescriptorSet()
    for module in (model_config_pb2, service_pb2):
        schemas.file.add().ParseFromString(module.DESCRIPTOR.serialized_pb)
    (tmp_path / "schemas").write_bytes(schemas.SerializeToString())
    command = ["node", Path(__file__).with_name("client.js"), server.grpc, tmp_path, *server.pems]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "echoed": [True] * 3,
        "rightAtOnce": 500,
        "words": ["one", "two", "three"],
        "unknownModel": "NOT_FOUND",
        "tooLarge": "RESOURCE_EXHAUSTED",
        "late": "DEADLINE_EXCEEDED",
    }
    wait_until((tmp_path / "cancelled").exists)
