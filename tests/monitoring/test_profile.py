"""Profiles of real stubs: embedded, over HTTP, and by the command."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from pb_runtime import InferenceError, Profile
from serving import Server
from support import wait_until, write_model

CASES = """
import ctypes, os, pathlib, queue, re, signal, sys, threading, time, warnings

with_gil, without_gil = ctypes.PyDLL(None), ctypes.CDLL(None)

def arrive():
    pathlib.Path(__file__).with_name(f"{os.getpid()}.here").touch()

def split():
    marks = [time.monotonic()]
    while time.monotonic() < marks[0] + 0.1: pass  # python
    marks.append(time.monotonic())
    time.sleep(0.025)  # asleep
    marks.append(time.monotonic())
    assert with_gil.usleep(100_000) == 0  # keeps
    marks.append(time.monotonic())
    assert without_gil.usleep(25_000) == 0  # releases
    return np.diff([*marks, time.monotonic()])

def hang():
    arrive()
    threading.Event().wait()  # hangs

def backtrack():
    arrive()
    re.match("(a+)+b", "a" * 80)  # backtracks

def sleep_with_gil():
    arrive()
    with_gil.pause()

def call():
    pb_utils.InferenceRequest(model_name="nap", requested_output_names=[], inputs=[]).exec()  # bls

def compute_for_ever():
    while True: sum(range(1000))  # computes

def wait_for_ever():
    queue.Queue().get()

def start_threads():
    for work in (compute_for_ever, wait_for_ever):
        threading.Thread(target=work, daemon=True).start()

def take_signals():
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda *_: os._exit(3))

def traces():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not (child := os.fork()):
            os._exit(0)
    os.waitpid(child, 0)
    return np.array([len(caught), threading.active_count(), sys.getswitchinterval()])

def corrupt():
    import msgpack
    pack = msgpack.packb
    def packb(value, **options):
        return pack(["stack", "", [7], False, 1] if value[0] == "ticks" else value, **options)
    msgpack.packb = packb

def execute(requests):
    result = globals()[requests[0].request_id()]()
    return [pb_utils.InferenceResponse([] if result is None else [pb_utils.Tensor("Y", result)])]
"""

NAP = """
import time

def execute(requests):
    time.sleep(0.02)  # naps
    return [pb_utils.InferenceResponse([]) for _ in requests]
"""

AWAITING = """
import asyncio

async def execute(requests):
    call = pb_utils.InferenceRequest(model_name="nap", requested_output_names=[], inputs=[])
    await call.async_exec()  # awaits
    if DECOUPLED:
        requests[0].get_response_sender().send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    else:
        return [pb_utils.InferenceResponse([])]
"""

SENDING = """
import threading, time

def answer(sender):
    time.sleep(0.03)  # sends later
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

def execute(requests):
    threading.Thread(target=answer, args=[requests[0].get_response_sender()]).start()
"""

STEP = """
import itertools, time

calls = itertools.count(1)

def execute(requests):
    if next(calls) % EVERY == 0:
        time.sleep(0.2)  # <script>&\x1b[2J 世界
    x = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
