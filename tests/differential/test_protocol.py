"""The same bytes go to `pb-runtime serve` and to Triton, and the same answers come back.

Where Triton gives a 500 for the client's own mistake, ours is a 400 with the same phrase.
"""

import json
import os
import shutil
import uuid
from pathlib import Path

import grpc
import numpy as np
import posix_ipc
import pytest
from google.protobuf import text_format
from tritonclient.grpc import service_pb2, service_pb2_grpc

from differential import servers
from differential.helpers import wait_until
from serving import tensors

MODELS = ("mirror", "versioned", "streamer", "pipeline", "shaped", "direct", "queued")
X = {"name": "X", "datatype": "INT32", "shape": [2], "data": [1, 5]}
Y = {"name": "Y", "datatype": "INT32", "shape": [2], "data": [2, 6]}
REGIONS = "/v2/systemsharedmemory"


@pytest.fixture(scope="module", params=servers.KINDS)
def server(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp(request.param) / "models"
    for name in MODELS:
        shutil.copytree(Path(__file__).parent / "models" / name, repository / name)
        (repository / name / "1").mkdir(exist_ok=True)
    flags = [f"--load-model={name}" for name in MODELS if name != "queued"]
    with servers.start(request.param, repository, *flags) as started:
        yield started


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture(scope="module")
def memory(server):
    """128 bytes, registered as "r"."""
    memory = posix_ipc.SharedMemory(f"/pb-test-{uuid.uuid4().hex}", posix_ipc.O_CREX, size=128)
    try:
        server.client("http").register_system_shared_memory("r", memory.name, 128)
        yield memory
    finally:
        memory.close_fd()
        memory.unlink()


def infer(model="mirror", **fields):
    body = {"inputs": [X], "outputs": [{"name": "Y"}], **fields}
    return "POST", f"/v2/models/{model}/infer", body


def place(offset=0, size=8, region="r"):
    keys = ("shared_memory_region", "shared_memory_offset", "shared_memory_byte_size")
    return dict(zip(keys, (region, offset, size), strict=True))


def x_at(**where):
    return [{"name": "X", "datatype": "INT32", "shape": [2], "parameters": place(**where)}]


def rpc(model="mirror", shape=2, more=""):
    contents = "contents { int_contents: [1, 5] }"
    text = f'inputs {{ name: "X" datatype: "INT32" shape: {shape} {contents} }} {more}'
    return text_format.Merge(text, service_pb2.ModelInferRequest(model_name=model, id="i"))


def test_server_metadata_names_the_extensions(server):
    metadata = server.request("GET", "/v2").json()
    assert metadata["name"] == "triton"
    assert set(metadata["extensions"]) - {"trace"} == {
        *("classification", "sequence", "model_repository", "schedule_policy", "statistics"),
        *("model_repository(unload_dependents)", "model_configuration", "binary_tensor_data"),
        *("system_shared_memory", "cuda_shared_memory", "parameters", "logging"),
    }


def test_model_metadata_shows_the_batch_and_the_outer_shapes(server):
    assert server.request("GET", "/v2/models/shaped").json() == {
        "name": "shaped",
        "versions": ["1"],
        "platform": "python",
        "inputs": [
            {"name": "X", "datatype": "INT32", "shape": [-1, 4]},
            {"name": "SCALAR", "datatype": "INT32", "shape": [-1, 1]},
        ],
        "outputs": [
            {"name": "Y", "datatype": "INT32", "shape": [-1, 1, 4]},
            {"name": "REPORT", "datatype": "BYTES", "shape": [-1, 1]},
        ],
    }
    metadata = server.client("grpc").get_model_metadata
    assert (metadata("versioned").versions, metadata("versioned", "2").versions) == (
        ["2", "10"],
        ["2"],
    )
    assert metadata("pipeline").platform == "ensemble"


def test_a_config_is_served_with_its_defaults(server):
    config = server.request("GET", "/v2/models/direct/config").json()
    assert config["sequence_batching"]["max_sequence_idle_microseconds"] == 600_000_000
    assert (config["backend"], config["default_model_filename"]) == ("python", "model.py")
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    assert (config["input"][0]["dims"], config["input"][0]["format"]) == ([-1], "FORMAT_NONE")
    [group] = server.client("grpc").get_model_config("direct").config.instance_group
    assert (group.name, group.kind, group.count) == ("direct", group.KIND_CPU, 1)


def test_a_json_response_has_these_fields_and_no_others(server):
    expected = {"id": "a", "model_name": "mirror", "model_version": "1", "outputs": [Y]}
    assert server.request(*infer(id="a")).json() == expected


def test_classes_of_integers_have_no_decimals(server):
    reply = server.request(*infer(outputs=[{"name": "Y", "parameters": {"classification": 3}}]))
    assert reply.json()["outputs"] == [Y | {"datatype": "BYTES", "data": ["6:1", "2:0"]}]


def test_a_raw_request_gets_a_binary_response(server):
    raw = {"Inference-Header-Content-Length": "0"}
    reply = server.request("POST", "/v2/models/versioned/infer", np.int32([1, 5]).tobytes(), raw)
    size = int(reply.headers["Inference-Header-Content-Length"])
    head = json.loads(reply.body[:size])
    assert (head["model_version"], head["outputs"][0]["shape"]) == ("10", [2])
    assert reply.body[size:].startswith(np.int32([2, 6]).tobytes())


def test_generate_flattens_both_ways(server):
    body = {"X": 1, "id": "a", "k": 2, "parameters": {"z": True}}
    answer = server.request("POST", "/v2/models/mirror/generate", body).json()
    assert json.loads(answer.pop("REPORT"))["parameters"] == {"id": "a", "k": 2, "z": True}
    assert answer == {"id": "a", "model_name": "mirror", "model_version": "1", "Y": 2}
    reply = server.request("POST", "/v2/models/streamer/generate_stream", {"CASE": "final_alone"})
    assert [event["Y"] for event in reply.events()] == [0, 1, 2]


def test_an_output_in_a_region_is_only_described(server, stub, memory):
    reply = server.request(*infer(outputs=[{"name": "Y", "parameters": place(64, 32)}]))
    assert reply.json()["outputs"] == [{"name": "Y", "datatype": "INT32", "shape": [2]}]
    assert os.pread(memory.fd, 8, 64) == np.int32([2, 6]).tobytes()
    status = [{"name": "r", "key": memory.name, "offset": 0, "byte_size": 128}]
    assert server.request("GET", f"{REGIONS}/status").json() == status
    request = rpc(more='outputs { name: "Y" }')
    request.outputs[0].parameters["shared_memory_region"].string_param = "r"
    request.outputs[0].parameters["shared_memory_byte_size"].int64_param = 8
    assert stub.ModelInfer(request).raw_output_contents == [b""]


@pytest.mark.parametrize(
    ("sent", "status", "phrase"),
    [
        (("GET", "/nothing"), 404, "Not Found"),
        (("GET", "/v2/models/mirror/infer"), 405, "Method Not Allowed"),
        (
            ("GET", "/v2/models/ghost/config"),
            404,
            "Request for unknown model: 'ghost' is not found",
        ),
        (("GET", "/v2/models/versioned/versions/9"), 404, "'versioned' version 9 is not found"),
        (("GET", "/v2/models/ghost/ready"), 400, "Model version not ready"),
        (("GET", "/v2/models/ghost/stats"), 400, "requested model 'ghost' is not available"),
        (("GET", "/v2/models/mirror/versions/9/stats"), 400, "model version is not available for"),
        (("GET", f"{REGIONS}/region/q/status"), 404, "Unable to find system shared memory region"),
        (("POST", "/v2/logging", {"log_file": "x"}), 501, "can not be updated"),
        (("POST", "/v2/models/mirror/generate_stream", {}), 400, "missing required input(s) ['X']"),
        (infer("ghost"), 404, "Request for unknown model: 'ghost' is not found"),
        (infer("streamer"), 501, "HTTP end point doesn't support models with decoupled"),
        (infer(parameters={"fail_in": "mirror"}), 501, "told to fail"),
        (infer(parameters={"triton_x": 1}), 400, "starting with 'triton_' are reserved"),
        (infer(parameters={"a": [1]}), 400, "parameter 'a' has invalid type"),
        (infer(outputs=[{"name": "Q"}]), 400, "unexpected inference output 'Q'"),
        (infer(inputs=[X | {"datatype": "INT64"}]), 400, "data-type is 'INT64', but model"),
        (infer("direct", inputs=[X | {"shape": [1, 2]}]), 400, "non-empty correlation ID"),
        (infer(inputs=x_at(region="q")), 404, "Unable to find shared memory region: 'q'"),
        (infer(inputs=x_at(offset=200)), 400, "Invalid offset for shared memory region: 'r'"),
        (infer(inputs=x_at(offset=124)), 400, "Invalid offset + byte size for shared memory"),
        (infer(inputs=x_at(size=12)), 400, "for input 'X' for model 'mirror'. Expected 8, got 12"),
        (
            infer(outputs=[{"name": "Y", "parameters": place(size=4)}]),
            None,
            "for output 'Y' (4 bytes) should be at least 8 bytes to hold the results",
        ),
        (
            ("POST", "/v2/models/mirror/infer", b"{"),
            None,
            "failed to parse the request JSON buffer",
        ),
        (
            ("POST", "/v2/repository/models/ghost/load"),
            None,
            "failed to load 'ghost', failed to poll",
        ),
        (
            ("POST", f"{REGIONS}/region/s/register", {"key": "/pb-test-absent", "byte_size": 1}),
            None,
            "Unable to open shared memory region: '/pb-test-absent'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_http_errors_have_these_statuses_and_phrases(server, memory, sent, status, phrase):
    reply = server.request(*sent)
    assert phrase in reply.error
    assert reply.status == (status or (500 if server.is_triton else 400))


@pytest.mark.parametrize(
    ("message", "code", "phrase"),
    [
        (rpc("ghost"), "NOT_FOUND", "Request for unknown model: 'ghost' is not found"),
        (rpc("streamer"), "UNIMPLEMENTED", "ModelInfer RPC doesn't support models with decoupled"),
        (rpc(shape=3), "INVALID_ARGUMENT", "input byte size mismatch for input 'X' for model"),
        (rpc(shape=[1, 2]), "INVALID_ARGUMENT", "[request id: i] unexpected shape for input 'X'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_grpc_errors_have_these_codes_and_phrases(stub, message, code, phrase):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(message)
    assert (caught.value.code().name, phrase in caught.value.details()) == (code, True)


def test_an_error_on_a_stream_names_its_request_and_the_stream_goes_on(stub):
    failed, answered = stub.ModelStreamInfer(iter([rpc("ghost"), rpc()]))
    assert ("unknown model" in failed.error_message, failed.infer_response.id) == (True, "i")
    assert answered.infer_response.parameters["triton_final_response"].bool_param


def test_a_loaded_model_is_counted_and_an_unloaded_one_is_still_listed(server):
    def listed():
        rows = server.request("POST", "/v2/repository/index").json()
        return next(row for row in rows if row["name"] == "queued")

    def numbers():
        return server.request("GET", "/v2/models/queued/stats").json()["model_stats"][0]

    assert listed() == {"name": "queued"}
    client = server.client("grpc")
    client.load_model("queued")
    assert listed() == {"name": "queued", "version": "1", "state": "READY"}
    assert numbers()["last_inference"] == 0
    for _ in range(3):
        client.infer("queued", tensors("grpc", {"X": np.int32([[1]])}))
    wait_until(lambda: numbers()["execution_count"] == numbers()["inference_count"] == 3)
    assert {name: each["count"] for name, each in numbers()["inference_stats"].items()} == {
        **dict.fromkeys(
            ("success", "queue", "compute_input", "compute_infer", "compute_output"), 3
        ),
        **dict.fromkeys(("fail", "cache_hit", "cache_miss"), 0),
    }
    [batch] = client.get_inference_statistics("queued").model_stats[0].batch_stats
    assert (batch.batch_size, batch.compute_infer.count) == (1, 3)
    assert batch.compute_infer.ns > 0
    for name in ("request_success", "count", "exec_count"):
        assert server.metric(f'nv_inference_{name}{{model="queued",version="1"}}') == 3
    failures = 'nv_inference_request_failure{model="queued",reason="CANCELED",version="1"}'
    assert server.metric(failures) == 0
    client.unload_model("queued")
    gone = {"name": "queued", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    wait_until(lambda: listed() == gone)
