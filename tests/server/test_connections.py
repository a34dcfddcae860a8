"""HTTP/1.1 as clients speak it, byte for byte."""

import json
import re
import socket
import time
from contextlib import closing
from email.utils import parsedate_to_datetime

import pytest

from support import wait_until

BODY = b'{"inputs":[{"name":"x","datatype":"INT8","shape":[1],"data":[7]}]}'
INFER = b"POST /v2/models/anything/infer HTTP/1.1\r\n"
SIZED = b"Content-Length: %d\r\n\r\n" % len(BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
LAST = b"GET /v2/health/live HTTP/1.1\r\nConnection: close\r\n\r\n"


@pytest.fixture
def wire(server):
    with closing(server.connect()) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection.sock


def rest(wire):
    with wire.makefile("rb") as replies:
        return replies.read()


def statuses(replies):
    return list(map(int, re.findall(rb"HTTP/1.1 (\d+) ", replies)))


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ((INFER + SIZED + BODY) * 3 + LAST, [200] * 4),
        (INFER + SIZED + BODY + b"\r\n" + LAST, [200, 200]),
        (INFER + b"Connection: Upgrade\r\nUpgrade: h2c\r\n" + SIZED + BODY + LAST, [200, 200]),
        (INFER + CHUNKED + LAST, [200]),
        (INFER.replace(b"1.1", b"1.0") + SIZED + BODY + LAST, [200]),
        (b"GET /v2/%68ealth/live?a=b HTTP/1.1\r\n\r\n" + LAST, [200, 200]),
        (b"POST /no HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(LAST) + LAST * 2, [404, 200]),
        (b"POST /no HTTP/1.1\r\nExpect: 100-continue\r\n" + SIZED, [404]),
        (INFER + b"Content-Length: 1\r\n" + CHUNKED + LAST, [400]),
        (INFER + b"Content-Length: 1\r\n" + SIZED + BODY + LAST, [400]),
        (INFER + CHUNKED.replace(b"chunked", b"gzip, chunked") + LAST, [400]),
        (b"\r\n\r\n" + LAST, [200]),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", [400]),
        (b"\x16\x03\x01", [400]),
    ],
    ids=[
        *("pipelined", "stray-line", "upgrade", "after-chunks", "1.0", "escapes", "unread-body"),
        *("unwanted-body", "two-framings", "two-sizes", "coding", "blank-lines", "http2", "tls"),
    ],
)
def test_each_request_gets_one_reply_until_the_connection_must_close(wire, sent, expected):
    wire.sendall(sent)
    assert statuses(rest(wire)) == expected


@pytest.mark.parametrize("framed", [SIZED + BODY, CHUNKED], ids=["sized", "chunked"])
def test_a_request_may_come_a_byte_at_a_time(server, wire, framed):
    for byte in INFER + b"Connection: close\r\n" + framed:
        wire.sendall(bytes([byte]))
        assert server.request("GET", "/v2/health/live").status == 200  # so that it has been read
    assert json.loads(rest(wire).partition(b"\r\n\r\n")[2])["outputs"][0]["data"] == [7]


@pytest.mark.parametrize(
    "after", [b"\0", b"GET /v2 HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"]
)
def test_what_follows_a_chunked_body_does_not_cost_it_its_reply(wire, after):
    wire.sendall(INFER + CHUNKED + after)
    assert statuses(rest(wire)) == [200]


@pytest.mark.parametrize(
    ("start", "chunks", "status", "cause"),
    [
        (INFER, b"zz\r\n", 400, "chunk size"),
        (INFER, b"1\r\nabc\r\n" + bytes(4 << 20), 400, "after chunk data"),
        (INFER, b"0\r\nTrailer: " + b"a" * (4 << 20), 431, "exceed"),
        (b"POST /no HTTP/1.1\r\n", b"zz\r\n" + bytes(4 << 20), 404, "no endpoint"),
    ],
    ids=["size", "overlong", "endless-trailer", "already-answered"],
)
def test_a_malformed_chunk_gets_one_refusal_with_its_cause(wire, start, chunks, status, cause):
    wire.sendall(start + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + LAST)
    reply = rest(wire)
    assert statuses(reply) == [status]
    assert cause in json.loads(reply.partition(b"\r\n\r\n")[2])["error"]


def test_a_client_that_asks_is_told_to_send_its_body(wire):
    wire.sendall(INFER + b"Expect: 100-continue\r\n" + SIZED)
    assert statuses(wire.recv(100)) == [100]
    wire.sendall(BODY + LAST)
    assert statuses(rest(wire)) == [200, 200]


def test_a_client_that_asks_and_sends_anyway_gets_its_refusal(server):
    headers = {"Expect": "100-continue"}
    assert server.request("POST", "/v2/models/echo/infer", bytes(33 << 20), headers).status == 413


def test_a_reply_to_head_has_no_body(wire):
    wire.sendall(b"HEAD /v2 HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert rest(wire).endswith(b"\r\n\r\n")


@pytest.mark.parametrize("path", ["health/live", "health/ready", "models/echo/ready"])
def test_head_works_on_the_health_routes(server, path):
    assert (
        server.request("HEAD", f"/v2/{path}").status
        == server.request("GET", f"/v2/{path}").status
        != 405
    )


@pytest.mark.parametrize(
    ("port", "path", "allowed"),
    [
        ("http", "/v2/logging", "GET, POST"),
        ("http", "/v2/models/stats", "GET"),
        ("metrics", "/metrics", "GET"),
    ],
)
def test_a_wrong_method_is_told_the_right_ones(server, port, path, allowed):
    reply = server.request("PUT", path, port=port)
    assert (reply.status, reply.headers["Allow"]) == (405, allowed)


def test_each_reply_has_its_own_date(server):
    def date():
        return parsedate_to_datetime(server.request("GET", "/v2").headers["Date"]).timestamp()

    before, first, after = int(time.time()), date(), time.time()
    assert before <= first <= after
    wait_until(lambda: date() > first)