"""

TENSORS = """
input { name: "X" data_type: TYPE_INT64 dims: 1 }
output { name: "Y" data_type: TYPE_INT64 dims: 1 }
"""
PIPELINE = f"""
platform: "ensemble" {TENSORS}
ensemble_scheduling {{
  step {{ model_name: "quick" model_version: -1
         input_map {{ key: "X" value: "X" }} output_map {{ key: "Y" value: "M" }} }}
  step {{ model_name: "moody" model_version: -1
         input_map {{ key: "X" value: "M" }} output_map {{ key: "Y" value: "Y" }} }}
}}
"""
PYTHON = 'backend: "python"\n'
DECOUPLED = PYTHON + "model_transaction_policy { decoupled: true }"
ROUTE = "/v2/models/pipeline/profile"
SECRET = {"admin": "sesame"}


def option(name, value):
    return f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\n'


@contextmanager
def repeating(call):
    """Call it again and again on another thread. Gives the list of its results."""
    results, stop = [call()], threading.Event()

    def repeat():
        while not stop.is_set():
            results.append(call())

    with ThreadPoolExecutor() as pool:
        job = pool.submit(repeat)
        try:
            yield results
        finally:
            stop.set()
        job.result()


def run(runtime, case):
    return runtime.infer("cases", {}, request_id=case)


def enter(runtime, folder, case, instances=1):
    """Leave a request inside `case` on each instance."""
    streams = [runtime.stream("cases", {}, request_id=case) for _ in range(instances)]
    wait_until(lambda: len(list(folder.glob("1/*.here"))) == instances)
    return streams


def pids(runtime, name="cases"):
    return runtime.status()["models"][name]["pids"]


def threads_of(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


@contextmanager
def profiling(runtime, name, seconds):
    """Gives the future of a profile, once that has begun."""
    (pid,) = pids(runtime, name)
    before = threads_of(pid)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(runtime.profile, name, seconds)
        wait_until(lambda: threads_of(pid) > before or future.done())
        yield future


def hottest(profile):
    return profile.lines[0].source.rpartition("# ")[2]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, open_module_runtime):
    root = tmp_path_factory.mktemp("models")
    write_model(root, "cases", CASES)
    write_model(root, "nap", NAP)
    write_model(root, "async", AWAITING.replace("DECOUPLED", "False"))
    write_model(root, "async_stream", AWAITING.replace("DECOUPLED", "True"), DECOUPLED)
    write_model(root, "sending", SENDING, DECOUPLED)
    return open_module_runtime(root)


@pytest.fixture
def own(tmp_path, open_runtime):
    """Opens a runtime that the test may ruin, and gives it with the model's folder."""
    opened = []

    def open_own(config=None, **options):
        folder = write_model(tmp_path, "cases", CASES, config)
        opened.append(open_runtime(folder, **options))
        return opened[-1], folder

    yield open_own
    for runtime in opened:
        for pid in set(pids(runtime)) - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)  # or `close` would wait for what hangs
        runtime.close()


def test_the_shares_are_those_that_the_model_measures_and_no_sleep_is_cut_short(runtime):
    with repeating(lambda: run(runtime, "split")["Y"]) as times:
        profile = runtime.profile("cases", 1.5)
    true = np.sum(times, axis=0) / np.sum(times)
    marks = ("python", "asleep", "keeps", "releases")
    seen = [sum(each.share for each in profile.lines if each.source.endswith(m)) for m in marks]
    assert seen == pytest.approx(true.tolist(), abs=0.2)
    assert sum(each.share for each in profile.lines) == pytest.approx(1)
    assert isinstance(profile, Profile)


def test_time_in_a_bls_call_shows_at_the_models_line(runtime):
    with repeating(lambda: run(runtime, "call")):
        profile = runtime.profile("cases", 0.3)
    assert hottest(profile) == "bls"
    assert (profile.lines[0].model, profile.lines[0].function) == ("cases", "call")
    assert "link.py" not in profile.svg


@pytest.mark.parametrize(
    ("name", "line"), [("async", "awaits"), ("async_stream", "awaits"), ("sending", "sends later")]
)
def test_async_and_decoupled_models_show_where_their_requests_wait(runtime, name, line):
    with repeating(lambda: list(runtime.stream(name, {}))):
        assert hottest(runtime.profile(name, 0.3)) == line


@pytest.mark.parametrize("name", ["nap", "async"])
def test_an_idle_model_has_no_lines(runtime, name):
    profile = runtime.profile(name, 0.1)
    assert (profile.lines, profile.busy, profile.notes) == ([], {name: 0}, [])
    assert "No time was seen" in str(profile)
    ElementTree.fromstring(profile.svg)


def test_two_profiles_at_once_both_see_the_model_and_leave_no_trace(runtime):
    before = run(runtime, "traces")["Y"].tolist()
    assert before[:2] == [0, 1]
    with repeating(lambda: run(runtime, "call")), ThreadPoolExecutor() as pool:
        both = list(pool.map(runtime.profile, ["cases"] * 2, [0.2, 0.3]))
    assert list(map(hottest, both)) == ["bls", "bls"]
    wait_until(lambda: run(runtime, "traces")["Y"].tolist() == before)


