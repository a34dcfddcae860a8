"""A stream that nobody reads is held back, or in the end cancelled. No other waits for it."""

import itertools
import sys
import time
from pathlib import Path

import pytest

from api.puppets import COUNTER, DECOUPLED, PATIENCE, TWO_INSTANCES, fails, x
from support import wait_until, write_model

ARENA = 64 << 20
WIDTH = 2000  # integers in a response, which still travels inside its message

# Each sends X[0] responses of X[1] integers, and notes in a gauge how many it has sent.
SHARED = """
import asyncio, queue, threading
from concurrent.futures import ThreadPoolExecutor

sent = pb_utils.MetricFamily("sent", "", pb_utils.MetricFamily.GAUGE)
silent = []

def steps(request):
    (count, width), sender = request.inputs()[0].as_numpy().flat, request.get_response_sender()
    if count < 0:
        return silent.append(sender)
    gauge = sent.Metric({"id": request.request_id()})
    for index in range(count):
        if sender.is_cancelled():
            break
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.full(width, index, "i4"))]))
        gauge.set(index + 1)
        yield
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

async def generate(request):
    for _ in steps(request):
        await asyncio.sleep(0)
"""
SHAPES = {
    "awaits": "async def execute(requests): await generate(requests[0])",
    "gathers": "async def execute(requests): await asyncio.gather(*map(generate, requests))",
    "never_awaits": "async def execute(requests): list(steps(requests[0]))",
    "locks": """
lock = asyncio.Lock()
async def execute(requests):
    async with lock:
        await generate(requests[0])
""",
    "one_thread": """
turns = queue.SimpleQueue()
def take_turns():
    while True:
        if next(turn := turns.get(), "end") != "end":
            turns.put(turn)
def initialize(args): threading.Thread(target=take_turns, daemon=True).start()
def execute(requests): turns.put(steps(requests[0]))
""",
    "late_thread": """
turns = queue.SimpleQueue()
def take_turns():
    while True:
        if next(turn := turns.get(), "end") != "end":
            turns.put(turn)
thread = threading.Thread(target=take_turns, daemon=True)
def execute(requests):
    thread.is_alive() or thread.start()
    turns.put(steps(requests[0]))
""",
    "full_pool": """
pool = ThreadPoolExecutor(1)
def initialize(args): pool.submit(int)
def execute(requests): pool.submit(list, steps(requests[0]))
""",
    "pool": """
pool = ThreadPoolExecutor(8)
def execute(requests): pool.submit(list, steps(requests[0]))
""",
    "times_its_steps": """
async def execute(requests):
    for _ in steps(requests[0]):
        async with asyncio.timeout(1):
            await asyncio.sleep(0)
""",
    "gives_up": """
async def execute(requests):
    async with asyncio.timeout(1 if requests[0].request_id() else None):
        await generate(requests[0])
""",
    "gives_up_on_children": """
async def execute(requests):
    async def step(turn):
        is_over = next(turn, "end") == "end"
        await asyncio.sleep(0)
        return is_over
    async with asyncio.timeout(1 if requests[0].request_id() else None):
        turn = steps(requests[0])
        while not await asyncio.create_task(step(turn)):
            pass
""",
    "iterative": """
turns = {}
def execute(requests):
    for request in requests:
        if next(turns.setdefault(request.correlation_id(), steps(request)), "end") != "end":
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
""",
    "source": """
def execute(requests): threading.Thread(target=list, args=[steps(requests[0])]).start()
""",
    "relay": """
def relay(request):
    sender = request.get_response_sender()
    call = pb_utils.InferenceRequest(request.request_id(), 0, request.inputs(), [], "source")
    for response in call.exec(decoupled=True):
        if response.output_tensors():
            sender.send(response)
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
def execute(requests): threading.Thread(target=relay, args=requests).start()
""",
}
ITERATIVE = "sequence_batching { iterative_sequence: true oldest { max_candidate_sequences: 4 } }"
names = map(str, itertools.count())


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, open_module_runtime):
    root = tmp_path_factory.mktemp("unread")
    for name, source in SHAPES.items():
        write_model(root, name, SHARED + source, DECOUPLED + ITERATIVE * (name == "iterative"))
    ordered = "max_batch_size: 0 dynamic_batching { preserve_ordering: true }\n"
    write_model(root, "ordered", COUNTER, DECOUPLED + TWO_INSTANCES + ordered)
    return open_module_runtime(root, arena_limit=ARENA)


def sent(runtime, name):
    series = runtime.status()["metrics"]["sent"]["series"]
    return next((each["value"] for each in series if each["labels"] == {"id": name}), 0)


def start_unread(runtime, model, count, width=WIDTH):
    """A stream that has been paused."""
    stream = runtime.stream(model, x(count, width), request_id=(name := next(names)))
    wait_until(lambda: sent(runtime, name) >= 256)
    return stream, name


