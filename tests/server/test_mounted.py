"""`create_app`, inside someone else's application."""

import asyncio
import socket
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import fastapi
import numpy as np
import pytest
import tritonclient.http as http
import uvicorn
from fastapi.middleware.gzip import GZipMiddleware

from pb_runtime import Runtime, connect, log
from pb_runtime.server import create_app
from pb_runtime.server.core import Core
from pb_runtime.server.http.asgi import HttpApp
from pb_runtime.server.settings import Settings
from server import models
from serving import PATIENCE, refused, tensors
from support import wait_until

COUNT = 'input { name: "N" data_type: TYPE_INT32 dims: 1 }'


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield address
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module", params=["embedded", "connected"])
def runtime(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("mounted")
    models.write_echo(root)
    models.write_total(root)
    with Runtime(root, listen=root / "s") as host, connect(root / "s") as connection:
        host.add("count", lambda N: (yield from ({"Y": n} for n in range(N.item()))), config=COUNT)
        yield host if request.param == "embedded" else connection


@pytest.fixture(scope="module")
def address(runtime):
    app = fastapi.FastAPI()
    app.add_middleware(GZipMiddleware)
    app.mount("/plain", create_app(runtime))
    app.mount("/open", create_app(runtime, allow_client_shm=True, allow_model_control=True))
    app.mount("/replica", HttpApp(Core(runtime._engine, Settings(no_sequences="two replicas"))))
    with serving(app) as started:
        yield started


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_stock_client_works_under_a_prefix(address, compression):
    values = np.arange(100_000, dtype="f4")
    with http.InferenceServerClient(f"{address}/plain") as client:
        assert client.is_server_ready()
        inputs = tensors("http", {"IN": values})
        result = client.infer("echo", inputs, response_compression_algorithm=compression)
    assert np.array_equal(result.as_numpy("OUT"), values)


def test_the_app_also_runs_alone(runtime):
    with serving(create_app(runtime)) as address, http.InferenceServerClient(address) as client:
        assert client.get_model_metadata("echo")["versions"] == ["1"]


def test_what_reaches_into_the_host_is_off_unless_asked_for(address, shared):
    memory = shared(8)
    with http.InferenceServerClient(f"{address}/plain") as client:
        with refused("allow_client_shm=True"):
            memory.register(client)
        with refused("allow_model_control=True"):
            client.unload_model("echo")
        with refused("logging belongs to the application"):
            client.update_log_settings({"log_error": False})
    with http.InferenceServerClient(f"{address}/open") as client:
        memory.register(client)
        client.load_model("echo")
        assert client.get_system_shared_memory_status()[0]["key"] == memory.key


def test_sequences_can_be_refused_with_a_reason(address):
    inputs = tensors("http", dict.fromkeys("ABC", np.ones((1, 4), np.int64)))
    with http.InferenceServerClient(f"{address}/replica") as client:
        with refused("two replicas"):
            client.infer("total", inputs, sequence_id=1, sequence_start=True)
        assert client.infer("echo", tensors("http", {"IN": np.float32([1])})).as_numpy("OUT") == [1]


@pytest.mark.parametrize("sent", [8, 4 << 20])
def test_an_upload_that_stalls_loses_its_block(address, runtime, monkeypatch, sent):
    monkeypatch.setattr("pb_runtime.server.http.body._STALL_SECONDS", 1)
    with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
        headers = {"Content-Length": 8 << 20, "Inference-Header-Content-Length": 0}
        connection.request("POST", "/plain/v2/models/echo/infer", bytes(sent), headers)
        assert b"stopped coming" in connection.getresponse().read()
        wait_until(lambda: runtime.status()["arena"]["used"] < 1 << 20)


def ask(address, method, path, body=None):
    with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_an_added_generator_streams_and_is_refused_a_single_answer(address):
    status, body = ask(address, "POST", "/plain/v2/models/count/generate_stream", '{"N": 3}')
    assert (status, body.count("data: ")) == (200, 3)
    status, body = ask(address, "POST", "/plain/v2/models/count/infer", '{"inputs": []}')
    assert status == 501 and "use generate_stream" in body


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "/v2/models/echo/config", '"backend":"python"'),
        ("GET", "/v2/models/echo/stats", '"inference_count"'),
        ("POST", "/v2/repository/index", '"name":"count"'),
        ("GET", "/metrics", 'nv_inference_count{model="echo"'),
    ],
)
def test_the_app_describes_the_hosts_models(runtime, method, path, expected):
    with serving(create_app(runtime, metrics=True)) as address:
        status, body = ask(address, method, path)
    assert status == 200 and expected in body


@pytest.mark.parametrize(("failure", "is_logged"), [(OSError, False), (RuntimeError, True)])
def test_a_reply_that_cannot_be_sent_is_not_followed_by_another(
    runtime, caplog, failure, is_logged
):
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message["type"])
        raise failure("closed")

    scope = {"type": "http", "method": "GET", "path": "/v2", "headers": []}
    asyncio.run(create_app(runtime)(scope, receive, send))
    assert sent == ["http.response.start"]
    log.catch_up(None, PATIENCE)
    assert ("internal error" in caplog.text) == is_logged
