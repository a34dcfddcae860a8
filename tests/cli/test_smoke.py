"""`pb-runtime smoke`, run as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from pb_runtime.cli import main

COMMAND = [sys.executable, "-m", "pb_runtime"]
X_TO_Y = """
input [{ name: "X" data_type: TYPE_FP32 dims: [2] }]
output [{ name: "Y" data_type: TYPE_FP32 dims: [2] }]
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"
DOUBLE = "def execute(self, requests):\n    return [reply(Y=get(r, 'X') * 2) for r in requests]\n"
PRELUDE = """\
import os
import numpy as np
import triton_python_backend_utils as pb_utils

def get(request, name):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()

def reply(**arrays):
    return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in arrays.items()])

class TritonPythonModel:
"""

MODELS = {
    "chatty": (
        X_TO_Y,
        DOUBLE + "def initialize(self, args):\n"
        "    os.write(1, b'printed by the model\\n')\n"
        "    pb_utils.Logger.log_info('logged by the model')",
    ),
    "types": (
        """max_batch_size: 4
        input [{ name: "S" data_type: TYPE_STRING dims: [-1] },
               { name: "N" data_type: TYPE_INT64 dims: [2] },
               { name: "H" data_type: TYPE_BF16 dims: [1] },
               { name: "MAYBE" data_type: TYPE_BOOL dims: [1] optional: true }]""",
        "def execute(self, requests):\n"
        "    return [reply(F=np.array([np.nan, 1]), B=np.array([b'\\xff'], object))]",
    ),
    "endless": (
        DECOUPLED,
        "def execute(self, requests):\n"
        "    sender = requests[0].get_response_sender()\n"
        "    while not sender.is_cancelled():\n"
        "        sender.send(reply(Y=np.ones(1)))\n"
        "    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)",
    ),
    "sequence": (
        X_TO_Y + "sequence_batching {}",
        "def execute(self, requests):\n"
        "    return [reply(Y=np.float32([r.flags(), r.correlation_id()])) for r in requests]",
    ),
    "pipeline": (
        X_TO_Y
        + """platform: "ensemble" ensemble_scheduling { step {
            model_name: "sequence" model_version: -1
            input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }""",
        None,
    ),
    "typo": ("max_batchsize: 1", DOUBLE),
    "raises": (X_TO_Y, "def execute(self, requests):\n    raise ValueError('[/no] markup')"),
    "crashes": (X_TO_Y, "def execute(self, requests):\n    os.kill(os.getpid(), 9)"),
    "unready": (X_TO_Y, DOUBLE + "def is_ready(self):\n    return False"),
    "bad_end": (X_TO_Y, DOUBLE + "def finalize(self):\n    raise OSError('cannot flush')"),
}


def write_model(repository, name, config, methods):
    folder = repository / name
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    if methods:
        (folder / "1/model.py").write_text(PRELUDE + textwrap.indent(methods, "    "))
    return folder


