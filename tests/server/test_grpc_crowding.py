"""A gRPC connection gets a share of the server, and not the whole.

The collector is off in these servers, so a reference cycle that pins a block fails a test.
"""

import gzip
import time

import grpc
import ngh2
import pytest

from grpc_clients import INFER, LIVE, STREAM, Bare, call, connect, framed, request
from server import models
from serving import Server, serve_after
from support import wait_until, write_model

Status = grpc.StatusCode
MIB = 1 << 20
ARENA = 256 * MIB
USED = "pb_arena_used_bytes"
FOUNTAIN = """
    class TritonPythonModel:
        async def execute(self, requests):
            sender = requests[0].get_response_sender()
            for _ in range(20):
                tensor = pb_utils.Tensor("Y", np.ones(1 << 20, np.uint8))
                sender.send(pb_utils.InferenceResponse([tensor]))
                await __import__("asyncio").sleep(0)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("crowded")
    models.write_echo(root)
    models.write_large(root)
    models.write_held(root)
    write_model(root, "fountain", FOUNTAIN, "model_transaction_policy { decoupled: true }")
    return root


def serve(root, stall_seconds):
    setup = "import gc; gc.disable(); from pb_runtime.server import crowding"
    command = serve_after(f"{setup}; crowding.STALL_SECONDS = {stall_seconds}")
    with Server(root, f"--arena-limit={ARENA}", command=command) as started:
        yield started
        wait_until(lambda: started.metric(USED) < MIB)
        assert "internal error" not in started.log()


@pytest.fixture(scope="module")
def patient(root):
    yield from serve(root, 3600)


@pytest.fixture
def server(patient):
    yield patient
    wait_until(lambda: patient.metric(USED) < MIB)


@pytest.fixture
def impatient(root):
    yield from serve(root, 2)


def answered(server, model):
    return server.metric(f'nv_inference_count{{model="{model}",version="1"}}')


def test_a_size_that_is_only_declared_costs_nothing(server):
    start = framed(request(size=100 * MIB))[:MIB]
    with Bare(server.grpc) as bare:
        for _ in range(5):
            bare.start(INFER, start, end=False)
        for _ in range(100):
            bare.start(INFER, framed(request(size=100_000))[:1000], end=False)
        bare.settle()
        assert server.metric(USED) < MIB


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_tensor_that_could_never_fit_is_refused_at_its_first_bytes(server, is_compressed):
    start = b"\x3a\x80\x80\x80\x80\x02" + bytes(1000)  # raw contents of 512 MiB
    data = framed(gzip.compress(start)[:-8] if is_compressed else start, is_compressed, 600 * MIB)
    with Bare(server.grpc) as bare:
        answer = bare.answer(bare.start(INFER, data, False, [("grpc-encoding", "gzip")]))
    assert answer.status == Status.UNAVAILABLE and "--arena-limit" in answer.details


def test_a_stream_that_is_not_read_stops_being_served_and_resumes(server):
    before = answered(server, "echo")
    with Bare(server.grpc, window=1000) as bare:
        stream = bare.start(STREAM, framed(request(size=4 * MIB)) * 40)
        bare.settle()
        assert bare.h2.queued_body_size() > 80 * MIB and answered(server, "echo") - before < 15
        bare.h2.update_settings({ngh2.Setting.INITIAL_WINDOW_SIZE: 1 << 30})
        answer = bare.answer(stream)
    assert answer.status == Status.OK and len(answer.data) > 160 * MIB


def settled(server):
    """The arena's use, once it has stopped changing."""
    readings = []
    wait_until(lambda: time.sleep(0.1) or readings.append(server.metric(USED)) or steady(readings))
    return readings[-1]


def steady(readings):
    return len(readings) > 5 and len(set(readings[-5:])) == 1


def test_a_stream_that_outruns_its_model_is_paused_and_loses_nothing(server, tmp_path):
    with Bare(server.grpc) as bare:
        stream = bare.start(STREAM, framed(request("held", 2 * MIB, tmp_path)) * 150)
        bare.socket.settimeout(1)
        with pytest.raises(TimeoutError):
            bare.read_until(lambda: not bare.h2.queued_body_size())
        assert settled(server) < ARENA / 4 + 8 * MIB
        bare.socket.settimeout(60)
        (tmp_path / "open").touch()
        assert len(bare.answer(stream).data) > 300 * MIB


def test_the_unread_streams_of_a_connection_share_one_window(server):
    with Bare(server.grpc, window=1000) as bare:
        stream = bare.start(STREAM, framed(request("fountain")) * 16)
        bare.settle()
        assert settled(server) < ARENA / 2
        bare.h2.update_settings({ngh2.Setting.INITIAL_WINDOW_SIZE: 1 << 30})
        assert len(bare.answer(stream).data) > 16 * 20 * MIB


def test_replies_that_wait_for_their_turn_pause_their_stream_alone(server, tmp_path):
    with Bare(server.grpc) as bare:
        stream = bare.start(STREAM, framed(request("held", folder=tmp_path)), end=False)
        for _ in range(4):
            bare.send(stream, framed(request("large")))
            assert len(bare.answer(bare.start(INFER, framed(request("large")))).data) > 20 * MIB
        (tmp_path / "open").touch()
        bare.send(stream, b"", end=True)
        assert len(bare.answer(stream).data) > 80 * MIB


