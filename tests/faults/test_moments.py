"""Crashes and hangs outside execute(): in each hook, while idle, and at close()."""

import os
import signal
import threading

import pytest

from core.cases import pid_of, run, write_cases
from pb_runtime import DeadlineExceeded, InferenceError, Runtime, StubCrashed
from support import is_running, wait_until

pytestmark = pytest.mark.usefixtures("collector_off")

NO_CORE = """
import ctypes, resource, signal, subprocess, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
"""
CASES = f"""{NO_CORE}
def leave(request):
    os._exit(3)

def lose_a_child(request):
    if not (child := os.fork()):
        os.abort()
    return answer(status=os.waitpid(child, 0)[1])
"""
STRAYS = """
def stray():
    return subprocess.Popen(["sleep", "100"], start_new_session=True).pid

def initialize(args):
    global early
    early = stray()

def strays(request):
    return answer(early=early, late=stray())
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ctypes.string_at(0)", r"SIGSEGV in load\(\). Last frame: .* in string_at"),
        ("sys.exit(6)", r"exited with code 6 in load\(\)"),
        ("def initialize(args): os.abort()", r"SIGABRT in initialize\(\).*model.py:\d+"),
        ("def initialize(args): os.kill(os.getpid(), 9)", r"SIGKILL in initialize\(\)"),
    ],
)
def test_a_crash_while_loading_names_its_cause(tmp_path, source, message):
    with pytest.raises(StubCrashed, match=message):
        Runtime(write_cases(tmp_path, NO_CORE + source))


def test_an_idle_stub_is_replaced_before_anyone_asks(runtime):
    pid = pid_of(runtime)
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: pid_of(runtime) != pid)
    wait_until(lambda: runtime.status()["models"]["cases"]["state"] == "READY")


def test_a_childs_crash_is_not_given_as_the_stubs_last_frame(runtime):
    assert run(runtime, "lose_a_child")["status"] == signal.SIGABRT
    with pytest.raises(StubCrashed, match=r"code 3 in execute\(\)$"):
        run(runtime, "leave")


def test_requests_that_crash_a_model_do_not_take_it_from_others(runtime, monkeypatch):
    monkeypatch.setattr("pb_runtime.host.instance._CRASH_PAUSES", (0, 0.01))
    poison = [runtime.stream("cases", {}, request_id="leave") for _ in range(3)]
    assert run(runtime, "forward", x=3)["x"] == 3
    for each in poison:
        with pytest.raises(StubCrashed, match="code 3"):
            next(each)


def test_a_restart_outlasts_a_shortage_of_threads(runtime, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        os.kill(pid_of(runtime), signal.SIGKILL)
        wait_until(lambda: runtime.status()["models"]["cases"]["state"] == "UNAVAILABLE")
        with pytest.raises(InferenceError, match="out of processes"):
            run(runtime, "forward")
    wait_until(lambda: runtime.status()["models"]["cases"]["state"] == "READY")
    assert run(runtime, "forward", x=3)["x"] == 3


def test_without_threads_a_load_says_so_and_close_still_ends_the_stubs(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with Runtime(write_cases(tmp_path)) as runtime:
        pid = pid_of(runtime)
        monkeypatch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(InferenceError, match="out of processes"):
            runtime.load("cases")
        assert run(runtime, "forward", x=3)["x"] == 3
    assert not is_running(pid)


@pytest.mark.parametrize(
    ("body", "timeout", "logged"),
    [
        ("os.abort()", 3600, "SIGABRT in finalize()"),
        ("ctypes.PyDLL(None).sleep(100)", 0.2, "did not finish"),
    ],
)
def test_close_outlasts_a_finalize_that_crashes_or_hangs(tmp_path, caplog, body, timeout, logged):
    runtime = Runtime(write_cases(tmp_path, f"{NO_CORE}def finalize(): {body}"))
    pid = pid_of(runtime)
    runtime.close(timeout)
    assert logged in caplog.text and not is_running(pid)


def test_an_execute_that_nobody_waits_for_does_not_use_up_the_bound(tmp_path, gate, monkeypatch):
    monkeypatch.setattr("pb_runtime.host.instance._CANCEL_GRACE", 0.05)
    runtime = Runtime(write_cases(tmp_path))
    with pytest.raises(DeadlineExceeded):
        runtime.infer("cases", **gate.call, timeout=0.05)
    pid = pid_of(runtime)
    runtime.close(timeout=10_000)
    assert not is_running(pid)


def test_close_outlasts_a_stub_that_cannot_be_killed(tmp_path, monkeypatch, caplog):
    runtime = Runtime(write_cases(tmp_path, "def finalize(): time.sleep(100)"))
    pid = pid_of(runtime)
    monkeypatch.setattr("pb_runtime.host.process.Process.kill", lambda process: None)
    monkeypatch.setattr("pb_runtime.host.stub._EXIT_SECONDS", 0.05)
    runtime.close(timeout=0.05)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    assert "stuck in the kernel" in caplog.text


@pytest.mark.skipif(
    not os.path.exists("/proc/thread-self/children"), reason="the kernel lists no children"
)
def test_children_that_leave_the_group_end_too(tmp_path):
    with Runtime(write_cases(tmp_path, NO_CORE + STRAYS)) as runtime:
        early = _only_child(pid_of(runtime))
        os.kill(pid_of(runtime), signal.SIGKILL)
        wait_until(lambda: not is_running(early))
        pids = [int(pid) for pid in run(runtime, "strays").values()]
        assert all(map(is_running, pids))
    wait_until(lambda: not any(map(is_running, pids)))


def _only_child(pid):
    with open(f"/proc/{pid}/task/{pid}/children") as listing:
        return int(listing.read())
