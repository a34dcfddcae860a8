"""gRPC's framing, as a bare HTTP/2 client sees it: any cut, any damage, and each compression."""

import gzip
import random
import zlib
from http.client import HTTPException

import grpc
import ngh2
import pytest
from tritonclient.grpc import service_pb2

from grpc_clients import INFER, LIVE, STREAM, Bare, call, connect, framed, request
from server import models
from serving import Server
from support import wait_until

Status = grpc.StatusCode
GZIP = [("grpc-encoding", "gzip")]
TOO_LONG = b"\x3a\xff\xff\xff\x7f"  # the start of a raw input of 256 MiB
# Fields from some later schema: a number, a long tag, and a group with a field 7 inside it.
UNKNOWN = b"\x78\x96\x01" + b"\xa2\x06\x02hi" + b"\x53\x3a\x01x\x54" + b"\x5d1234" + b"\x6112345678"


@pytest.fixture
def bare(server):
    with Bare(server.grpc) as opened:
        yield opened


def tensors_request(contents, request_id="r"):
    message = service_pb2.ModelInferRequest(model_name="anything", raw_input_contents=contents)
    message.id = request_id
    for index, content in enumerate(contents):
        message.inputs.add(name=f"T{index}", datatype="UINT8", shape=[len(content)])
    return message.SerializeToString()


def messages_in(answer, kind=service_pb2.ModelInferResponse):
    data, found = bytes(answer.data), []
    while data:
        end = 5 + int.from_bytes(data[1:5], "big")
        found.append(kind.FromString(data[5:end]))
        data = data[end:]
    return found


@pytest.mark.parametrize("seed", range(12))
def test_requests_are_read_whole_wherever_their_frames_are_cut(bare, seed):
    chance = random.Random(seed)
    sizes = (0, 1, 127, 128, 16384, 16385, 70_000, 1_100_000)
    sent = [[chance.randbytes(n) for n in chance.choices(sizes, k=3)] for _ in range(3)]
    ids = ["", "é" * 100, "x" * 20_000]
    wire = b""
    for contents, request_id in zip(sent, ids, strict=True):
        message = UNKNOWN + tensors_request(contents, request_id) + UNKNOWN
        wire += framed(gzip.compress(message, 1), 1) if chance.random() < 0.4 else framed(message)
    stream = bare.start(STREAM, end=False, headers=GZIP)
    while wire:
        cut = chance.choice((1, 2, 3, 7, 30, 1500, 90_000))
        bare.send(stream, wire[:cut], end=cut >= len(wire))
        wire = wire[cut:]
        if chance.random() < 0.5:
            bare.settle()  # so that the server has to wait for the rest
    answer = bare.answer(stream)
    responses = messages_in(answer, service_pb2.ModelStreamInferResponse)
    assert answer.status == Status.OK
    assert [each.infer_response.id for each in responses] == ids
    assert [list(each.infer_response.raw_output_contents) for each in responses] == sent


@pytest.mark.parametrize("window", [1, 5, 70_000])
def test_a_reply_comes_whole_through_any_window(server, window):
    content = random.randbytes(30 * window)
    with Bare(server.grpc, window) as bare:
        answer = bare.answers[stream := bare.start(INFER, framed(tensors_request([content])))]
        granted = 0
        while not answer.is_over:
            bare.read_until(lambda had=granted: len(answer.data) > had or answer.is_over)
            bare.h2.acknowledge_received_data(len(answer.data) - granted, stream)
            granted = len(answer.data)
    assert messages_in(answer)[0].raw_output_contents == [content]