@pytest.mark.parametrize("seconds", [0, -1, 301, math.nan, math.inf, "5", None, True])
def test_silly_seconds_are_refused(runtime, seconds):
    with pytest.raises(InferenceError, match=r"seconds must be a number from 0\.1 to 300"):
        runtime.profile("nap", seconds)


def test_an_unknown_model_is_refused(runtime):
    with pytest.raises(InferenceError, match="unknown model: 'nope'"):
        runtime.profile("nope", 1)


def test_every_fork_that_hangs_in_execute_is_seen(own):
    runtime, folder = own(PYTHON + "instance_group { count: 2 }" + option("PB_PRELOAD", "import"))
    _streams = enter(runtime, folder, "hang", instances=2)
    profile = runtime.profile("cases", 0.2)
    assert hottest(profile) == "hangs"
    assert 0.25 < profile.lines[0].seconds < 0.41


def test_a_native_call_that_never_gives_up_the_gil_is_seen(own):
    runtime, folder = own()
    _streams = enter(runtime, folder, "backtrack")
    profile = runtime.profile("cases", 0.3)
    assert hottest(profile) == "backtracks"
    assert "keeps the GIL" in profile.notes[0]
    assert runtime.status()["models"]["cases"]["restarts"] == 0


def test_a_native_sleep_that_keeps_the_gil_is_reported_and_not_woken(own):
    runtime, folder = own()
    _streams = enter(runtime, folder, "sleep_with_gil")
    status = Path(f"/proc/{pids(runtime)[0]}/status")
    wait_until(lambda: "sleeping" in status.read_text())
    for _ in range(2):  # had the first woken it, the second would find it idle
        profile = runtime.profile("cases", 0.1)
        assert "waits in native code that keeps the GIL" in profile.notes[0]


def test_a_models_threads_count_while_they_work_and_its_signal_handlers_never_run(own):
    runtime, _ = own()
    run(runtime, "start_threads")
    run(runtime, "take_signals")
    profile = runtime.profile("cases", 0.4)
    assert {each.function for each in profile.lines} <= {"compute_for_ever"}
    assert hottest(profile) == "computes"
    assert "left out as idle: thread Thread-N (wait_for_ever)" in str(profile)
    assert runtime.status()["models"]["cases"]["restarts"] == 0


def test_a_corrupt_report_spoils_only_the_profile(own):
    runtime, _ = own()
    run(runtime, "corrupt")
    assert "corrupt report" in runtime.profile("cases", 0.1).notes[0]
    run(runtime, "split")
    assert runtime.status()["models"]["cases"]["restarts"] == 0


def test_a_profile_outlasts_a_crash_and_a_reload_and_ends_with_its_runtime(own):
    runtime, _ = own()
    (first,) = pids(runtime)
    at_rest = threads_of(first)
    with profiling(runtime, "cases", 300) as future:
        try:
            os.kill(first, signal.SIGKILL)
            wait_until(lambda: set(pids(runtime)) - {first})
            runtime.load("cases")
            wait_until(lambda: threads_of(pids(runtime)[0]) > at_rest)
            for _ in range(2):
                run(runtime, "split")
        finally:
            runtime.close()
    profile = future.result()
    assert profile.seconds < 300
    assert profile.lines[0].function == "split"
    assert f"model 'cases' (pid {first}) ended meanwhile" in profile.notes
    assert "was stopped after" in profile.notes[0]
    with pytest.raises(InferenceError, match="closed"):
        runtime.profile("cases", 1)


def test_a_sleeping_model_stays_asleep(own):
    runtime, _ = own(PYTHON + option("PB_MIN_INSTANCES", 0) + option("PB_IDLE_SECONDS", 0.1))
    wait_until(lambda: not pids(runtime))
    assert "it sleeps" in runtime.profile("cases", 0.1).notes[0]
    assert not pids(runtime)


