"""What a model finds in its process."""

import json
import logging
import os
import subprocess

import pytest

from core.cases import descriptors, host_program, pid_of, run, write_cases
from support import wait_until, write_model

CASES = """
import ctypes, sys

def modules(request):
    return answer(names=list(sys.modules))

def speak(request):
    print("héllo 世界 🙂", end="")
    print("привет", file=sys.stderr, end="")
    ctypes.CDLL(None).printf(b" and C")
    return answer()

def log(request):
    pb_utils.Logger.log_warn("警告 100%s")
    for index in range(2000):
        pb_utils.Logger.log_info(f"{index} " + "x" * 200)
    return answer()

def standard_files(request):
    return answer(x=[os.readlink(f"/proc/self/fd/{fd}") for fd in range(3)])
"""

LIFE = """
import json, pathlib

def note(text):
    with open(pathlib.Path(__file__).with_name("life.txt"), "a") as file:
        print(text, file=file)

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        note("auto_complete_config")
        config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [1]})
        return config

    def initialize(self, args):
        note("initialize:" + json.loads(args["model_config"])["input"][0]["name"])

    def execute(self, requests):
        note("execute")
        return [pb_utils.InferenceResponse([]) for _ in requests]

    def finalize(self):
        note("finalize")
"""


def test_the_hooks_run_once_each_and_in_order(tmp_path, open_runtime):
    folder = write_model(tmp_path, "m", LIFE)
    runtime = open_runtime(folder)
    runtime.infer("m", {"x": [1]})
    runtime.close()
    life = (folder / "1/life.txt").read_text().split()
    assert life == ["auto_complete_config", "initialize:x", "execute", "finalize"]


@pytest.mark.parametrize("ending", ["pass", "del runtime; sys.stdin.read()"], ids=["exit", "drop"])
def test_a_runtime_that_is_never_closed_still_finalizes(tmp_path, ending):
    folder = write_model(tmp_path, "m", LIFE)
    program = f"import sys, pb_runtime; runtime = pb_runtime.Runtime(sys.argv[1]); {ending}"
    life = folder / "1/life.txt"
    with host_program(program, folder, stderr=subprocess.PIPE) as host:
        wait_until(lambda: life.exists() and "finalize" in life.read_text())
        assert host.communicate() == ("", "")
        assert host.returncode == 0


def test_a_stub_imports_no_host_code(runtime):
    names = [name.decode().split(".") for name in run(runtime, "modules")["names"]]
    ours = {name[1] for name in names if name[0] == "pb_runtime" and len(name) > 1}
    assert {"arena", "wire"} <= ours <= {"arena", "wire", "gpu", "errors", "linux", "queues"}
    assert not {name[0] for name in names} & {"google", "grpc", "tritonclient", "rich", "asyncio"}


def test_a_stub_holds_none_of_the_hosts_files(tmp_path, open_runtime):
    with open(tmp_path / "private", "w") as file:
        os.set_inheritable(file.fileno(), True)
        pid = pid_of(open_runtime(write_cases(tmp_path)))
    assert file.name not in descriptors(pid)
    assert os.getpgid(pid) == pid


def test_print_appears_at_once_in_any_language(tmp_path, open_runtime, monkeypatch, capfd):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}.items():
        monkeypatch.setenv(name, value)
    run(open_runtime(write_cases(tmp_path, CASES)), "speak")
    assert capfd.readouterr() == ("héllo 世界 🙂 and C", "привет")


def test_a_host_without_standard_streams_gives_its_stubs_harmless_ones(tmp_path):
    program = """
    import json, os, sys
    from pb_runtime import Runtime

    report = os.fdopen(os.dup(1), "w")
    os.closerange(0, 3)
    with report, Runtime(sys.argv[1]) as runtime:
        files = runtime.infer("cases", {}, request_id="standard_files")["x"]
        json.dump([name.decode() for name in files], report)
    """
    with host_program(program, write_cases(tmp_path, CASES)) as host:
        assert json.load(host.stdout) == [os.devnull] * 3


def test_every_log_record_reaches_logging_in_order(runtime, caplog):
    caplog.set_level(logging.INFO, "pb_runtime.model.cases")
    run(runtime, "log")
    wait_until(lambda: len(caplog.records) == 2001)
    assert caplog.record_tuples[0] == ("pb_runtime.model.cases", logging.WARNING, "警告 100%s")
    assert [int(text.split()[0]) for text in caplog.messages[1:]] == list(range(2000))


def test_an_edit_to_a_sibling_shows_at_the_next_load(tmp_path, open_runtime):
    source = "import helper\ndef value(request): return answer(x=helper.VALUE)"
    helper = write_cases(tmp_path, source) / "1/helper.py"
    helper.write_text("VALUE = 1")
    written = helper.stat().st_mtime
    runtime = open_runtime(tmp_path)
    helper.write_text("VALUE = 2")
    os.utime(helper, (written, written))
    runtime.load("cases")
    assert run(runtime, "value")["x"] == 2