def test_a_steady_reader_keeps_the_calls_that_wait_for_the_server(impatient):
    """Each call has its turn less often than the server's patience lasts."""
    with Bare(impatient.grpc) as bare:
        streams = [bare.start(STREAM, framed(request("fountain"))) for _ in range(50)]
        slowly = time.monotonic() + 5
        bare.read_until(lambda: time.monotonic() > slowly or time.sleep(0.3))
        assert [bare.answer(each).reset for each in streams] == [None] * 50


def test_stalled_compressed_uploads_count_as_what_they_expand_to(impatient):
    packed = gzip.compress(request(size=200 * MIB), 1)
    start = framed(packed, 1)[: len(packed) // 5]
    with Bare(impatient.grpc) as bare:
        uploads = [bare.start(INFER, start, False, [("grpc-encoding", "gzip")]) for _ in range(4)]
        assert "no progress" in bare.answer(uploads[0]).details


def test_calls_that_wait_for_room_hold_a_bounded_part_of_their_requests(server):
    with Bare(server.grpc, window=1000) as bare:
        unread = [bare.start(INFER, framed(request("large"))) for _ in range(4)]
        bare.read_until(lambda: all(bare.answers[each].data for each in unread))
        waiting = [bare.start(INFER, framed(request("absent", 3 * MIB))) for _ in range(50)]
        bare.socket.settimeout(1)
        with pytest.raises(TimeoutError):
            bare.read_until(lambda: not bare.h2.queued_body_size())
        assert bare.h2.queued_body_size() > 60 * MIB
        bare.socket.settimeout(60)
        bare.h2.update_settings({ngh2.Setting.INITIAL_WINDOW_SIZE: 1 << 30})
        assert {bare.answer(each).status for each in unread} == {Status.OK}
        assert {bare.answer(each).status for each in waiting} == {Status.NOT_FOUND}


def test_unread_replies_take_at_most_half_of_the_arena(server):
    with Bare(server.grpc, window=1000) as bare, connect(server.grpc) as channel:
        streams = [bare.start(INFER, end=False) for _ in range(30)]
        bare.settle()  # so that all of them are admitted before the first reply is there
        for stream in streams:
            bare.send(stream, framed(request("large")), end=True)
        bare.read_until(lambda: all(bare.answers[each].headers for each in streams))
        assert "--arena-limit" in bare.answers[streams[-1]].details
        wait_until(lambda: server.metric(USED) < ARENA / 2 + 21 * MIB)
        assert list(call(channel, INFER, [request(size=40 * MIB)]))
    assert server.metric('pb_requests_refused{limit="unread-replies"}') >= 1


def test_unread_replies_give_way_and_their_connection_stays(impatient):
    with Bare(impatient.grpc, window=1000) as bare:
        streams = [bare.start(INFER, end=False) for _ in range(7)]
        bare.settle()
        for stream in streams:
            bare.send(stream, framed(request("large")), end=True)
        assert bare.answer(streams[0]).reset == ngh2.ErrorCode.ENHANCE_YOUR_CALM
        assert bare.answer(bare.start(LIVE, framed(b""))).status == Status.OK
    assert impatient.metric('pb_connections_dropped{reason="stalled"}') >= 1


def test_a_stalled_upload_gives_way_and_an_idle_stream_does_not(impatient):
    with Bare(impatient.grpc) as bare:
        idle = bare.start(STREAM, framed(request()), end=False)
        upload = bare.start(INFER, framed(request(size=140 * MIB))[: 40 * MIB], end=False)
        answer = bare.answer(upload)
        assert answer.status == Status.RESOURCE_EXHAUSTED and "no progress" in answer.details
        bare.send(idle, framed(request()), end=True)
        assert bare.answer(idle).status == Status.OK


@pytest.mark.parametrize("method", [INFER, STREAM])
@pytest.mark.parametrize("share", [0.5, 1], ids=["upload", "reply"])
def test_a_client_that_vanishes_leaves_nothing(server, method, share):
    data = framed(request(size=8 * MIB))
    with Bare(server.grpc, window=1000) as bare:
        bare.start(method, data[: int(len(data) * share)], end=False)
        bare.settle()
        wait_until(lambda: server.metric(USED) >= 8 * MIB)


def test_cancelling_thousands_of_calls_is_allowed_and_a_flood_of_resets_is_not(server):
    def open_and_cancel(count):
        streams = [bare.start(INFER, end=False) for _ in range(count)]
        for stream in streams:
            bare.h2.reset_stream(stream)
        return bare.answer(bare.start(LIVE, framed(b""))).headers

    with Bare(server.grpc) as bare:
        assert open_and_cancel(5000)[b"grpc-status"] == b"0"
        with pytest.raises((ConnectionError, ngh2.NGH2Error)):
            for _ in range(200):
                open_and_cancel(5000)
    wait_until(lambda: server.metric('pb_connections_dropped{reason="protocol"}') >= 1)


def test_a_connection_has_a_most_of_calls_and_of_header_bytes(server):
    with Bare(server.grpc) as bare:
        assert bare.h2.remote_settings[ngh2.Setting.MAX_CONCURRENT_STREAMS] == 10_000
        bare.answer(bare.start(LIVE, framed(b""), headers=[("x-again", "x" * 2000)] * 50))
        assert bare.is_closed
