"""A client gets a share of the server's memory and descriptors, and not the whole."""

import gzip
import json
import resource
import socket
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPResponse

import ngh2
import numpy as np
import pytest

from grpc_clients import INFER, Bare
from server import models
from serving import PATIENCE, Server, make_certificate, serve_after, tensors
from support import wait_until

MIB = 1 << 20
ARENA = 64 * MIB
ASKS_FOR_BINARY = b'{"inputs":[],"parameters":{"binary_data_output":true}}'


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("crowded")
    models.write_echo(root)
    models.write_large(root)
    return root


@pytest.fixture(scope="module")
def server(root):
    impatient = "from pb_runtime.server import crowding; crowding.STALL_SECONDS = 1"
    flags = f"--arena-limit={ARENA}", f"--http-max-decoded-size={MIB}"
    with Server(root, *flags, command=serve_after(impatient)) as started:
        yield started
        assert "internal error" not in started.log()


def connect(server):
    host, port = server.http.split(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def post(server, model, size, first, headers=""):
    wire = connect(server)
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nContent-Length: {size}\r\n{headers}\r\n"
    wire.sendall(head.encode() + first)
    return wire


def upload(server, size, sent):
    return post(server, "echo", size, bytes(sent), "Inference-Header-Content-Length: 0\r\n")


def reply(wire):
    with closing(HTTPResponse(wire)) as response:
        response.begin()
        return response.status, response.read()


def echoes(server, size):
    array = np.arange(size // 4, dtype=np.float32)
    result = server.client("http").infer("echo", tensors("http", {"IN": array}))
    return np.array_equal(result.as_numpy("OUT"), array)


def dropped(server, reason):
    return server.metric(f'pb_connections_dropped{{reason="{reason}"}}')


def test_a_size_that_is_only_declared_takes_no_memory(server):
    with upload(server, 56 * MIB, 200) as wire:
        assert echoes(server, 16 * MIB)
        wire.sendall(bytes(56 * MIB - 200 - 1))
        wait_until(lambda: server.metric("pb_arena_used_bytes") >= 56 * MIB)
    wait_until(lambda: server.metric("pb_arena_used_bytes") < MIB)


def test_a_tensor_that_can_never_fit_is_refused_before_it_is_sent(server):
    with upload(server, 2 * ARENA, 200) as wire:
        status, body = reply(wire)
    assert status == 503 and b"arena_limit" in body


def test_an_upload_that_has_stalled_gives_way_when_the_arena_is_short(server):
    before = dropped(server, "stalled")
    with upload(server, 56 * MIB, 30 * MIB):
        wait_until(lambda: dropped(server, "stalled") == before + 1)
        assert echoes(server, 16 * MIB)


def test_an_unread_reply_stays_until_the_arena_is_short(server):
    before, size = dropped(server, "stalled"), len(ASKS_FOR_BINARY)
    with post(server, "large", size, ASKS_FOR_BINARY) as first, connect(server) as idle:
        with pytest.raises(AssertionError):
            wait_until(lambda: dropped(server, "stalled") > before, 3)
        with post(server, "large", size, ASKS_FOR_BINARY) as second:
            wait_until(lambda: dropped(server, "stalled") == before + 1)
            assert reply(second)[1].endswith(b"\1" * 20 * MIB)
        assert len(first.makefile("rb").read()) < 20 * MIB
        idle.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
        assert reply(idle)[0] == 200


@pytest.mark.parametrize(
    ("route", "header", "data", "status", "flag"),
    [
        ("generate", "", bytes(2 * MIB), 413, b"--http-max-decoded-size"),
        ("infer", "", bytes(2 * MIB), 413, b"--http-max-decoded-size"),
        ("infer", "Content-Encoding: gzip\r\n", gzip.compress(bytes(2 * MIB)), 413, b"-decoded-"),
        ("infer", "Inference-Header-Content-Length: 0\r\n", bytes(ARENA + 1), 503, b"arena_limit"),
    ],
    ids=["generate", "JSON", "compressed", "binary"],
)
def test_a_chunked_body_is_refused_before_it_ends(server, route, header, data, status, flag):
    head = f"POST /v2/models/echo/{route} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n{header}\r\n"
    with connect(server) as wire:
        wire.sendall(b"%b%x\r\n%b\r\n" % (head.encode(), len(data), data))
        got, body = reply(wire)
    assert got == status and flag in body


def test_a_chunked_tensor_may_be_larger_than_json_may(server):
    array = np.arange(2 * MIB, dtype=np.float32)
    entry = {"name": "IN", "datatype": "FP32", "shape": [len(array)]}
    entry["parameters"] = {"binary_data_size": array.nbytes}
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    parts = iter([head[:9], head[9:], *map(bytes, np.split(array, 64))])
    headers = {"Inference-Header-Content-Length": len(head)}
    assert server.request("POST", "/v2/models/echo/infer", parts, headers).body.endswith(
        bytes(array)
    )


def limited(soft, hard):
    return serve_after(f"import resource as r; r.setrlimit(r.RLIMIT_NOFILE, ({soft}, {hard}))")


def test_idle_connections_give_way_when_descriptors_are_short(root):
    with Server(root, command=limited(128, 256)) as server, ExitStack() as opened:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (256, 256)

        def probe():
            wire = opened.enter_context(connect(server))
            wire.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
            status, body = reply(wire)  # none is reset, though all came within the same second
            assert status == 200 or b"ulimit -n" in body
            time.sleep(0 if status == 200 else 0.2)
            return status == 200

        for _ in range(400):
            wait_until(probe)
        assert echoes(server, 16 * MIB)  # which needs descriptors for the arena
        assert dropped(server, "descriptors") > 400 - 256


def test_busy_connections_leave_descriptors_for_the_server(root):
    with Server(root, command=limited(256, 256)) as server, ExitStack() as opened:
        client = opened.enter_context(server.new_client("grpc"))
        assert client.is_server_live()
        for _ in range(256):
            wire = opened.enter_context(post(server, "echo", 9, b"", "Expect: 100-continue\r\n"))
            if not (answer := wire.recv(4096)).startswith(b"HTTP/1.1 100"):
                break
        assert answer.startswith(b"HTTP/1.1 503") and b"ulimit -n" in answer
        assert server.request("GET", "/v2/health/live").status == 200
        array = np.ones(4 * MIB, np.float32)
        assert client.infer("echo", tensors("grpc", {"IN": array})).as_numpy("OUT").all()


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "tls"])
def test_silent_grpc_connections_give_way_too(root, tmp_path, is_encrypted):
    key, certificate = make_certificate(tmp_path)
    flags = ["--grpc-use-ssl=1", f"--grpc-server-key={key}", f"--grpc-server-cert={certificate}"]
    flags = flags if is_encrypted else []
    with Server(root, *flags, command=limited(256, 256)) as server, ExitStack() as opened:
        for _ in range(400):
            opened.enter_context(socket.create_connection(server.grpc.split(":"), PATIENCE))
        wait_until(lambda: (dropped(server, "descriptors") or 0) > 400 - 256)
        wait_until(lambda: server.request("GET", "/v2/health/live").status == 200)
        assert server.descriptors() < 256 - 16


