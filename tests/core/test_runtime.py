"""What `Runtime` loads, checks and reports, and how it closes."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from core.cases import DISPATCHER, LARGE, host_program, pid_of, run, write_cases
from pb_runtime import InferenceError
from support import IMPORTS, is_running, wait_until

CONFIG = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 2 }
output { name: "x" data_type: TYPE_FP32 dims: 2 }
"""


@pytest.fixture(scope="module")
def checked(tmp_path_factory, open_module_runtime):
    return open_module_runtime(write_cases(tmp_path_factory.mktemp("models"), config=CONFIG))


@pytest.mark.parametrize(("file", "name"), [("echo.py", "echo"), ("模型 1/model.py", "模型 1")])
def test_a_lone_file_is_a_model(tmp_path, open_runtime, file, name):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(IMPORTS + DISPATCHER)
    result = open_runtime(tmp_path / file).infer(name, {"any": [1, 2]}, request_id="copy")
    assert (result["any"].tolist(), result.id, result.parameters) == ([1, 2], "copy", {})


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({}, {}, "missing required input"),
        ({"z": np.zeros((1, 2), "f4")}, {}, "unexpected inference input 'z'"),
        ({"x": np.zeros((1, 2), "f8")}, {}, "'FP64'.*'FP32'"),
        ({"x": np.zeros((1, 3), "f4")}, {}, r"Expected \[-1,2\], got \[1,3\]"),
        ({"x": np.zeros((5, 2), "f4")}, {}, "<= 4"),
        ({"x": [[1, 2]]}, {"outputs": ["z"]}, "unexpected inference output 'z'"),
        ({"x": [[1, 2]]}, {"timeout": "soon"}, "timeout"),
        ({"x": [[1, 2]]}, {"priority": -1}, "priority"),
        ({"x": [[1, 2]]}, {"parameters": {"a": []}}, "parameters"),
        ([[1, 2]], {}, "must map names to arrays"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(checked, inputs, options, message):
    with pytest.raises(InferenceError, match=message) as caught:
        checked.infer("cases", inputs, **options)
    assert caught.value.code == "INVALID_ARG"


def test_python_numbers_take_the_declared_type(checked):
    result = run(checked, "forward", x=[[1, 2]])
    np.testing.assert_array_equal(result["x"], np.float32([[1, 2]]), strict=True)


def test_an_unknown_model_is_not_found(checked):
    with pytest.raises(InferenceError, match="'nobody'") as caught:
        checked.infer("nobody", {})
    assert caught.value.code == "NOT_FOUND"


def test_status_is_json(checked):
    status = json.loads(json.dumps(checked.status()))
    assert (status["models"]["cases"]["state"], status["arena"]["used"]) == ("READY", 0)


def test_idle_pages_go_back_to_the_kernel(tmp_path, open_runtime, monkeypatch):
    monkeypatch.setattr("pb_runtime.engine._TRIM_SECONDS", 0.02)
    runtime = open_runtime(write_cases(tmp_path))
    x = np.ones(32 * LARGE, np.float32)
    result = run(runtime, "copy", x=x)
    files = {
        link.stat().st_ino: link
        for link in Path(f"/proc/{pid_of(runtime)}/fd").iterdir()
        if "pb-arena" in os.readlink(link)
    }

    def resident():
        return sum(link.stat().st_blocks * 512 for link in files.values())

    assert resident() > x.nbytes
    del result
    wait_until(lambda: resident() <= runtime.status()["arena"]["committed"] < x.nbytes / 8)


def is_closed(runtime):
    try:
        runtime.empty(1)
    except InferenceError as error:
        return error.code == "UNAVAILABLE"
    return False


def test_close_lets_a_call_finish_and_refuses_new_ones(tmp_path, open_runtime, gate):
    runtime = open_runtime(write_cases(tmp_path))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(runtime.infer, "cases", **gate.call)
        gate.wait_for_arrival()
        closings = [pool.submit(runtime.close) for _ in range(2)]
        wait_until(lambda: is_closed(runtime))
        with pytest.raises(InferenceError, match="closed"):
            run(runtime, "forward")
        gate.open()
        assert list(call.result()) == ["gate"]
        assert [closing.result() for closing in closings] == [None, None]


def test_close_ends_a_stuck_model_and_its_call(tmp_path, open_runtime, gate):
    runtime = open_runtime(write_cases(tmp_path))
    pid = pid_of(runtime)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(runtime.infer, "cases", **gate.call)
        gate.wait_for_arrival()
        runtime.close(timeout=0.05)
        assert call.exception().code == "UNAVAILABLE"
    assert not is_running(pid)


def test_the_library_is_a_good_guest(tmp_path):
    program = """
    import logging, os, signal, subprocess, sys, threading
    import numpy

    def handlers():
        return [signal.getsignal(number) for number in signal.valid_signals()]

    before, descriptors = handlers(), os.listdir("/proc/self/fd")
    from pb_runtime import InferenceError, Runtime
    assert threading.active_count() == 1 and os.listdir("/proc/self/fd") == descriptors

    child = subprocess.Popen(["sh", "-c", "exit 7"])
    with Runtime(sys.argv[1]) as runtime:
        if not (fork := os.fork()):
            try:
                runtime.infer("cases", {})
            except InferenceError as error:
                print("refused" if "forked" in error.message else error)
            sys.exit()
        os.waitpid(fork, 0)
        assert runtime.infer("cases", {"x": 3})["x"] == 3
        assert runtime.status()["models"]["cases"]["restarts"] == 0
        assert handlers() == before and not logging.getLogger().handlers
    print(child.wait())
    """
    with host_program(program, write_cases(tmp_path)) as host:
        assert host.communicate()[0].split() == ["refused", "7"]
