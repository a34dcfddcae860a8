"""Expected values are those of Triton 2.51."""

import json

import numpy as np
import pytest

from pb_runtime import InferenceError, Runtime
from support import IMPORTS

BACKEND = """
import json, pathlib, sys
import scaling

class TritonPythonModel:
    def initialize(self, args):
        self.factor = float(pathlib.Path(pb_utils.get_model_dir(), "factor.txt").read_text())
        self.seen = args | {"model_dir": pb_utils.get_model_dir(), "path": sys.path}

    def execute(self, requests):
        [request] = requests
        y = scaling.scale(request.inputs()[0].as_numpy(), self.factor)
        seen = np.array([json.dumps(self.seen)], object)
        tensors = [pb_utils.Tensor("Y", y), pb_utils.Tensor("SEEN", seen)]
        return [pb_utils.InferenceResponse(tensors)]
"""


def write_config(root, name, config):
    (root / name / "1").mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(config)
    return root / name


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    root = tmp_path_factory.mktemp("backends")
    (root / "scale").mkdir()
    (root / "scale/model.py").write_text(IMPORTS + BACKEND)
    (root / "scale/scaling.py").write_text("def scale(x, factor): return x * factor")
    (root / "compiled").mkdir()
    (root / "compiled/libtriton_compiled.so").touch()
    return root


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, factor in {"double": "2", "triple": "3"}.items():
        (write_config(root, name, 'backend: "scale"') / "1/factor.txt").write_text(factor)
    (root / "triple/1/model.py").write_text("raise SystemExit('only the backend is imported')")
    return root


@pytest.fixture(scope="module")
def runtime(models, backends, open_module_runtime):
    return open_module_runtime(models, backend_directory=str(backends))


def test_models_share_a_python_based_backend(runtime):
    assert runtime.infer("double", {"X": np.ones(1)})["Y"] == 2
    assert runtime.infer("triple", {"X": np.ones(1)})["Y"] == 3


def test_a_python_based_backend_sees_what_it_does_in_triton(runtime, models):
    seen = json.loads(runtime.infer("double", {"X": np.ones(1)})["SEEN"][0])
    config = json.loads(seen["model_config"])
    assert seen["model_repository"] == str(models / "double")
    assert seen["model_dir"] == str(models / "double/1")
    assert not any(entry.startswith(str(models)) for entry in seen["path"])
    assert (config["backend"], config["runtime"]) == ("scale", "model.py")
    assert config["default_model_filename"] == ""


def test_the_runtime_field_of_a_python_based_backend_is_not_warned_of(tmp_path, backends, caplog):
    folder = write_config(tmp_path, "m", 'backend: "scale" runtime: "model.py"')
    (folder / "1/factor.txt").write_text("1")
    Runtime(tmp_path, backend_directory=backends).close()
    assert caplog.messages == []


@pytest.mark.parametrize("name", ["tensorrt", "compiled", "compiled/../scale"])
def test_a_missing_backend_is_named_beside_those_that_exist(tmp_path, backends, name):
    write_config(tmp_path, "m", f'backend: "{name}"')
    with pytest.raises(
        InferenceError, match=f"no backend '{name}'.* python, pytorch, scale"
    ) as caught:
        Runtime(tmp_path, backend_directory=backends)
    assert caught.value.code == "UNSUPPORTED"


@pytest.mark.parametrize(
    ("directory", "hint"), [(None, "--backend-directory"), ("absent", "absent is not a folder")]
)
def test_a_missing_backend_says_how_to_supply_it(tmp_path, directory, hint):
    write_config(tmp_path, "m", 'backend: "scale"')
    with pytest.raises(InferenceError, match=hint):
        Runtime(tmp_path, backend_directory=directory)
