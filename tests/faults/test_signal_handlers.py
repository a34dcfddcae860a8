"""close() from a signal handler, at each line of a call in turn, and with real signals."""

import os
import signal
import subprocess
import time

import numpy as np
import pytest

from core.cases import LARGE, host_program, write_cases
from faults.test_interrupts import Interrupter
from pb_runtime import InferenceError, Runtime
from support import wait_until, write_model

FINALIZES = "def finalize(): open(pb_utils.get_model_dir() + '/finalized', 'w').close()"


@pytest.mark.parametrize("then", ["exits", "returns"])
def test_close_at_any_line_of_a_call_runs_finalize(tmp_path, then):
    mark = write_cases(tmp_path, FINALIZES) / "1/finalized"
    x, outcomes = np.ones(LARGE, np.float32), set()

    def handler():
        started = time.monotonic()
        runtime.close(timeout=40)
        assert mark.exists() and time.monotonic() < started + 30, interrupter.line
        if then == "exits":
            raise SystemExit

    def call():
        try:
            assert (runtime.infer("cases", {"x": x}, timeout=60)["x"] == 1).all()
            outcomes.add("answered")
        except InferenceError as error:
            assert (then, error.code) == ("returns", "UNAVAILABLE"), interrupter.line
            outcomes.add("refused")

    interrupter = Interrupter(handler, SystemExit)
    while True:
        mark.unlink(missing_ok=True)
        with Runtime(tmp_path, in_process=True) as runtime:
            if not interrupter.run(call):
                break
    assert len(interrupter.tried) > 200
    assert outcomes == ({"answered"} if then == "exits" else {"answered", "refused"})


@pytest.mark.parametrize("seconds", [0, 0.05], ids=["busy", "waiting"])
def test_a_sigterm_handler_closes_a_host_that_is_in_a_call(tmp_path, seconds):
    program = """
    import signal, sys
    from pb_runtime import Runtime

    runtime = Runtime(sys.argv[1])
    signal.signal(signal.SIGTERM, lambda *_: (runtime.close(timeout=100), sys.exit(7)))
    for number in range(1 << 60):
        runtime.infer("cases", {}, request_id="nap")
        if number == 3:
            print(flush=True)
    """
    nap = f"\ndef nap(request): return time.sleep({seconds}) or answer()"
    mark = write_cases(tmp_path, FINALIZES + nap) / "1/finalized"
    with host_program(program, tmp_path, stderr=subprocess.PIPE) as host:
        host.stdout.readline()
        host.terminate()
        assert (host.wait(60), host.stderr.read()) == (7, "")
    assert mark.exists()


def test_a_stopped_host_blames_no_stub_and_expires_no_sequence(tmp_path):
    program = """
    import sys
    from pb_runtime import Runtime

    with Runtime(sys.argv[1]) as runtime:
        runtime.infer("chat", {}, sequence_id=1, sequence_start=True)
        runtime.infer("cases", {"gate": sys.argv[2]}, request_id="hold")
        runtime.infer("chat", {}, sequence_id=1, sequence_end=True)
        print(runtime.status()["models"]["cases"]["restarts"])
    """
    limit = 'parameters { key: "PB_EXECUTE_TIMEOUT" value { string_value: "2" } }'
    root, gate = tmp_path / "models", tmp_path / "gate"
    write_cases(root, config=limit)
    write_cases(root, "", "chat", "sequence_batching { max_sequence_idle_microseconds: 2000000 }")
    with host_program(program, root, gate) as host:
        wait_until(gate.with_suffix(".reached").exists)
        os.kill(host.pid, signal.SIGSTOP)
        time.sleep(2.5)  # past both limits
        os.kill(host.pid, signal.SIGCONT)
        time.sleep(0.3)  # for both clocks to be read, while the model is still running
        gate.touch()
        assert host.stdout.readline() == "0\n"


@pytest.mark.parametrize("patch", ["all", "thread", "select", "subprocess"])
def test_under_gevents_patches_a_runtime_says_why_it_cannot_work(tmp_path, patch):
    pytest.importorskip("gevent")
    program = f"""
    from gevent import monkey; monkey.patch_{patch}()
    import sys, pb_runtime

    try:
        pb_runtime.Runtime(sys.argv[1])
    except pb_runtime.InferenceError as error:
        print(error.code, "gevent" in error.message)
    """
    with host_program(program, write_cases(tmp_path)) as host:
        assert host.stdout.readline() == "UNSUPPORTED True\n"


def test_gevents_queues_do_not_replace_the_runtimes(tmp_path):
    pytest.importorskip("gevent")
    program = """
    from gevent import monkey; monkey.patch_queue()
    import sys, numpy, pb_runtime

    with pb_runtime.Runtime(sys.argv[1]) as runtime:
        print(runtime.infer("ones", {}, timeout=30)["Y"].sum())
    """
    ones = "pb_utils.InferenceResponse([pb_utils.Tensor('Y', np.ones(1 << 22))])"
    write_model(tmp_path, "ones", f"def execute(requests): return [{ones}]")
    with host_program(program, tmp_path) as host:
        assert host.stdout.readline() == f"{1 << 22}.0\n"