def test_in_process_only_the_models_own_threads_are_seen(tmp_path, open_runtime):
    write_model(tmp_path, "cases", CASES)
    write_model(tmp_path, "nap", NAP)
    runtime, interval = open_runtime(tmp_path, in_process=True), sys.getswitchinterval()
    with repeating(lambda: run(runtime, "call")):
        profile = runtime.profile("cases", 0.3)
    assert hottest(profile) == "bls"
    assert {each.file for each in profile.lines} == {str(tmp_path / "cases/1/model.py")}
    wait_until(lambda: sys.getswitchinterval() == interval)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    write_model(root, "quick", STEP.replace("EVERY", "10**9"), PYTHON + TENSORS)
    write_model(root, "moody", STEP.replace("EVERY", "50"), PYTHON + TENSORS)
    (root / "pipeline/1").mkdir(parents=True)
    (root / "pipeline/config.pbtxt").write_text(PIPELINE)
    with Server(root, "--http-restricted-api=trace:admin=sesame") as server:
        yield server


def command(url, *arguments, cwd):
    program = [sys.executable, "-m", "pb_runtime", "profile", "--url", url, *arguments]
    return subprocess.run(program, capture_output=True, text=True, cwd=cwd)


def test_the_command_finds_the_step_that_is_slow_on_every_50th_call(server, tmp_path):
    request = {"inputs": [{"name": "X", "datatype": "INT64", "shape": [1], "data": [1]}]}
    with repeating(lambda: server.request("POST", "/v2/models/pipeline/infer", request)):
        done = command(server.http, "pipeline", "--seconds=1.5", "-Hadmin:sesame", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    heading, _, _, first, *_ = done.stdout.splitlines()
    assert "quick" in heading
    source = r"time.sleep(0.2)  # <script>&\x1b[2J 世界"
    assert first.split(maxsplit=5)[2:] == ["moody", "model.py:10", "execute", source]
    picture = ElementTree.parse(tmp_path / "pipeline.profile.svg").getroot()
    tags = {each.tag.partition("}")[2] for each in picture.iter()}
    assert tags == {"svg", "g", "rect", "text", "title"}
    assert source in "".join(picture.itertext())


@pytest.fixture
def deaf_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_the_command_says_what_went_wrong(server, deaf_address, tmp_path):
    allowed = ["--header", "admin=sesame", "--seconds=0.1"]
    for url, arguments, status, phrase in [
        (server.http, ["quick"], 1, "Pass --header"),
        (server.http, ["nope", *allowed], 1, "unknown model: 'nope'"),
        (server.http, ["quick", *allowed, "--output=no/where.svg"], 1, "cannot write"),
        (deaf_address, ["quick"], 1, "cannot reach"),
        (server.http, ["quick", "--ca-file=missing.pem"], 2, "must hold PEM"),
        ("ftp://127.0.0.1", ["quick"], 2, "expected a URL"),
        (server.http, ["quick", "--seconds=nan"], 2, "a number above 0"),
    ]:
        done = command(url, *arguments, cwd=tmp_path)
        assert (done.returncode, phrase in done.stderr) == (status, True), done.stderr


def test_the_route_falls_under_the_trace_restriction_and_checks_its_body(server):
    assert server.request("POST", ROUTE, {"seconds": 0.1}).status == 403
    for seconds in ("1", 0, 1e9, None, [1], True):
        assert server.request("POST", ROUTE, {"seconds": seconds}, SECRET).status == 400
    assert server.request("POST", "/v2/models/nope/profile", None, SECRET).status == 404
    reply = server.request("POST", ROUTE, {"seconds": 0.1}, SECRET).json()
    assert list(reply) == ["model", "seconds", "busy", "lines", "notes", "svg"]
    assert reply["busy"] == {"quick": 0, "moody": 0}


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--http-address=0.0.0.0"], 403),
        (["--http-address=0.0.0.0", "--allow-profiling=true"], 404),
        (["--allow-profiling=false"], 403),
    ],
)
def test_beyond_loopback_the_route_needs_a_flag(tmp_path, flags, status):
    others = ["--allow-grpc=false", "--allow-metrics=false", "--model-control-mode=explicit"]
    with Server(tmp_path, *flags, *others) as server:
        reply = server.request("POST", ROUTE)
    assert reply.status == status
    assert ("--allow-profiling" in reply.error) == (status == 403)
