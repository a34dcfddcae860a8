"""A stub's death costs only what it had received, and the host's leaves nothing behind."""

import errno
import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from core.cases import LARGE, MIB, descriptors, host_program, pid_of, run, used, write_cases
from pb_runtime import ArenaFull, InferenceError, StubCrashed
from support import is_running, wait_until

ARENA_LIMIT = 8 * MIB
CASES = """
import ctypes, resource, subprocess, sys

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
kept = []

def segfault(request):
    ctypes.string_at(0)

def abort(request):
    os.abort()

def leave(request):
    os._exit(3)

def sys_exit(request):
    sys.exit(4)

def hoard(request):
    kept.append((tensor(request).as_numpy(), pb_utils.empty(1 << 20, np.uint8)))
    return answer()

def have_children(request):
    forked = os.fork()
    if not forked:
        time.sleep(100)
        os._exit(0)
    return answer(pids=[forked, subprocess.Popen(["sleep", "100"]).pid])

def hog_the_gil(request):
    print("busy")
    ctypes.PyDLL(None).sleep(100)

def babble(request):
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2 and os.path.exists(path := f"/proc/self/fd/{name}"):
            if os.readlink(path).startswith("socket:"):
                os.write(int(name), b"a log line for a descriptor that was once a file")
    time.sleep(100)
"""


def status(runtime):
    return runtime.status()["models"]["cases"]


def kill(runtime):
    restarts = status(runtime)["restarts"]
    os.kill(pid_of(runtime), signal.SIGKILL)
    wait_until(lambda: status(runtime)["restarts"] > restarts)


def serves(runtime):
    return run(runtime, "forward", x=3)["x"] == 3


@pytest.mark.parametrize(
    ("case", "cause", "frame"),
    [
        ("segfault", "SIGSEGV in execute()", "in segfault"),
        ("abort", "SIGABRT in execute()", "in abort"),
        ("leave", "exited with code 3", ""),
        ("sys_exit", "exited with code 4", ""),
        ("babble", "corrupt message", ""),
    ],
)
def test_a_crash_names_its_cause_and_the_stub_is_restarted(runtime, case, cause, frame):
    pid, restarts = pid_of(runtime), status(runtime)["restarts"]
    with pytest.raises(StubCrashed) as caught:
        run(runtime, case)
    error = caught.value
    assert error.model == "cases" and cause in error.message and str(pid) in error.message
    assert frame in error.traceback
    assert serves(runtime)
    assert not Path(f"/proc/{pid}").exists()
    assert status(runtime)["restarts"] == restarts + 1


def test_a_crash_spares_the_requests_that_were_waiting(runtime, gate):
    running = runtime.stream("cases", **gate.call)
    waiting = [runtime.stream("cases", {"x": np.full(LARGE, index)}) for index in range(3)]
    gate.wait_for_arrival()
    kill(runtime)
    with pytest.raises(StubCrashed, match="SIGKILL"):
        next(running)
    assert [np.unique(next(each)["x"]).tolist() for each in waiting] == [[0], [1], [2]]


def test_a_request_that_was_sent_but_never_received_is_run_by_the_next_stub(runtime):
    pid = pid_of(runtime)
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: "stopped" in Path(f"/proc/{pid}/status").read_text())
    sent = runtime.stream("cases", {"x": np.arange(LARGE)})
    kill(runtime)
    assert np.array_equal(next(sent)["x"], np.arange(LARGE))


def test_a_crash_gives_back_blocks_and_descriptors(runtime):
    run(runtime, "hoard", x=np.zeros(LARGE))
    gc.collect()
    before = len(descriptors())
    assert used(runtime) > MIB
    kill(runtime)
    assert serves(runtime)
    gc.collect()
    assert used(runtime) == 0
    wait_until(lambda: len(descriptors()) <= before)


