"""Poll mode. The tests take the looks themselves, so that each state of the files is seen."""

import shutil
import threading

import pytest

from pb_runtime import InferenceError
from pb_runtime.loading.poller import Poller
from support import wait_until, write_model

ANSWER = "@pb_utils.batched\ndef execute(X): return {{'Y': X * {}}}\n"


class Watched:
    def __init__(self, runtime):
        self.runtime = runtime
        self.poller = Poller(runtime._engine._catalog, 1)

    def settle(self):
        wait_until(lambda: not self.poller.look())

    def answer(self, name="m"):
        return self.runtime.infer(name, {"X": [1]})["Y"].item()


@pytest.fixture
def watched(tmp_path, open_runtime):
    write_model(tmp_path, "m", ANSWER.format(1))
    return Watched(open_runtime(tmp_path, in_process=True))


def test_an_edit_takes_over_without_failing_a_request(tmp_path, open_runtime):
    write_model(tmp_path, "m", ANSWER.format(1))
    watched = Watched(open_runtime(tmp_path))
    poller = Poller(watched.runtime._engine._catalog, 0.01)
    poller.start()
    write_model(tmp_path, "m", ANSWER.format(2))
    answers = {1}
    wait_until(lambda: answers.add(watched.answer()) or 2 in answers)
    poller.stop()
    assert answers == {1, 2}
    assert "pb-poller" not in [thread.name for thread in threading.enumerate()]


def test_a_broken_edit_logs_once_and_the_old_model_serves(tmp_path, watched, caplog):
    write_model(tmp_path, "m", "def execute(:")
    for _ in range(3):
        watched.settle()
    [record] = caplog.records
    assert "SyntaxError" in record.message
    assert watched.answer() == 1
    write_model(tmp_path, "m", ANSWER.format(3))
    watched.settle()
    assert watched.answer() == 3


def test_files_that_are_still_changing_and_strays_are_left_alone(tmp_path, watched, caplog):
    caplog.set_level("INFO", "pb_runtime")
    for stray in ("README.md", "1/.model.py.swp", "1/model.py~", ".DS_Store"):
        (tmp_path / "m" / stray).touch()
    watched.settle()
    for size in range(1, 5):
        (tmp_path / "m/1/weights").write_bytes(bytes(size))
        watched.poller.look()
    watched.settle()
    assert caplog.messages == [
        f"reloading model 'm', because {tmp_path}/m/1/weights has changed",
        "loaded model 'm', version 1",
    ]


def test_logs_and_caches_neither_cause_a_reload_nor_hold_one_up(tmp_path, watched):
    def write_and_look():
        for name in ("calls.log", "1/calls.log.1", "1/logs/today.txt", "1/hf_cache/kernel.py"):
            (tmp_path / "m" / name).parent.mkdir(exist_ok=True)
            with (tmp_path / "m" / name).open("a") as file:
                file.write("x")
        return watched.poller.look()

    assert not write_and_look()
    write_model(tmp_path, "m", ANSWER.format(2))
    wait_until(lambda: not write_and_look())
    assert watched.answer() == 2
    (tmp_path / "m/1/logs/__init__.py").touch()  # a package is code, whatever its name
    assert watched.poller.look()


def test_a_file_that_never_settles_is_named_once(tmp_path, watched, caplog):
    for size in range(25):
        (tmp_path / "m/1/calls.csv").write_bytes(bytes(size))
        watched.poller.look()
    [message] = caplog.messages
    assert message == f"model 'm' is not reloaded while {tmp_path}/m/1/calls.csv keeps changing"


def test_models_come_and_go_down_to_an_empty_repository(tmp_path, watched):
    write_model(tmp_path, "new", ANSWER.format(5))
    watched.settle()
    assert watched.answer("new") == 5
    for name in ("m", "new"):
        shutil.rmtree(tmp_path / name)
    watched.settle()
    with pytest.raises(InferenceError, match="no available versions"):
        watched.answer()


def test_a_repository_that_vanishes_keeps_its_models(tmp_path, watched, caplog):
    shutil.rmtree(tmp_path)
    for _ in range(3):
        watched.settle()
    assert watched.answer() == 1
    assert len(caplog.records) == 1


def test_a_model_that_writes_into_its_folder_does_not_reload_for_ever(tmp_path, watched):
    writes = "with open(pb_utils.get_model_dir() + '/cache', 'a') as file: file.write('x')\n"
    write_model(tmp_path, "m", writes + ANSWER.format(2))
    watched.settle()
    assert (tmp_path / "m/1/cache").read_text() == "xx"


def test_an_ensemble_loads_once_its_step_arrives(tmp_path, watched):
    (tmp_path / "chain").mkdir()
    (tmp_path / "chain/config.pbtxt").write_text("""platform: "ensemble"
        input { name: "X" data_type: TYPE_INT64 dims: 1 }
        output { name: "Y" data_type: TYPE_INT64 dims: 1 }
        ensemble_scheduling { step { model_name: "step" model_version: -1
            input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }""")
    watched.settle()
    write_model(tmp_path, "step", ANSWER.format(7))
    watched.settle()
    assert watched.answer("chain") == 7
