"""Clients that die or misbehave, hosts that die, and who may connect."""

import fcntl
import gc
import json
import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import pb_runtime
from core.cases import MIB, descriptors
from pb_runtime import DeadlineExceeded, InferenceError, Runtime
from pb_runtime.connections import channel, client
from pb_runtime.connections.greeting import dial
from pb_runtime.wire import doorbell, structs
from support import wait_until

PRELUDE = "import sys, time, numpy as np, pb_runtime\n"
HOST = """
    runtime = pb_runtime.Runtime(listen=sys.argv[1])
    runtime.add("echo", lambda X: {"Y": X + 1})
    runtime.add("slow", lambda: time.sleep(600))
"""


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket
        yield Path(folder, "pb.sock")


@pytest.fixture
def start(path):
    """Runs code in a new process, which then waits to be killed."""
    with ExitStack() as started:

        def start(code):
            code = f"{PRELUDE}{textwrap.dedent(code)}\nprint('done', flush=True); time.sleep(600)"
            process = subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE)
            started.enter_context(process)
            started.callback(process.kill)
            assert process.stdout.readline() == b"done\n"
            return process

        yield start


@pytest.fixture
def host(open_runtime, path):
    def endless(PAD):
        while True:
            yield {"PAD": PAD}

    host = open_runtime(listen=path, arena_limit=64 * MIB)
    host.add("endless", endless)
    return host


def used(host):
    return host.status()["arena"]["used"]


def is_served(host):
    return next(host.stream("endless", {"PAD": 1}, timeout=60))["PAD"] == 1


def test_a_killed_client_gives_back_its_blocks_and_its_requests_end(host, start):
    process = start("""
        runtime = pb_runtime.connect(sys.argv[1])
        frame = runtime.empty(20 << 20, np.uint8)
        streams = [runtime.stream("endless", {"PAD": frame[: 1 << 20]}) for _ in range(3)]
        kept = next(streams[0])
    """)
    assert used(host) > 20 * MIB and host.status()["models"]["endless"]["pending"] == 2
    process.kill()
    wait_until(lambda: host.status()["connections"] == 0)
    assert is_served(host)
    wait_until(lambda: used(host) < MIB)


def test_a_client_that_stops_reading_is_dropped_but_keeps_its_arrays(
    host, start, monkeypatch, caplog
):
    monkeypatch.setattr(client, "UNREAD_SECONDS", 0.2)
    process = start("""
        import os, signal, threading
        runtime = pb_runtime.connect(sys.argv[1])
        frame = runtime.empty(20 << 20, np.uint8)
        print("done", flush=True)
        for _ in runtime.stream("endless", {"PAD": 0}):
            os.kill(os.getpid(), signal.SIGSTOP)
    """)
    wait_until(lambda: "had stopped reading" in caplog.text)
    assert is_served(host) and used(host) >= 20 * MIB
    process.kill()
    wait_until(lambda: used(host) < MIB)


@pytest.mark.parametrize(
    "datagram",
    [
        b"GET / HTTP/1.1",
        structs.Doorbell.pack(200, 0, 0, 0, 0),
        structs.Doorbell.pack(doorbell.INFER, 64, 1 << 60, 1, 0),
        structs.Doorbell.pack(doorbell.DONE, 0, 0, 1, 0),
        structs.Doorbell.pack(doorbell.RELEASE, 0, 0, 0, 0) + (1 << 40).to_bytes(8, "little"),
    ],
)
def test_a_client_that_talks_nonsense_is_dropped(open_runtime, path, caplog, datagram):
    host = open_runtime(listen=path)
    welcome = dial(path, 60)
    os.close(welcome.outbox_fd)
    with welcome.socket, welcome.tether:
        welcome.socket.send(datagram)
        wait_until(lambda: "dropped for a corrupt message" in caplog.text)
        assert host.status()["connections"] == 0


def test_when_the_host_dies_calls_fail_results_last_and_the_next_call_connects(start, path):
    first = start(HOST)
    with pb_runtime.connect(path) as runtime, ThreadPoolExecutor() as pool:
        frame = runtime.empty(MIB, np.uint8)
        frame[:] = 1
        result = runtime.infer("echo", {"X": frame})["Y"]
        waiting = [pool.submit(runtime.infer, "slow", {}) for _ in range(2)]
        wait_until(lambda: runtime.status()["models"]["slow"]["pending"] == 1)
        first.kill()
        for call in waiting:
            with pytest.raises(InferenceError, match="the host has exited"):
                call.result()
        first.wait()
        with pytest.raises(InferenceError, match="no runtime is listening") as raised:
            runtime.infer("echo", {"X": frame})
        assert raised.value.code == "UNAVAILABLE"
        start(HOST)  # on the stale socket
        assert (runtime.infer("echo", {"X": frame})["Y"] == result).all() and (result == 2).all()


def test_results_outlast_a_host_that_closes(open_runtime, path):
    host = open_runtime(listen=path)
    host.add("echo", lambda X: {"Y": X})
    with pb_runtime.connect(path) as runtime:
        result = runtime.infer("echo", {"X": np.ones(MIB)})["Y"]
        host.close()
        assert result.all() and not path.exists()


def test_a_timeout_holds_while_the_host_is_stopped(start, path):
    host = start(HOST)
    with pb_runtime.connect(path) as runtime:
        host.send_signal(signal.SIGSTOP)
        os.waitpid(host.pid, os.WUNTRACED)
        for x in (np.ones(1), np.ones(MIB), [1]):
            with pytest.raises(DeadlineExceeded):
                runtime.infer("echo", {"X": x}, timeout=0.1)
        with pytest.raises(DeadlineExceeded):  # it outgrows the outbox
            runtime.infer("echo", {"X": np.ones(1)}, parameters={"a": "a" * 4 * MIB}, timeout=0.1)
        host.send_signal(signal.SIGCONT)
        assert runtime.infer("echo", {"X": 1})["Y"] == 2