@pytest.mark.parametrize(
    ("data", "headers", "status", "phrase"),
    [
        (b"\0\0", [], Status.INVALID_ARGUMENT, "middle of a message"),
        (framed(request(), size=999), [], Status.INVALID_ARGUMENT, "middle of a message"),
        (framed(request()[:-1]), [], Status.INVALID_ARGUMENT, "not a ModelInferRequest"),
        (framed(TOO_LONG), [], Status.INVALID_ARGUMENT, "not a ModelInferRequest"),
        (framed(TOO_LONG + bytes(20_000)), [], Status.INVALID_ARGUMENT, "middle of a field"),
        (framed(b"\x1a\x01\xff"), [], Status.INVALID_ARGUMENT, "not a ModelInferRequest"),
        (framed(bytes(99)), [], Status.INVALID_ARGUMENT, "not a ModelInferRequest"),
        (framed(b"\x32\0" * 110_000), [], Status.INVALID_ARGUMENT, "more than 100000"),
        (framed(b"", size=33 << 20), [], Status.RESOURCE_EXHAUSTED, "--http-max-input-size"),
        (framed(b"x", 1), [], Status.INTERNAL, "no grpc-encoding"),
        (framed(b"x", 1), [("grpc-encoding", "zstd")], Status.UNIMPLEMENTED, "'zstd'"),
        (framed(b"not gzip", 1), GZIP, Status.INVALID_ARGUMENT, "not valid 'gzip'"),
        (framed(gzip.compress(request())[:-3], 1), GZIP, Status.INVALID_ARGUMENT, "cut short"),
        (framed(request()), [("grpc-timeout", "soon")], Status.INVALID_ARGUMENT, "grpc-timeout"),
        (framed(request()), [("x-big", "x" * 17_000)], Status.RESOURCE_EXHAUSTED, "metadata"),
        (framed(request("no 100% such\r\né")), [], Status.NOT_FOUND, "no 100% such\r\né"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_gets_its_cause_and_the_connection_goes_on(bare, data, headers, status, phrase):
    answer = bare.answer(bare.start(INFER, data, headers=headers))
    assert answer.status == status and phrase in answer.details
    assert bare.answer(bare.start(INFER, framed(request()))).status == Status.OK


def test_a_stream_goes_on_after_a_damaged_request(bare):
    damaged = b"\x1a\x03bad\x07" + bytes(3 << 20)
    answer = bare.answer(bare.start(STREAM, framed(damaged) + framed(request())))
    first, second = messages_in(answer, service_pb2.ModelStreamInferResponse)
    assert first.infer_response.id == "bad" and "not a ModelInferRequest" in first.error_message
    assert second.infer_response.raw_output_contents == [bytes(4)]


@pytest.mark.parametrize("method", [INFER, STREAM])
def test_a_compressed_message_has_the_limit_of_a_plain_one(server, method):
    counted = 'pb_requests_refused{limit="http-max-input-size"}'
    before = server.metric(counted)
    with connect(server.grpc) as channel:
        refused = call(channel, method, [request(size=33 << 20)], compression=grpc.Compression.Gzip)
        assert refused.code() == Status.RESOURCE_EXHAUSTED
    assert server.metric(counted) == before + 1


def test_the_server_keeps_a_deadline_that_the_client_does_not(bare, tmp_path):
    held = framed(request("held", folder=tmp_path))
    answer = bare.answer(bare.start(INFER, held, headers=[("grpc-timeout", "700m")]))
    assert answer.status == Status.DEADLINE_EXCEEDED
    wait_until(lambda: (tmp_path / "cancelled").exists() or not (tmp_path / "reached").exists())


def test_a_refused_call_is_told_to_stop_sending(bare):
    answer = bare.answer(bare.start("/no.Such/Method", framed(bytes(9 << 20)), end=False))
    assert (answer.status, answer.reset) == (Status.UNIMPLEMENTED, ngh2.ErrorCode.NO_ERROR)


def test_http_1_on_the_grpc_port_is_closed_on(server):
    with pytest.raises((OSError, HTTPException)):
        server.request("GET", "/v2/health/live", port="grpc")
    with Bare(server.grpc) as bare:
        assert bare.answer(bare.start(LIVE, framed(b""))).status == Status.OK


def test_replies_are_compressed_for_the_clients_that_accept_it(tmp_path):
    models.write_echo(tmp_path)
    with Server(tmp_path, "--grpc-infer-response-compression-level=high") as server:
        with Bare(server.grpc) as bare:
            for accepted, used in ("gzip, deflate", b"gzip"), ("deflate", b"deflate"), ("br", None):
                headers = [("grpc-accept-encoding", accepted)]
                answer = bare.answer(
                    bare.start(INFER, framed(request(size=3 << 20)), True, headers)
                )
                assert answer.headers.get(b"grpc-encoding") == used
                assert answer.data[0] == bool(used)
                message = zlib.decompress(answer.data[5:], 47) if used else answer.data[5:]
                assert message.endswith(bytes(3 << 20))
        with connect(server.grpc) as channel:
            sizes = [4, 1 << 20, 8, 1 << 16]
            responses = call(channel, STREAM, [request(size=size) for size in sizes])
            parsed = map(service_pb2.ModelStreamInferResponse.FromString, responses)
            assert [len(each.infer_response.raw_output_contents[0]) for each in parsed] == sizes
