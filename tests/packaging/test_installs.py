"""What pip resolves in a new venv, beside an application's own pins, runs a model."""

import json
import os
import subprocess
import sys
import venv
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from differential.backends import Triton
from support import write_model

pytestmark = [pytest.mark.installs, pytest.mark.timeout(600)]

MODEL = """\
import triton_python_backend_utils as pb_utils

def execute(requests):
    x = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + 1)])]
"""
CONFIG = """\
input { name: "X", data_type: TYPE_INT32, dims: 1 }
output { name: "Y", data_type: TYPE_INT32, dims: 1 }
parameters { key: "colour", value { string_value: "red" } }
"""
# The server's schema needs no grpcio, so it is checked beside every protobuf too.
PROGRAM = """\
import importlib.util
from pb_runtime.server.grpc.schema import service_pb2
assert importlib.util.find_spec("grpc") is None
assert service_pb2.LogSettingsResponse.SettingValue(uint32_param=7).uint32_param == 7
"""
TRITON_MODEL = """\
import json
import numpy as np
import c_python_backend_utils, pb_stub
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        report = {
            "pb_stub": pb_stub.__file__,
            "utils": pb_utils.__file__,
            "compiled": c_python_backend_utils.__spec__.origin,
        }
        tensor = pb_utils.Tensor("REPORT", np.array([json.dumps(report)], object))
        return [pb_utils.InferenceResponse([tensor])]
"""
TRITON_CONFIG = """\
backend: "python"
input { name: "X", data_type: TYPE_INT32, dims: 1 }
output { name: "REPORT", data_type: TYPE_STRING, dims: 1 }
parameters { key: "EXECUTION_ENV_PATH", value { string_value: "HOME" } }
"""


def install(home, *requirements):
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home, "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--only-binary=:all:", *requirements], check=True)


@pytest.mark.parametrize(
    "pins",
    [
        "protobuf==5.*",
        "protobuf==6.32.*",  # older than the protobuf that generated the newest tritonclient
        "protobuf==7.*",
        "protobuf==3.20.* tritonclient==2.51.*",  # the oldest that we allow
    ],
)
def test_the_core_loads_configs_and_brings_no_grpcio(wheel, tmp_path, pins):
    if "2.51" in pins and sys.version_info >= (3, 13):
        pytest.skip("this tritonclient needs NumPy 1, which has no build for this Python")
    home, models = tmp_path / "venv", tmp_path / "models"
    install(home, wheel, *pins.split())
    subprocess.run([home / "bin/python", "-c", PROGRAM], cwd=tmp_path, check=True)

    def run(*arguments):
        command = [home / "bin/pb-runtime", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    write_model(models, "good", MODEL, CONFIG)
    write_model(models, "misspelt", MODEL, "max_batchsize: 1")
    good, misspelt = json.loads(run("smoke", models, "--json").stdout)["models"]
    assert len(good["requests"][0]["responses"][0]["Y"]["values"]) == 1
    assert 'did you mean "max_batch_size"?' in misspelt["errors"][0]["message"]

    refusal = run("serve", f"--model-repository={models}").stderr
    assert "ngh2" in refusal
    assert "pip install 'pb-runtime[server]'" in refusal


def test_the_server_extra_answers_grpc_beside_an_older_protobuf(wheel, tmp_path):
    home, models = tmp_path / "venv", tmp_path / "models"
    install(home, f"{wheel}[server]", "protobuf==6.32.*")
    write_model(models, "good", MODEL, CONFIG)
    with closing(Triton(models, f"{home}/bin/pb-runtime serve")) as server:
        assert server.infer("good", {"X": np.array([41], np.int32)})["Y"].tolist() == [42]


@pytest.mark.skipif(not os.environ.get("PB_TRITONSERVER"), reason="PB_TRITONSERVER is not set")
def test_triton_keeps_its_own_utils_where_the_wheel_is_installed(wheel, tmp_path):
    home, models = tmp_path / "venv", tmp_path / "models"
    install(home, wheel, "numpy<2")  # with NumPy 2, Triton 2.51 answers with empty tensors
    write_model(models, "where", TRITON_MODEL, TRITON_CONFIG.replace("HOME", str(home)))
    with closing(Triton(models, os.environ["PB_TRITONSERVER"])) as triton:
        report = triton.infer("where", {"X": np.zeros(1, np.int32)}).report()
    assert Path(report["pb_stub"]).is_relative_to(home)
    assert Path(report["utils"]).parts[-2:] == ("python", "triton_python_backend_utils.py")
    assert report["compiled"] == "built-in"
