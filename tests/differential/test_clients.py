"""Every method of tritonclient's four clients gives the same result on both servers."""

import asyncio
import base64
import inspect
import json
import os
import queue
import re
import shutil
import uuid
from importlib import import_module
from pathlib import Path

import numpy as np
import posix_ipc
import pytest
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from tritonclient.utils import InferenceServerException

from differential import servers
from differential.helpers import stream_case, wait_until, x
from serving import PATIENCE, tensors

FLAVOURS = ("http", "http.aio", "grpc", "grpc.aio")
MODELS = Path(__file__).parent / "models"


@pytest.fixture(scope="module", params=servers.KINDS)
def server(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp(request.param) / "models"
    for name in ("mirror", "streamer"):
        shutil.copytree(MODELS / name, repository / name)
    flags = [f"--{protocol}-header-forward-pattern=^x-user$" for protocol in ("http", "grpc")]
    with servers.start(request.param, repository, "--load-model=*", *flags) as started:
        yield started


@pytest.fixture(params=FLAVOURS)
def client(request, server):
    client = Client(server, request.param)
    try:
        yield client
    finally:
        client.close()
        client.loop.close()


class Client:
    """Any flavour behind blocking calls. A protobuf message comes back as a dict."""

    def __init__(self, server, flavour):
        self.flavour, self.protocol = flavour, flavour.removesuffix(".aio")
        self.module = import_module(f"tritonclient.{flavour}")
        self.loop = asyncio.new_event_loop()

        async def connect():  # an asyncio client belongs to the loop that it is made on
            return self.module.InferenceServerClient(getattr(server, self.protocol))

        self.stock = self.loop.run_until_complete(connect())

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self.stock, name)(*arguments, **options)
            if inspect.isawaitable(result):
                result = self.loop.run_until_complete(result)
            if isinstance(result, Message):
                return MessageToDict(result, preserving_proto_field_name=True)
            return result

        return call

    def inputs(self, arrays):
        return tensors(self.protocol, arrays)

    def unwrap(self, reply, field):
        """gRPC puts in a field what HTTP has at the top."""
        return reply if self.protocol == "http" else reply.get(field, {})


def refused(phrase):
    return pytest.raises(InferenceServerException, match=re.escape(phrase))


def report(result):
    return json.loads(result.as_numpy("REPORT")[0])


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_this_file_calls_every_method(flavour):
    stock = import_module(f"tritonclient.{flavour}").InferenceServerClient
    public = {name for name, _ in inspect.getmembers(stock, callable) if name[0] != "_"}
    assert public - set(re.findall(r"client\.(\w+)\(", Path(__file__).read_text())) == set()