def test_clients_that_come_and_go_while_memory_is_short_do_not_end_the_server(server):
    deadline = time.monotonic() + 4
    with upload(server, 40 * MIB, 20 * MIB) as slow:
        while time.monotonic() < deadline:
            with ExitStack() as opened:
                for _ in range(100):
                    slow.send(b"\0")
                    wire = opened.enter_context(connect(server))
                    wire.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
                    assert reply(wire)[0] == 200


def test_a_pipelined_request_waits_until_the_reply_before_it_is_read(server):
    def answered():
        return server.metric('nv_inference_count{model="large",version="1"}')

    before = answered()
    head = b"POST /v2/models/large/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n"
    with connect(server) as wire:
        wire.sendall((head % len(ASKS_FOR_BINARY) + ASKS_FOR_BINARY) * 2)
        wait_until(lambda: answered() > before)
        assert echoes(server, 16 * MIB) and answered() == before + 1
        wait_until(lambda: wire.recv(MIB) and answered() == before + 2)


def test_silent_grpc_calls_give_way_when_descriptors_are_short(root):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    setup = f"{limit}; from pb_runtime.server import crowding; crowding.STALL_SECONDS = 1"
    with Server(root, command=serve_after(setup)) as server, ExitStack() as opened:
        for _ in range(230):
            with suppress(OSError, ngh2.NGH2Error):  # the last ones are turned away
                opened.enter_context(Bare(server.grpc)).start(INFER, end=False)
        wait_until(lambda: server.request("GET", "/v2").status == 200)