def test_a_stub_restarts_in_a_full_arena(runtime):
    held = []
    with pytest.raises(ArenaFull):
        while True:
            held.append(runtime.empty(1 << 16, np.uint8))
    kill(runtime)
    assert serves(runtime)
    held.clear()


def test_a_stubs_children_end_with_it(runtime):
    children = run(runtime, "have_children")["pids"].tolist()
    assert all(map(is_running, children))
    kill(runtime)
    wait_until(lambda: not any(map(is_running, children)))
    assert serves(runtime)


def test_every_call_has_one_outcome_while_stubs_are_killed(runtime):
    restarts = status(runtime)["restarts"]

    def call_until_the_third_restart(seed):
        crashes = 0
        while status(runtime)["restarts"] < restarts + 3:
            x = np.full(LARGE if seed % 2 else 4, seed, np.int32)
            try:
                assert np.array_equal(run(runtime, "copy", x=x)["x"], x)
            except StubCrashed:
                crashes += 1
        return crashes

    with ThreadPoolExecutor(4) as pool:
        crashes = pool.map(call_until_the_third_restart, range(4))
        for _ in range(3):
            assert serves(runtime)
            kill(runtime)
        assert sum(crashes) <= 3
    assert serves(runtime)
    gc.collect()
    assert used(runtime) == 0


def recovers(runtime):
    return wait_until(lambda: status(runtime)["state"] == "READY") and serves(runtime)


def test_a_model_that_cannot_restart_fails_calls_until_it_can(tmp_path, open_runtime):
    flag = tmp_path / "broken"
    runtime = open_runtime(write_cases(tmp_path, f"assert not os.path.exists({str(flag)!r})"))
    flag.touch()
    kill(runtime)
    with pytest.raises(InferenceError, match="cannot restart") as caught:
        serves(runtime)
    assert caught.value.code == "UNAVAILABLE" and "assert not" in caught.value.traceback
    flag.unlink()
    assert recovers(runtime)


@pytest.mark.parametrize("function", ["pipe", "ftruncate"])
def test_a_restart_outlasts_a_shortage_in_the_system(runtime, monkeypatch, function):
    def refuse(*arguments):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with monkeypatch.context() as patch:
        patch.setattr(os, function, refuse)
        kill(runtime)
        with pytest.raises(InferenceError, match="Too many open files"):
            runtime.infer("cases", {}, timeout=10)
    assert recovers(runtime)


def test_a_crash_is_noticed_without_pidfd(tmp_path, open_runtime, monkeypatch):
    monkeypatch.setattr("pb_runtime.linux._SYS_PIDFD_OPEN", -1)  # the kernel knows no such call
    runtime = open_runtime(write_cases(tmp_path, CASES))
    with pytest.raises(StubCrashed, match="exited with code 3"):
        run(runtime, "leave")
    assert serves(runtime)


def test_a_killed_host_leaves_no_process_and_no_file(tmp_path):
    program = """
    import os, sys
    from pb_runtime import Runtime

    runtime = Runtime(sys.argv[1])
    children = runtime.infer("cases", {}, request_id="have_children")["pids"]
    if not os.fork():  # a worker that outlives the host must not keep its stubs alive
        sys.stdin.read()
        os._exit(0)
    print(*runtime.status()["models"]["cases"]["pids"], *children, flush=True)
    runtime.infer("cases", {}, request_id="hog_the_gil")
    """
    model = write_cases(tmp_path, CASES)
    files = set(tmp_path.rglob("*"))
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with host_program(program, model, cwd=tmp_path, env=environment) as host:
        pids = [int(pid) for pid in host.stdout.readline().split()]
        assert host.stdout.readline() == "busy\n"
        assert len(pids) == 3 and all(map(is_running, pids))
        assert "/dev/shm" not in Path(f"/proc/{pids[0]}/maps").read_text()
        host.kill()
        wait_until(lambda: not any(map(is_running, pids)))
    assert set(tmp_path.rglob("*")) == files
