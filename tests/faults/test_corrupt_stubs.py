"""A stub that breaks the protocol is ended. One that merely floods it is held back."""

import gc
import logging

import numpy as np
import pytest

from core.cases import LARGE, MIB, pid_of, run, used, write_cases
from faults.test_limits import option
from pb_runtime import ArenaFull, InferenceError, StubCrashed
from pb_runtime.wire import cache, codec, tables
from pb_runtime.wire.codec import Response
from pb_runtime.wire.tensor import WireTensor
from support import is_running, wait_until

ARENA_LIMIT = 16 * MIB
CASES = """
import gc, random
from pb_runtime.wire import codec, doorbell, structs, tensor as wire
from pb_stub.open_request import OpenRequest
from pb_stub.link import Link

def find(kind):
    return [each for each in gc.get_objects() if type(each) is kind]

def say(kind, size=0, handle=0, token=0, releases=b""):
    (link,) = find(Link)
    link._send(structs.Doorbell.pack(kind, size, handle, token, 0) + releases)

def exchange():
    (open_one,) = [each for each in find(OpenRequest) if not each.finished]
    return open_one

def then_hang(case):
    return lambda request: (case(request), time.sleep(100))

@then_hang
def wild_handle(request):
    say(doorbell.RESPONSES, 64, 77 << 40)

@then_hang
def wild_size(request):
    say(doorbell.RESPONSES, 1 << 31, exchange().link._outbox.base + 64)

@then_hang
def release_twice(request):
    block = exchange().link.allocate([1 << 16])[0]
    say(doorbell.RELEASE, releases=block.handle.to_bytes(8, "little") * 2)

@then_hang
def answer_a_stranger(request):
    response = codec.Response([], token=1 << 50)
    exchange().link.post(doorbell.RESPONSES, codec.encode_response(response, bool))

@then_hang
def scribble(request):
    memory = exchange().link._outbox.memory
    memory[:] = random.Random(0).randbytes(len(memory)).replace(b"\\0", b"\\1")
    say(doorbell.DONE, 4096, exchange().link._outbox.base + 16384, exchange().token)

@then_hang
def unknown_service(request):
    exchange().link.post(doorbell.CALL, doorbell.pack_call("no such thing", {}))

@then_hang
def hang_up(request):
    exchange().link._socket.close()

def stop_reading(request):
    (link,) = find(Link)
    while True:
        link.ring(doorbell.SYNC)

def ignore_the_pause(request):
    link, token = exchange().link, exchange().token
    message = codec.encode_response(codec.Response([], last=False, token=token), bool)
    while True:
        link.post(doorbell.RESPONSES, message)

def deny_receipt(request):
    exchange().memory[exchange().start + structs.RECEIVED_AT] = 0
    os._exit(5)

def flood_the_log(request):
    while not request.is_cancelled():
        pb_utils.Logger.log_info("more")
    return answer()

def flood_with_calls(request):
    call = pb_utils.InferenceRequest(model_name="slow", inputs=[], requested_output_names=[])
    host = pb_utils._host.current()
    calls = [host.infer(call, False, False) for _ in range(50)]
    return calls[-1].next()

def flood_the_arena(request):
    kept = []
    while True:
        kept.append(pb_utils.empty(1 << 20, np.uint8))
"""


def goes_on(runtime):
    assert run(runtime, "forward", x=3)["x"] == 3
    gc.collect()
    return wait_until(lambda: used(runtime) == 0)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("wild_handle", "is not on loan to it"),
        ("wild_size", "past the end of its outbox"),
        ("release_twice", "is not on loan to it"),
        ("answer_a_stranger", "is not open"),
        ("scribble", "corrupt message"),
        ("unknown_service", "no such thing"),
        ("hang_up", "SIGKILL"),
        ("stop_reading", "stopped reading"),
    ],
)
def test_a_corrupt_stub_is_ended_and_the_host_goes_on(runtime, monkeypatch, case, cause):
    monkeypatch.setattr("pb_runtime.host.channel.MOST_UNSENT", 1000)
    kept, pid = run(runtime, "copy", x=np.arange(LARGE))["x"], pid_of(runtime)
    with pytest.raises(StubCrashed, match=cause):
        run(runtime, case, x=np.zeros(LARGE))
    assert not is_running(pid) and np.array_equal(kept, np.arange(LARGE))
    del kept
    assert goes_on(runtime)


def test_a_stub_that_ignores_back_pressure_is_ended(tmp_path, open_runtime):
    decoupled = "model_transaction_policy { decoupled: true }"
    runtime = open_runtime(write_cases(tmp_path, CASES, config=decoupled))
    pid, unread = pid_of(runtime), runtime.stream("cases", {}, request_id="ignore_the_pause")
    wait_until(lambda: not is_running(pid))
    with pytest.raises(StubCrashed, match="which is paused"):
        list(unread)


def test_a_request_that_is_never_marked_received_is_not_retried_for_ever(runtime, monkeypatch):
    monkeypatch.setattr("pb_runtime.host.instance._CRASH_PAUSES", (0,))
    with pytest.raises(StubCrashed, match="code 5"):
        run(runtime, "deny_receipt")
    assert goes_on(runtime)


def test_a_flood_of_logs_starves_no_deadline(runtime, caplog):
    with caplog.at_level(logging.INFO), pytest.raises(InferenceError, match="timeout expired"):
        runtime.infer("cases", {}, request_id="flood_the_log", timeout=0.3)
    assert "more" in caplog.messages and goes_on(runtime)


def test_a_flood_of_allocations_stops_at_the_budget(runtime):
    with pytest.raises(ArenaFull):
        run(runtime, "flood_the_arena")
    assert runtime.status()["arena"]["committed"] <= ARENA_LIMIT
    assert goes_on(runtime)


def test_a_flood_of_calls_stops_at_the_callees_queue_limit(tmp_path, open_runtime):
    write_cases(tmp_path, CASES)
    blocked = "def forward(request):\n    while not request.is_cancelled(): time.sleep(0.002)"
    write_cases(tmp_path, blocked, "slow", option("PB_MAX_QUEUE_SIZE", 10))
    with pytest.raises(InferenceError, match="Exceeds maximum queue size"):
        run(open_runtime(tmp_path), "flood_with_calls")


def test_an_overload_is_refused_without_a_collection_each_time(runtime, monkeypatch):
    held, collections = runtime.empty(10 * MIB, np.uint8), []
    monkeypatch.setattr("pb_runtime.arena.arena._COLLECTING_BURST", 0)
    collect = gc.collect

    def count_full_ones(generation=2):
        collections.extend([generation] * (generation == 2))
        collect(generation)

    monkeypatch.setattr(gc, "collect", count_full_ones)
    for _ in range(200):
        with pytest.raises(ArenaFull):
            run(runtime, "forward", x=held.view(np.int8)[::-1])
    assert 1 <= len(collections) < 100


def test_huge_layouts_do_not_pile_up_in_the_caches():
    for number in range(200):
        name = str(number).ljust(cache.MOST_BYTES // 20)
        message = codec.encode_response(Response([WireTensor(name, "UINT8", (0,), 0, b"")]), bool)
        assert codec.decode_responses(message, None)[0].outputs[0].name == name
    for each in (tables.build_table, codec._build_response_head, codec._read_response_head):
        assert each.cache_info().currsize <= 21