def indexes(stream):
    return [int(part["Y"][0]) for part in stream]


def serves(runtime, model, count=300):
    return indexes(runtime.stream(model, x(count, 1), timeout=PATIENCE)) == list(range(count))


@pytest.mark.parametrize("model", ["awaits", "gathers", "pool", "iterative", "source", "relay"])
def test_an_unread_stream_is_held_back_alone_and_loses_nothing(runtime, model):
    unread = [start_unread(runtime, model, 5000) for _ in range(2)]
    assert serves(runtime, model, 3000)
    assert all(sent(runtime, name) < 2000 for _, name in unread)
    assert [indexes(stream) for stream, _ in unread] == [list(range(5000))] * 2


@pytest.mark.parametrize(
    "model", ["never_awaits", "locks", "one_thread", "late_thread", "full_pool"]
)
def test_a_stream_that_cannot_be_held_back_alone_is_cancelled_in_the_end(runtime, model):
    unread, name = start_unread(runtime, model, 1 << 30)
    assert serves(runtime, model, 6000)
    assert sent(runtime, name) * WIDTH * 4 < ARENA // 2
    got = []
    with fails("responses were unread", "CANCELLED"):
        got.extend(int(part["Y"][0]) for part in unread)
    assert got == list(range(len(got)))


@pytest.mark.parametrize("model", ["gathers", "never_awaits", "one_thread"])
def test_a_lone_stream_of_a_shared_sender_waits_for_its_reader(runtime, model):
    unread, name = start_unread(runtime, model, 5000)
    assert serves(runtime, "source", 3000) and sent(runtime, name) < 2000
    assert indexes(unread) == list(range(5000))


@pytest.mark.parametrize("model", ["pool", "full_pool", "gathers", "locks"])
def test_a_slow_reader_beside_a_silent_stream_loses_nothing(runtime, model):
    assert serves(runtime, model, 1)  # so that a pool's thread has served another stream
    silent, got = runtime.stream(model, x(-1, 1)), []
    for part in runtime.stream(model, x(600, 1 << 15)):
        got.append(int(part["Y"][0]))
        time.sleep(0.1 if len(got) < 30 else 0)
    assert got == list(range(600))
    silent.close()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it has no asyncio.timeout")
def test_a_pause_outlasts_the_timeout_of_a_step_but_not_that_of_the_stream(runtime):
    streams = {}
    for model in ("times_its_steps", "gives_up", "gives_up_on_children"):
        busy = runtime.stream(model, x(1 << 30, 1))
        streams[model] = runtime.stream(model, x(1000, 1), request_id=next(names))
        until = time.monotonic() + 1.5
        while time.monotonic() < until:
            next(busy)
        busy.close()
    assert indexes(streams["times_its_steps"]) == list(range(1000))
    for model in ("gives_up", "gives_up_on_children"):
        with fails("TimeoutError"):
            indexes(streams[model])


def test_a_stream_that_waits_for_its_turn_is_bounded(runtime, monkeypatch):
    monkeypatch.setattr("pb_runtime.scheduling.ordering.MOST_HELD_BYTES", 1 << 20)
    first = runtime.stream("ordered", x(2000, 1))
    second = runtime.stream("ordered", x(1 << 30, WIDTH), timeout=PATIENCE)
    wait_until(lambda: second._call.request.done)
    assert indexes(first) == list(range(2000))
    with fails("responses were unread", "CANCELLED"):
        indexes(second)


def test_a_token_wakes_none_of_the_threads_that_wait_for_other_streams(tmp_path, open_runtime):
    mute = """
kept = []
def execute(requests):
    if requests[0].request_id():
        kept.append(requests[0].get_response_sender())
    else:
        list(steps(requests[0]))
"""
    write_model(tmp_path, "source", SHARED + mute, DECOUPLED)
    write_model(tmp_path, "relay", SHARED + SHAPES["relay"], DECOUPLED)
    runtime = open_runtime(tmp_path)
    silent = [runtime.stream("relay", x(1, 1), request_id="silent") for _ in range(50)]
    assert serves(runtime, "relay", 1)
    (pid,) = runtime.status()["models"]["relay"]["pids"]
    threads = list(Path(f"/proc/{pid}/task").iterdir())

    def wakeups(thread):
        text = (thread / "status").read_text() if thread.exists() else "voluntary_ctxt_switches: 0"
        return int(text.partition("voluntary_ctxt_switches:")[2].split()[0])

    before = [wakeups(thread) for thread in threads]
    assert serves(runtime, "relay", 1000)
    # Only the few that take a turn at reading for the others wake often.
    woken = [
        wakeups(thread) - earlier > 20 for thread, earlier in zip(threads, before, strict=True)
    ]
    assert len(threads) > len(silent) and sum(woken) <= 5