def test_a_thread_that_waits_to_connect_holds_up_no_timeout_and_no_close(open_runtime, path):
    with open_runtime(listen=path):
        runtime = pb_runtime.connect(path)
    wait_until(lambda: runtime._engine._link.error)
    with ThreadPoolExecutor() as pool, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as mute:
        mute.bind(str(path))
        mute.listen()
        with pytest.raises(DeadlineExceeded):
            runtime.infer("echo", {"X": 1}, timeout=0.1)
        mute.accept()[0].close()
        patient = pool.submit(runtime.status)
        with mute.accept()[0]:
            with pytest.raises(DeadlineExceeded):
                runtime.infer("echo", {"X": 1}, timeout=0.1)
            runtime.close()
            assert not patient.done()
    assert "hung up" in str(patient.exception())


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_ctrl_c_while_a_block_is_asked_for_does_not_keep_it(host, path, monkeypatch):
    with pb_runtime.connect(path) as runtime:
        reactor = runtime._engine._reactor
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            wait = reactor.wait
            patch.setattr(reactor, "wait", lambda question: interrupt(wait(question)))
            patch.setattr("pb_runtime.connections.remote._ANSWER_SECONDS", 600)
            runtime.empty(MIB)
        gc.collect()
        wait_until(lambda: used(host) == 0)


def test_ctrl_c_while_it_connects_again_leaves_no_half_made_connection(host, path, monkeypatch):
    with pb_runtime.connect(path) as runtime:
        with runtime._engine._reactor.lock:
            runtime._engine._link.interrupted()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(channel, "Mailbox", lambda *arguments, **keywords: interrupt())
            runtime.status()
        wait_until(lambda: runtime.status()["connections"] == 1)


def test_an_ended_connection_keeps_no_memory_until_a_collection(start, path):
    start("runtime = pb_runtime.Runtime(listen=sys.argv[1])")
    gc.collect()
    gc.disable()
    try:
        before = sum("memfd" in each for each in descriptors())
        with pb_runtime.connect(path) as runtime:
            runtime.empty(MIB)
        assert sum("memfd" in each for each in descriptors()) <= before
    finally:
        gc.enable()


def test_under_gevents_patches_a_connection_says_why_it_cannot_work(path):
    pytest.importorskip("gevent")
    code = f"from gevent import monkey; monkey.patch_all()\n{PRELUDE}pb_runtime.connect('x')"
    done = subprocess.run([sys.executable, "-c", code], cwd=path.parent, capture_output=True)
    assert b"gunicorn -k gthread" in done.stderr


def test_another_programs_lock_on_the_folder_does_not_keep_a_host_from_starting(start, path):
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        host = start("runtime = pb_runtime.Runtime(listen=sys.argv[1])")
    finally:
        os.close(folder)
    with pytest.raises(InferenceError, match=f"another process is listening .*pid {host.pid}"):
        Runtime(listen=path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_folder_that_cannot_be_written_to_is_refused_before_any_load(path):
    path.parent.chmod(0o755)
    code = """
        import os
        pb_runtime.Runtime(listen=sys.argv[1]).close()  # so that all is imported
        pb_runtime.Runtime._load_at_start = lambda self: sys.exit("it loads")
        os.setuid(54321)
        pb_runtime.Runtime(listen=sys.argv[1])
    """
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), path]
    assert b"cannot write to its folder" in subprocess.run(command, capture_output=True).stderr


def test_a_live_socket_and_other_files_are_left_alone(open_runtime, path):
    open_runtime(listen=path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(InferenceError, match="this process is listening there already"):
        Runtime(listen=path)
    pb_runtime.connect(path).close()
    (notes := path.with_name("notes")).write_text("kept")
    with pytest.raises(InferenceError, match="not a socket"):
        Runtime(listen=notes)
    assert notes.read_text() == "kept"
    for bad, why in ((path / "a/b", "Not a directory"), (path.with_name("x" * 120), "too long")):
        with pytest.raises(InferenceError, match=f"cannot listen on .*{why}"):
            Runtime(listen=bad)


def test_another_wire_version_is_refused(start, path, monkeypatch):
    start("runtime = pb_runtime.Runtime(listen=sys.argv[1])")
    monkeypatch.setattr(structs, "WIRE_VERSION", 99)
    with pytest.raises(InferenceError, match="this process has 99; install the same release"):
        pb_runtime.connect(path)


def test_another_program_is_not_taken_for_a_host(path):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(path))
        other.listen()
        with pytest.raises(InferenceError, match="not a pb-runtime"):
            pb_runtime.connect(path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(
    ("users", "said"),
    [((), "permission denied"), ([12345], "user 54321 may not connect"), ([54321], "connected")],
)
def test_only_listed_users_may_connect(open_runtime, path, users, said):
    path.parent.chmod(0o755)
    open_runtime(listen=path, listen_users=users)
    code = """
        import json, os
        pb_runtime.connect(sys.argv[1]).status()  # so that all is imported
        os.setuid(54321)
        try:
            pb_runtime.connect(sys.argv[1]).empty(1 << 20).fill(1)
            print(json.dumps("connected"))
        except pb_runtime.InferenceError as error:
            print(json.dumps(error.message))
    """
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), path]
    assert said in json.loads(subprocess.check_output(command))
