"""PB_EXECUTE_TIMEOUT, PB_LOAD_TIMEOUT and PB_MAX_RSS_MB."""

import asyncio
import re

import numpy as np
import pytest

from core.cases import MIB, pid_of, run, write_cases
from pb_runtime import DeadlineExceeded, InferenceError, Runtime, StubCrashed
from support import is_running, wait_until, write_model

pytestmark = pytest.mark.usefixtures("collector_off")

DECOUPLED = "model_transaction_policy { decoupled: true }\n"
HANGS = """
import ctypes, signal, threading

def sleep(request):
    time.sleep(100)

def hog_the_gil(request):
    ctypes.PyDLL(None).sleep(100)

def stop(request):
    for _ in range(20):  # any of them could take a signal that is meant for the process
        threading.Thread(target=time.sleep, args=[100]).start()
    ctypes.PyDLL(None)["raise"](signal.SIGSTOP)

def deafen(request):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGRTMAX - 2, signal.SIG_IGN)
    time.sleep(100)
"""
LEAKS = """
kept = []

def leak(request):
    kept.append(np.ones(40 << 20, np.uint8))
    return answer(pid=os.getpid())

def fill_the_arena(request):
    kept.append(pb_utils.empty(120 << 20, np.uint8))
    kept[-1].fill(1)
    return answer(pid=os.getpid())

def pid(request):
    return answer(pid=os.getpid())
"""
STREAMS = """
import os, threading, time

kept = []

def send(sender, count):
    for index in range(count):
        values = np.int64([os.getpid(), index])
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", values)]))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

def execute(requests):
    (request,) = requests
    if request.request_id() == "leak":
        kept.append(np.ones(120 << 20, np.uint8))
    arguments = (request.get_response_sender(), int(request.inputs()[0].as_numpy()))
    if request.request_id() == "inline":
        return send(*arguments)
    threading.Thread(target=send, args=arguments).start()
"""


def option(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def status(runtime, name="cases"):
    return runtime.status()["models"][name]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, open_module_runtime):
    root, memory = tmp_path_factory.mktemp("models"), option("PB_MAX_RSS_MB", 100)
    write_cases(root, HANGS, config=option("PB_EXECUTE_TIMEOUT", 0.5))
    write_cases(root, LEAKS, "leaky", memory)
    sequences = "sequence_batching { max_sequence_idle_microseconds: 60000000 }\n"
    write_cases(root, LEAKS, "stateful", sequences + memory)
    write_model(root, "streams", STREAMS, DECOUPLED + memory + option("PB_EXECUTE_TIMEOUT", 1.5))
    return open_module_runtime(root, arena_limit=256 * MIB)


@pytest.mark.parametrize("case", ["sleep", "hog_the_gil", "stop", "deafen"])
def test_a_stub_that_overruns_is_replaced_and_its_queue_survives(runtime, case):
    pid = pid_of(runtime)
    hung, queued = (runtime.stream("cases", {"x": 3}, request_id=each) for each in (case, ""))
    with pytest.raises(StubCrashed, match=r"PB_EXECUTE_TIMEOUT of 0.5 s in execute\(\)") as caught:
        next(hung)
    assert caught.value.message.endswith(f" in {case}") or case == "deafen"
    assert next(queued)["x"] == 3
    assert not is_running(pid)


def test_time_spent_waiting_for_a_slow_reader_is_no_overrun(runtime):
    results = runtime.stream("streams", {"count": 3000}, request_id="inline")
    with pytest.raises(DeadlineExceeded):  # the instance is held for longer than its limit
        list(runtime.stream("streams", {"count": 1}, timeout=2))
    assert len(list(results)) == 3000


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("import time; time.sleep(100)", r"in load\(\).*model.py:\d+ in <module>"),
        ("def initialize(args): time.sleep(100)", r"in initialize\(\).*model.py:\d+ in initialize"),
    ],
    ids=["import", "initialize"],
)
def test_a_load_that_overruns_says_where_it_was(tmp_path, source, place):
    for limit in (0.5, 2, 8, 32):  # on a busy machine, time may run out before it gets there
        with pytest.raises(DeadlineExceeded, match=f"PB_LOAD_TIMEOUT of {limit} s") as caught:
            Runtime(write_cases(tmp_path, source, config=option("PB_LOAD_TIMEOUT", limit)))
        if re.search(place, caught.value.message):
            return
    pytest.fail(caught.value.message)


@pytest.mark.parametrize("key", ["PB_EXECUTE_TIMEOUT", "PB_LOAD_TIMEOUT", "PB_MAX_RSS_MB"])
def test_a_limit_that_is_no_number_fails_the_load(tmp_path, key):
    with pytest.raises(InferenceError, match=f"{key} must be .* not 'soon'"):
        Runtime(write_cases(tmp_path, config=option(key, "soon")))


def test_a_leaking_stub_is_recycled_and_no_request_fails(runtime):
    async def leak():
        calls = (runtime.ainfer("leaky", {}, request_id="leak") for _ in range(6))
        return [int(result["pid"]) for result in await asyncio.gather(*calls)]

    pids = asyncio.run(leak())
    assert max(map(pids.count, pids)) <= 3
    assert status(runtime, "leaky")["restarts"] >= 1
    wait_until(lambda: not is_running(pids[0]))


def test_arena_pages_do_not_count_as_a_leak(runtime):
    runtime.load("leaky")
    first = runtime.infer("leaky", {}, request_id="fill_the_arena")["pid"]
    assert runtime.infer("leaky", {}, request_id="pid")["pid"] == first


def test_a_recycled_stub_finishes_its_streams_beside_its_successor(runtime):
    unread = runtime.stream("streams", {"count": 3000}, request_id="leak")
    old = int(next(unread)["y"][0])
    wait_until(lambda: next(runtime.stream("streams", {"count": 1}))["y"][0] != old)
    assert np.array_equal([each["y"] for each in unread], [[old, i] for i in range(1, 3000)])
    wait_until(lambda: len(status(runtime, "streams")["pids"]) == 1 and not is_running(old))


def test_a_recycled_stub_keeps_its_sequences_to_their_end(runtime):
    def step(sequence, case, **flags):
        result = runtime.infer("stateful", {}, request_id=case, sequence_id=sequence, **flags)
        return int(result["pid"])

    old = step(1, "leak", sequence_start=True)
    assert [step(1, "leak") for _ in range(3)] == [old] * 3
    new = step(2, "pid", sequence_start=True)
    assert new != old == step(1, "pid", sequence_end=True)
    wait_until(lambda: not is_running(old))
    assert step(2, "pid", sequence_end=True) == new
    assert run(runtime, "forward", x=3)["x"] == 3


def test_close_lets_a_recycled_stub_finish_its_finalize(tmp_path):
    source = f"""
    def finalize():
        open("{tmp_path}/begun", "w").close()
        time.sleep(0.3)
        open("{tmp_path}/finished", "w").close()
    """
    with Runtime(write_cases(tmp_path, source, config=option("PB_MAX_RSS_MB", 1))) as runtime:
        run(runtime, "forward")
        wait_until((tmp_path / "begun").exists)
    assert (tmp_path / "finished").exists()
