"""Under the runtime's lock only our own bookkeeping runs, and nobody waits for anything else."""

import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from core.cases import LARGE, MIB, pid_of, run, write_cases
from faults import traffic
from pb_runtime import ArenaFull, InferenceError, log
from pb_runtime.arena.segment import Segment
from support import wait_until

CASES = """
import multiprocessing

def chatter(request):
    for _ in range(tensor(request).as_numpy().item()):
        pb_utils.Logger.log_warn("x" * 1000)
    return answer()

def fill(request):
    return answer(y=np.ones(tensor(request).as_numpy().item(), np.uint8))

def log_from_a_child(request):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=pb_utils.Logger.log_warn, args=["hi"])
    child.start()
    child.join()
    return answer()

def crash(request):
    os._exit(3)
"""


class Handler(logging.Handler):
    def __init__(self, action):
        super().__init__()
        self.emit = action


@pytest.fixture
def handle():
    """Has the runtime's log records go to a function."""
    logger, handlers = logging.getLogger("pb_runtime"), []

    def add(action):
        handlers.append(Handler(action))
        logger.addHandler(handlers[-1])

    yield add
    for handler in handlers:
        logger.removeHandler(handler)


def test_no_handler_finalizer_or_page_reservation_runs_under_the_lock(
    tmp_path, open_runtime, monkeypatch, handle
):
    write_cases(traffic.write_models(tmp_path), CASES)
    runtime, seen = open_runtime(tmp_path, arena_limit=32 * MIB), set()

    def note(what):
        locks = (runtime._engine._reactor.lock, runtime._engine.arena.lock)
        seen.add((what, any(lock._is_owned() for lock in locks)))

    class Garbage:
        def __init__(self):
            self.cycle, self.pinned = self, runtime.empty(20 * MIB, np.uint8)

        def __del__(self):
            note("finalizer")

    def watch(name):
        real = getattr(Segment, name)
        monkeypatch.setattr(Segment, name, lambda *given: (note(name), real(*given))[1])

    handle(lambda record: note("handler"))
    watch("reserve")
    watch("discard")
    monkeypatch.setattr("pb_runtime.engine._TRIM_SECONDS", 0.01)

    # A batch too large for its stub's fixed block needs fresh pages, and so does an output.
    many = {f"x{n}": np.zeros(16_000, np.uint8) for n in range(20)}
    assert len(run(runtime, "forward", **many)) == 20
    for kind in traffic.KINDS:
        kind(runtime, traffic.payload(1, LARGE))
    run(runtime, "chatter", x=1)
    run(runtime, "log_from_a_child")
    with pytest.raises(InferenceError):
        run(runtime, "crash")
    gc.disable()  # so that only the shortage of room collects it
    try:
        Garbage()
        assert run(runtime, "fill", x=20 * MIB)["y"].all()
    finally:
        gc.enable()
    with pytest.raises(ArenaFull):
        run(runtime, "fill", x=40 * MIB)
    wait_until(lambda: runtime.status()["arena"]["committed"] < 8 * MIB)

    assert seen == {(what, False) for what in ("handler", "finalizer", "reserve", "discard")}


@pytest.mark.parametrize("asker", ["caller", "model"])
def test_calls_go_on_while_pages_are_being_reserved(tmp_path, open_runtime, monkeypatch, asker):
    write_cases(tmp_path, CASES)
    write_cases(tmp_path, CASES, "other")
    runtime, reserve = open_runtime(tmp_path), Segment.reserve
    entered, release = threading.Event(), threading.Event()

    def slow_reserve(segment, offset, size):
        if size >= 8 * MIB:
            entered.set()
            assert release.wait(60)
        reserve(segment, offset, size)

    monkeypatch.setattr(Segment, "reserve", slow_reserve)
    with ThreadPoolExecutor(1) as pool:
        try:
            if asker == "caller":
                large = pool.submit(runtime.empty, 8 * MIB, np.uint8)
            else:
                large = pool.submit(lambda: run(runtime, "fill", x=8 * MIB)["y"])
            assert entered.wait(60)
            assert runtime.infer("other", {"x": MIB}, request_id="fill", timeout=20)["y"].all()
        finally:
            release.set()
    assert large.result().nbytes == 8 * MIB


def test_a_stuck_handler_stalls_nobody_and_its_drops_are_counted(runtime, monkeypatch, handle):
    monkeypatch.setattr(log, "MOST_WAITING_BYTES", 100_000)
    release, messages = threading.Event(), []
    handle(lambda record: release.wait(60) and messages.append(record.getMessage()))
    before = runtime.status()["log"]["dropped"]
    try:
        runtime.infer("cases", {"x": 500}, request_id="chatter", timeout=20)
        pid = pid_of(runtime)
        with pytest.raises(InferenceError, match="code 3"):
            run(runtime, "crash")
        assert run(runtime, "forward", x=3)["x"] == 3
        dropped = runtime.status()["log"]["dropped"] - before
    finally:
        release.set()
    wait_until(lambda: any(f"(pid {pid}) exited" in text for text in messages))
    assert 400 < dropped == 500 - messages.count("x" * 1000)
    assert any(text.startswith(f"{dropped} log records were dropped") for text in messages)


def test_a_handler_that_raises_loses_no_request(runtime, handle, capsys):
    handle(lambda record: 1 / 0)
    runtime.infer("cases", {"x": 2}, request_id="chatter", timeout=20)
    with pytest.raises(InferenceError, match="code 3"):
        runtime.infer("cases", {}, request_id="crash", timeout=20)
    assert run(runtime, "forward", x=3)["x"] == 3
    wait_until(lambda: not log.busy_logs)
    assert capsys.readouterr().err.count("ZeroDivisionError") == 3


def test_a_handler_may_call_the_runtime(runtime, handle):
    answers = []
    handle(lambda record: answers.append(run(runtime, "forward", x=3)["x"].item()))
    run(runtime, "chatter", x=2)
    assert wait_until(lambda: answers[1:] and answers) == [3, 3]
