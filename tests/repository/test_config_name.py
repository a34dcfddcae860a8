"""configs/NAME.pbtxt takes the place of config.pbtxt, for the deployment that names it."""

import subprocess
import sys

import numpy as np
import pytest

from pb_runtime import InferenceError, Runtime
from pb_runtime.cli import main
from support import wait_until, write_model

SOURCE = """
import json

class TritonPythonModel:
    def initialize(self, args):
        names = sorted(json.loads(args["model_config"])["parameters"])
        self.names = np.array([" ".join(names)], object)
        print("parameters:", *names, flush=True)

    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", self.names)]) for _ in requests]
"""
TENSORS = """
input { name: "X" data_type: TYPE_INT64 dims: 1 }
output { name: "Y" data_type: TYPE_STRING dims: 1 }
"""
INPUTS = {"X": np.array([1])}


def config(mark):
    return f'{TENSORS} parameters {{ key: "{mark}" value {{ string_value: "" }} }}'


def write_named(folder, name, text=None):
    (folder / "configs").mkdir(exist_ok=True)
    (folder / "configs" / f"{name}.pbtxt").write_text(text or config(name))


def chosen(runtime, name="m"):
    return runtime.infer(name, INPUTS)["Y"][0].decode()


@pytest.fixture
def folder(tmp_path):
    folder = write_model(tmp_path, "m", SOURCE, config("default"))
    write_named(folder, "edge")
    write_named(folder, "config")
    return folder


@pytest.mark.parametrize(
    ("name", "expected"), [("edge", "edge"), ("config", "config"), (None, "default")]
)
def test_it_replaces_the_config_of_each_model_that_has_it(folder, open_runtime, name, expected):
    write_model(folder.parent, "plain", SOURCE, config("default"))
    runtime = open_runtime(folder.parent, model_config_name=name)
    assert (chosen(runtime), chosen(runtime, "plain")) == (expected, "default")


def test_each_load_chooses_anew(folder, open_runtime):
    runtime = open_runtime(folder, model_config_name="late")
    write_named(folder, "late")
    runtime.load("m")
    assert chosen(runtime) == "late"


def test_each_poll_chooses_anew(folder):
    pytest.importorskip("uvloop")
    from serving import Server

    flags = ("--model-config-name=edge", "--model-control-mode=poll", "--repository-poll-secs=0.1")
    with Server(folder.parent, *flags) as server:

        def served():
            return server.request("POST", "/v2/models/m/generate", {"X": 1}).json()["Y"]

        assert served() == "edge"
        (folder / "configs/edge.pbtxt").unlink()
        wait_until(lambda: served() == "default")


def test_smoke_takes_the_name(folder):
    command = [sys.executable, "-m", "pb_runtime", "smoke", folder, "--model-config-name=edge"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "parameters: edge" in done.stdout + done.stderr


def test_a_stand_in_is_held_to_the_named_config(folder, model_runtime):
    write_named(folder, "wide", TENSORS.replace("INT64 dims: 1", "INT64 dims: 2"))
    stand_ins = {"m": lambda X: {"Y": np.array([b"fake"])}}
    runtime = model_runtime(folder, model_config_name="wide", stand_ins=stand_ins)
    assert runtime.infer("m", {"X": np.array([1, 2])})["Y"][0] == b"fake"


def test_a_broken_one_fails_the_load_under_its_own_name(folder):
    write_named(folder, "edge", "max_batchsize: 1")
    with pytest.raises(InferenceError, match=r"configs/edge\.pbtxt:1"):
        Runtime(folder, model_config_name="edge")


@pytest.mark.parametrize("name", ["two words", "../config", "edge.pbtxt"])
def test_a_name_that_is_no_files_name_is_refused(folder, capsys, name):
    with pytest.raises(ValueError, match=r"NAME of configs/NAME\.pbtxt"):
        Runtime(folder, model_config_name=name)
    with pytest.raises(SystemExit, match="2"):
        main(["smoke", str(folder), f"--model-config-name={name}"])
    assert "NAME of configs/NAME.pbtxt" in capsys.readouterr().err
