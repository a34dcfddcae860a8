"""A clone made without git-lfs has pointers in place of files, and the error says so."""

import numpy as np
import pytest

from pb_runtime import InferenceError, Runtime
from support import write_model

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4000\n"
MODEL = "def execute(requests): return [pb_utils.InferenceResponse([]) for _ in requests]"
WARMUP = """
    input { name: "X" data_type: TYPE_FP32 dims: -1 }
    model_warmup {
      inputs { key: "X" value { data_type: TYPE_FP32 dims: %d input_data_file: "x" } }
    }
"""
ENVIRONMENT = """
    parameters {
      key: "EXECUTION_ENV_PATH"
      value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" }
    }
"""


def write(root, file, config):
    path = write_model(root, "m", MODEL, config) / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(POINTER)


@pytest.mark.parametrize(
    ("file", "config"),
    [("config.pbtxt", None), ("env.tar.gz", ENVIRONMENT), ("warmup/x", WARMUP % 1000)],
    ids=["config", "environment", "warm-up"],
)
def test_a_pointer_is_named(tmp_path, file, config):
    write(tmp_path, file, config)
    with pytest.raises(InferenceError, match=f"m/{file}: it is a Git LFS pointer"):
        Runtime(tmp_path)


def test_a_pointer_that_fills_its_warm_up_tensor_loads_with_a_warning(tmp_path, caplog):
    write(tmp_path, "warmup/x", WARMUP % 2)
    with Runtime(tmp_path):
        assert "warmup/x, but it is a Git LFS pointer" in caplog.text


@pytest.mark.parametrize("file", ["model.onnx", "weights.bin"])
def test_a_pointer_in_place_of_a_graph_or_its_weights_is_named(tmp_path, file):
    onnx = pytest.importorskip("onnx")
    make, folder = onnx.helper, tmp_path / "m/1"
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1000]) for name in "XY")
    weights = onnx.numpy_helper.from_array(np.ones(1000, np.float32), "W")
    graph = make.make_graph([make.make_node("Add", ["X", "W"], ["Y"])], "g", [x], [y], [weights])
    model = make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)])
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    (folder / file).write_text(POINTER)
    with pytest.raises(InferenceError, match=f"Git LFS pointer stands in place of {file};"):
        Runtime(tmp_path)
