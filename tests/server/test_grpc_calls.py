"""The life of a gRPC call, from its first byte to its end, as plain grpcio clients see it."""

import queue
import signal
import socket
from collections import Counter
from contextlib import contextmanager

import grpc
import pytest
from tritonclient.grpc import service_pb2

from grpc_clients import INFER, LIVE, STREAM, call, connect, request
from server import models
from serving import PATIENCE, Server
from support import wait_until

Status = grpc.StatusCode
either_method = pytest.mark.parametrize("method", [INFER, STREAM], ids=["unary", "stream"])


@contextmanager
def unfinished(channel, method, **options):
    """A call that has reached the server, and a function to send its requests, or None to end."""
    requests = queue.SimpleQueue()
    try:
        started = call(channel, method, iter(requests.get, None), **options)
        channel.unary_unary(LIVE)(b"", PATIENCE)
        yield started, requests.put
    finally:
        requests.put(None)


@pytest.fixture
def channel(server):
    with connect(server.grpc) as opened:
        opened.unary_unary(LIVE)(b"", PATIENCE)
        yield opened


@pytest.fixture
def own_repository(tmp_path):
    models.write_echo(tmp_path / "models")
    return tmp_path / "models"


@either_method
@pytest.mark.parametrize("leave", ["cancel", "disconnect"])
def test_leaving_cancels_the_request(channel, method, leave, tmp_path):
    held = call(channel, method, [request("held", folder=tmp_path)])
    wait_until((tmp_path / "reached").exists)
    held.cancel() if leave == "cancel" else channel.close()
    wait_until((tmp_path / "cancelled").exists)


@either_method
def test_a_deadline_frees_the_model_whenever_it_passes(channel, method, tmp_path):
    for seconds in (0.001, 0.01, 0.2):
        held = call(channel, method, [request("held", folder=tmp_path)], seconds)
        assert held.code() != Status.OK
    (free := tmp_path / "free").mkdir()
    (free / "open").touch()
    assert list(call(channel, method, [request("held", folder=free)]))


@pytest.mark.parametrize(
    ("method", "sizes", "status"),
    [
        (INFER, [], Status.INVALID_ARGUMENT),
        (STREAM, [], Status.OK),
        ("/no.Such/Method", [], Status.UNIMPLEMENTED),
        ("/no.Such/Method", [1 << 20], Status.UNIMPLEMENTED),
        (INFER, [33 << 20], Status.RESOURCE_EXHAUSTED),
        (STREAM, [33 << 20], Status.RESOURCE_EXHAUSTED),
    ],
)
def test_a_call_with_nothing_to_answer_gets_a_status(channel, method, sizes, status):
    assert call(channel, method, [request(size=size) for size in sizes]).code() == status


@either_method
@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_a_large_message_goes_both_ways_with_binary_metadata(channel, method, compression):
    options = {"compression": compression, "metadata": [("x-user-bin", b"\0\xff")]}
    (response,) = call(channel, method, [request(size=8 << 20)], **options)
    assert bytes(8 << 20) in response


def test_an_error_status_follows_a_response_that_is_half_written(channel):
    failing = service_pb2.ModelInferRequest(model_name="words")
    failing.inputs.add(name="TEXT", datatype="BYTES", shape=[1])
    failing.inputs[0].contents.bytes_contents.append(b"fail")
    with unfinished(channel, STREAM, metadata=[("triton_grpc_error", "true")]) as (stream, send):
        send(request(size=16 << 20))
        stream.initial_metadata()  # it comes with the response's first bytes
        send(failing.SerializeToString())
        assert list(call(channel, INFER, [request()]))
        assert len(next(stream)) > 16 << 20
        assert (stream.code(), stream.details()) == (Status.UNAVAILABLE, "lost for words")


def test_a_client_that_stops_reading_holds_up_nobody_and_leaves_nothing(own_repository):
    with Server(own_repository) as server, connect(server.grpc) as channel:
        idle = server.metric("pb_arena_used_bytes")
        unread = call(channel, STREAM, [request(size=8 << 20)] * 4)
        wait_until(lambda: server.metric('nv_inference_count{model="echo",version="1"}') == 4)
        assert list(call(channel, INFER, [request()]))
        unread.cancel()
        wait_until(lambda: server.metric("pb_arena_used_bytes") <= idle)


def test_a_burst_of_calls_is_served_in_full(server, channel):
    live = channel.unary_unary(LIVE)
    server.process.send_signal(signal.SIGSTOP)  # so that they all arrive at once
    try:
        calls = [live.future(b"", PATIENCE) for _ in range(5000)]
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert Counter(each.code() for each in calls) == {Status.OK: len(calls)}


def test_sigterm_waits_for_a_call_under_way_and_not_for_a_silent_connection(own_repository):
    """With this exit timeout, waiting for that connection outlasts the test."""
    with (
        Server(own_repository, "--exit-timeout-secs=3600") as server,
        socket.create_connection(server.grpc.split(":")),
        connect(server.grpc) as channel,
    ):
        assert list(call(channel, INFER, [request()]))
        with unfinished(channel, INFER) as (upload, send):
            server.process.terminate()
            wait_until(lambda: "stopping" in server.log())
            send(request(size=8 << 20))
            assert len(next(upload)) > 8 << 20
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log()


def test_a_call_that_never_sends_its_request_does_not_hold_up_the_exit(own_repository):
    with Server(own_repository, "--exit-timeout-secs=1") as server, connect(server.grpc) as channel:
        assert list(call(channel, INFER, [request()]))
        with unfinished(channel, INFER) as (stalled, _):
            assert server.stop() == 0
            assert stalled.code() != Status.OK
        assert "Traceback" not in server.log()
