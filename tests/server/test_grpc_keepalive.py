"""Pings both ways, and a connection's age."""

import time
from contextlib import ExitStack

import grpc
import ngh2
import pytest

from grpc_clients import INFER, LIVE, STREAM, Bare, call, connect, framed, request
from server import models
from serving import Server

OK = grpc.StatusCode.OK


@pytest.fixture
def serve(tmp_path):
    models.write_echo(tmp_path / "models")
    models.write_held(tmp_path / "models")
    with ExitStack() as servers:
        yield lambda *flags: servers.enter_context(Server(tmp_path / "models", *flags))


def ping(bare, times):
    for _ in range(times):
        answered = len(bare.seen(ngh2.PingAcknowledged))
        bare.h2.ping()
        bare.read_until(lambda had=answered: len(bare.seen(ngh2.PingAcknowledged)) > had)


def hear_out(bare):
    """Until the server hangs up, without a word to it."""
    while bare.socket.recv(1 << 16):
        pass


def test_a_client_that_answers_pings_stays_and_a_dead_one_is_dropped(serve):
    server = serve("--grpc-keepalive-time=50", "--grpc-keepalive-timeout=1500")
    with Bare(server.grpc) as without_calls, Bare(server.grpc) as bare:
        bare.start(STREAM, end=False)
        bare.read_until(lambda: len(bare.seen(ngh2.PingReceived)) == 5)
        assert not bare.is_closed
        hear_out(bare)
        assert without_calls.answer(without_calls.start(LIVE, framed(b""))).status == OK
        assert not without_calls.seen(ngh2.PingReceived)


def test_pings_without_calls_can_be_permitted_both_ways(serve):
    flags = "--grpc-keepalive-permit-without-calls=true", "--grpc-keepalive-time=50"
    server = serve(*flags, "--grpc-http2-min-recv-ping-interval-without-data=0")
    with Bare(server.grpc) as bare:
        ping(bare, 10)
        bare.read_until(lambda: bare.seen(ngh2.PingReceived))
        assert not bare.is_closed


def test_too_many_pings_end_a_connection_unless_messages_move(server):
    with Bare(server.grpc) as bare:
        for _ in range(3):
            assert bare.answer(bare.start(LIVE, framed(b""))).status == OK
            ping(bare, 3)
        bare.h2.ping()
        bare.read_until(lambda: False)
    [goodbye] = bare.seen(ngh2.GoAwayReceived)
    assert (goodbye.error_code, goodbye.debug_data) == (11, b"too_many_pings")


def test_no_strikes_means_any_number_of_pings(serve):
    with Bare(serve("--grpc-http2-max-ping-strikes=0").grpc) as bare:
        ping(bare, 20)
        assert not bare.is_closed


def test_an_old_connection_finishes_its_calls_and_no_call_fails(serve, tmp_path):
    server = serve("--grpc-max-connection-age=150")
    with Bare(server.grpc) as bare:
        held = bare.start(INFER, framed(request("held", folder=tmp_path)))
        bare.read_until(lambda: len(bare.seen(ngh2.GoAwayReceived)) == 2)
        (tmp_path / "open").touch()
        assert bare.answer(held).status == OK
        hear_out(bare)
    with connect(server.grpc) as channel:
        end = time.monotonic() + 1.5
        while time.monotonic() < end:
            assert len(list(call(channel, INFER, [request()]))) == 1


def test_calls_that_are_on_their_way_when_a_connection_gets_old_are_served(serve):
    server = serve("--grpc-max-connection-age=150")
    with Bare(server.grpc) as bare:  # it reads nothing meanwhile, as if behind a slow link
        streams = [time.sleep(0.1) or bare.start(INFER, framed(request())) for _ in range(20)]
        assert {bare.answer(each).status for each in streams} == {OK}


def test_the_grace_of_an_old_connection_ends(serve):
    server = serve("--grpc-max-connection-age=500", "--grpc-max-connection-age-grace=200")
    with Bare(server.grpc) as bare:
        endless = bare.answer(bare.start(STREAM, end=False))
        assert bare.is_closed and b"grpc-status" not in endless.headers