def smoke(*arguments):
    return subprocess.run([*COMMAND, "smoke", *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (config, methods) in MODELS.items():
        write_model(root, name, config, methods)
    return root


@pytest.fixture(scope="module")
def run(repository):
    return smoke(repository, "--json")


@pytest.fixture(scope="module")
def models(run):
    return {model["name"]: model for model in json.loads(run.stdout)["models"]}


def test_failing_models_do_not_hide_the_others(run, models):
    assert run.returncode == 1
    assert json.loads(run.stdout)["passed"] is False
    passed = {name for name, model in models.items() if model["passed"]}
    assert passed == {"chatty", "types", "endless", "sequence", "pipeline"}


@pytest.mark.parametrize(
    ("name", "stage", "phrase"),
    [
        ("typo", "load", 'did you mean "max_batch_size"'),
        ("raises", "infer", "ValueError"),
        ("crashes", "infer", "SIGKILL"),
        ("unready", "ready", "is_ready()"),
        ("bad_end", "finalize", "cannot flush"),
    ],
)
def test_a_failure_names_its_stage_and_cause(models, name, stage, phrase):
    [error] = models[name]["errors"]
    assert error["stage"] == stage
    assert phrase in error["message"]


def test_with_json_prints_and_logs_go_to_stderr(run):
    assert "printed by the model" in run.stderr
    assert "INFO [chatty] logged by the model" in run.stderr
    assert "by the model" not in run.stdout


def test_required_inputs_are_made_from_the_config(models):
    assert models["types"]["requests"][0]["inputs"] == {
        "S": {"dtype": "BYTES", "shape": [1, 1], "values": ["smoke test"]},
        "N": {"dtype": "INT64", "shape": [1, 2], "values": [1, 1]},
        "H": {"dtype": "BF16", "shape": [1, 1], "values": [1.0]},
    }


def test_values_that_json_lacks_become_strings(models):
    [outputs] = models["types"]["requests"][0]["responses"]
    assert outputs["F"]["values"] == ["nan", 1.0]
    assert outputs["B"]["values"] == ["\\xff"]


def test_an_endless_stream_is_cancelled(models):
    assert len(models["endless"]["requests"][0]["responses"]) == 1000
    assert "cancelled" in models["endless"]["notes"][0]


@pytest.mark.parametrize("name", ["sequence", "pipeline"])
def test_a_sequence_gets_an_id_a_start_and_an_end(models, name):
    answers = [request["responses"][0]["Y"]["values"] for request in models[name]["requests"]]
    assert answers == [[1, 1], [0, 1], [2, 1]]


def test_a_given_input_reaches_the_model_and_sets_the_batch_size(tmp_path):
    config = X_TO_Y + 'max_batch_size: 2 input { name: "Z" data_type: TYPE_INT8 dims: [1] }'
    np.save(tmp_path / "x.npy", np.float32([[1, 2], [3, 4]]))
    run = smoke(write_model(tmp_path, "double", config, DOUBLE), f"--input=X={tmp_path}/x.npy")
    assert run.returncode == 0, run.stdout
    assert "PASS double" in run.stdout
    assert "Y  FP32 [2, 2]  2 4 6 8" in run.stdout
    assert "Z  INT8 [2, 1]" in run.stdout


def test_a_traceback_is_shown_with_its_source_line(repository):
    run = smoke(repository / "raises")
    assert run.returncode == 1
    assert "raise ValueError('[/no] markup')" in run.stdout
    assert "1 failed: raises" in run.stdout


def test_an_interrupt_ends_the_run_and_its_stub(tmp_path):
    stuck = "def initialize(self, args):\n    print(os.getpid())\n    os.read(os.pipe()[0], 1)\n"
    folder = write_model(tmp_path, "stuck", "", stuck + DOUBLE)
    # A shell makes the jobs that it starts in the background ignore SIGINT.
    command = ["env", "--default-signal=INT", *COMMAND, "smoke", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        stub = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not os.path.exists(f"/proc/{stub}")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("", "COMMAND"),
        ("smoke", "PATH"),
        ("smoke nowhere", "nowhere does not exist"),
        ("smoke chatty --input X", "takes NAME=FILE.npy"),
        ("smoke chatty --input X=gone.npy", "cannot read gone.npy"),
        ("smoke chatty --input X=text.npy", "not a usable .npy file"),
        ("smoke chatty --input X=objects.npy", "dtype=bytes"),
        ("smoke chatty --input X=complex.npy", "complex128"),
        ("smoke chatty --input X=x.npy --input X=x.npy", "twice"),
        ("smoke chatty --input x=x.npy", "there are ['X']"),
        ("smoke chatty --expect y=x.npy", "there are ['Y']"),
        ("smoke chatty --shape X:2x3", "takes NAME:3,224,224"),
        ("smoke chatty --parameter top_k", "takes NAME=VALUE"),
        ("smoke chatty --parameter k=1 --parameter k=2", "twice"),
        ("smoke chatty --parameter sequence_id=1", "reserved"),
        ("smoke chatty --repeat -1", "0 or more"),
        ("smoke chatty --timeout 1 --debug", "cannot end a model"),
        ("smoke chatty --rtol nan", "0 or more"),
        ("smoke chatty --input-data gone.json", "cannot read gone.json"),
    ],
)
def test_wrong_usage_exits_with_2(repository, tmp_path, monkeypatch, capsys, arguments, phrase):
    monkeypatch.chdir(tmp_path)
    os.symlink(repository / "chatty", "chatty")
    np.save("x.npy", np.float32([1, 2]))
    np.save("objects.npy", np.array([b"a"], object))
    np.save("complex.npy", np.array([1j]))
    (tmp_path / "text.npy").write_text("1, 2")
    with pytest.raises(SystemExit) as exit:
        main(arguments.split())
    assert exit.value.code == 2
    assert phrase in capsys.readouterr().err


def test_version_needs_neither_numpy_nor_rich():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--version"],
        capture_output=True,
        text=True,
    )
    assert run.stdout.startswith("pb-runtime 0.")
    assert not {"numpy", "rich"} & set(run.stderr.split())