def test_health(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("mirror") and client.is_model_ready("mirror", "1")
    assert not client.is_model_ready("mirror", "2") and not client.is_model_ready("ghost")


def test_metadata_and_configs(client):
    assert client.get_server_metadata()["name"] == "triton"
    metadata = client.get_model_metadata("mirror", "1")
    assert [(each["name"], each["datatype"]) for each in metadata["outputs"]] == [
        ("Y", "INT32"),
        ("REPORT", "BYTES"),
    ]
    config = client.unwrap(client.get_model_config("streamer"), "config")
    assert config["model_transaction_policy"] == {"decoupled": True}
    for ask in (client.get_model_metadata, client.get_model_config):
        with refused("Request for unknown model: 'ghost' is not found"):
            ask("ghost")


def test_statistics(client):
    def count():
        [numbers] = client.get_inference_statistics("mirror", "1")["model_stats"]
        return int(numbers.get("inference_count", 0))

    before = count()
    client.infer("mirror", client.inputs(x([1])))
    wait_until(lambda: count() > before)
    assert "streamer" in [each["name"] for each in client.get_inference_statistics()["model_stats"]]
    with refused("requested model 'ghost' is not available"):
        client.get_inference_statistics("ghost")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_infer(client, compression):
    ways = ("request_", "response_") if client.protocol == "http" else ("",)
    options = {f"{way}compression_algorithm": compression for way in ways}
    options |= {"request_id": "r", "timeout": 10**8, "parameters": {"a": 1, "b": "é", "c": True}}
    result = client.infer("mirror", client.inputs(x([1, 5])), "1", **options)
    assert result.as_numpy("Y").tolist() == [2, 6]
    assert (report(result)["id"], report(result)["parameters"]) == ("r", options["parameters"])
    with refused("told to fail"):
        client.infer("mirror", client.inputs(x([1])), parameters={"fail_in": "mirror"})
    with refused("unexpected shape for input 'X'"):
        client.infer("mirror", client.inputs(x([[1]])), **options)


def test_infer_with_classes(client):
    outputs = [client.module.InferRequestedOutput("Y", class_count=1)]
    result = client.infer("mirror", client.inputs(x([1, 5])), outputs=outputs)
    assert result.as_numpy("Y").tolist() == [b"6:1"]


def test_a_plugin_adds_a_header(client):
    class User(client.module.InferenceServerClientPlugin):
        def __call__(self, request):
            request.headers["x-user"] = "ada"

    client.register_plugin(User())
    assert isinstance(client.plugin(), User)
    assert report(client.infer("mirror", client.inputs(x([1]))))["parameters"] == {"x-user": "ada"}
    client.unregister_plugin()
    assert report(client.infer("mirror", client.inputs(x([1]))))["parameters"] == {}


@pytest.mark.parametrize("client", ["http", "http.aio"], indirect=True)
def test_bodies_made_and_read_by_hand(server, client):
    body, size = client.generate_request_body(client.inputs(x([1, 5])))
    header = "Inference-Header-Content-Length"
    reply = server.request("POST", "/v2/models/mirror/infer", body, {header: size})
    result = client.parse_response_body(reply.body, header_length=int(reply.headers[header]))
    assert result.as_numpy("Y").tolist() == [2, 6]


@pytest.mark.parametrize("client", ["http", "grpc"], indirect=True)
def test_async_infer(client):
    if client.protocol == "http":
        result = client.async_infer("mirror", client.inputs(x([1, 5]))).get_result()
    else:
        events = queue.SimpleQueue()
        client.async_infer(
            "mirror", client.inputs(x([1, 5])), lambda result, error: events.put(error or result)
        )
        result = events.get(timeout=PATIENCE)
    assert result.as_numpy("Y").tolist() == [2, 6]


@pytest.mark.parametrize("client", ["grpc", "grpc.aio"], indirect=True)
def test_a_stream(client):
    request = {"model_name": "streamer", "inputs": client.inputs(stream_case("final_alone"))}

    async def requests():
        yield request

    async def gather():
        return [error or result async for result, error in client.stream_infer(requests())]

    if client.flavour == "grpc.aio":
        results = client.loop.run_until_complete(gather())
    else:
        results = []
        client.start_stream(lambda result, error: results.append(error or result))
        client.async_stream_infer(**request)
        client.stop_stream()
    assert [result.as_numpy("Y").tolist() for result in results] == [[0], [1], [2]]


def test_load_and_unload(client):
    name = f"sent_by_{client.flavour}"

    def state():
        rows = client.unwrap(client.get_model_repository_index(), "models")
        return {row["name"]: row.get("state") for row in rows}

    config = client.unwrap(client.get_model_config("mirror"), "config")
    config = {key: config[key] for key in ("backend", "input", "output")}
    files = {"file:1/model.py": (MODELS / "mirror/1/model.py").read_bytes()}
    client.load_model(name, config=json.dumps(config), files=files)
    assert client.infer(name, client.inputs(x([1]))).as_numpy("Y").tolist() == [2]
    assert state()["mirror"] == "READY"
    client.unload_model(name, unload_dependents=True)
    assert not client.is_model_ready(name)
    with refused("failed to load 'ghost'"):
        client.load_model("ghost")


def test_system_shared_memory(client):
    def regions():
        status = client.unwrap(client.get_system_shared_memory_status(), "regions")
        rows = status if client.protocol == "http" else status.values()
        return [(row["name"], int(row["byte_size"])) for row in rows]

    memory = posix_ipc.SharedMemory(f"/pb-test-{uuid.uuid4().hex}", posix_ipc.O_CREX, size=16)
    try:
        os.pwrite(memory.fd, np.int32([1, 5]).tobytes(), 0)
        client.register_system_shared_memory("r", memory.name, 16)
        assert regions() == [("r", 16)]
        given = client.module.InferInput("X", [2], "INT32")
        wanted = client.module.InferRequestedOutput("Y")
        given.set_shared_memory("r", 8)
        wanted.set_shared_memory("r", 8, 8)
        client.infer("mirror", [given], outputs=[wanted])
        assert os.pread(memory.fd, 8, 8) == np.int32([2, 6]).tobytes()
        with refused("already in manager"):
            client.register_system_shared_memory("r", memory.name, 16)
    finally:
        memory.close_fd()
        memory.unlink()
        client.unregister_system_shared_memory("r")
    assert regions() == []
    with refused("Unable to find system shared memory region: 'r'"):
        client.get_system_shared_memory_status("r")


def test_cuda_shared_memory_with_a_handle_that_is_not_one(client):
    with pytest.raises(InferenceServerException, match=r"(?i)cuda|gpu|failed to register"):
        client.register_cuda_shared_memory("g", base64.b64encode(bytes(64)), 0, 8)
    assert not client.unwrap(client.get_cuda_shared_memory_status(), "regions")
    client.unregister_cuda_shared_memory()


def test_log_settings(client):
    def info(reply):
        value = client.unwrap(reply, "settings")["log_info"]
        return value if client.protocol == "http" else value["bool_param"]

    try:
        assert info(client.update_log_settings({"log_info": False})) is False
        assert info(client.get_log_settings()) is False
    finally:
        client.update_log_settings({"log_info": True})
    assert info(client.get_log_settings()) is True


def test_a_models_trace_settings_can_be_changed_and_dropped(client):
    def rate(settings):
        found = client.unwrap(settings, "settings")["trace_rate"]
        return found if isinstance(found, str) else found["value"][0]

    assert rate(client.update_trace_settings("mirror", {"trace_rate": "5"})) == "5"
    assert rate(client.get_trace_settings("mirror")) == "5"
    assert rate(client.get_trace_settings()) == "1000"
    assert rate(client.update_trace_settings("mirror", {"trace_rate": None})) == "1000"
    with refused("unknown model"):
        client.get_trace_settings("absent")
