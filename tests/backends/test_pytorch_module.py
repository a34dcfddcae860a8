"""Triton's Python runtime: a model.py that holds an `nn.Module`."""

import re

import pytest

from backends.batching import together
from pb_runtime import InferenceError

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

from backends.torch_models import (  # noqa: E402
    IN_THREES,
    PYTHON_RUNTIME,
    listed,
    parameters,
    signature,
    write_module,
    write_script,
)

# One thread of each kind is this runtime's default, and would stay set in the tests' process.
EAGER = parameters(
    TORCH_COMPILE_OPTIONAL_PARAMETERS='{"disable": true}',
    NUM_THREADS=torch.get_num_threads(),
    NUM_INTEROP_THREADS=torch.get_num_interop_threads(),
)
SCALE = """
class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.ones(1))
        self.dropout = torch.nn.Dropout(1.0)

    def forward(self, x):
        return self.dropout(x * self.factor)
"""


@pytest.fixture
def start(tmp_path, open_runtime):
    return lambda: open_runtime(tmp_path, in_process=True)


def test_the_module_gets_its_weights_and_is_compiled(tmp_path, open_runtime):
    source = SCALE.rstrip() + " + 100 * torch.compiler.is_compiling()"
    config = PYTHON_RUNTIME + IN_THREES + signature()
    path = write_module(tmp_path, "m", source, config)
    torch.save({"factor": torch.tensor([3.0])}, path.with_suffix(".pt"))
    results = together(
        open_runtime(tmp_path), "m", *(({"X": x}, None) for x in ([[1]], [[2], [3]]))
    )
    assert [each["Y"].tolist() for each in results] == [[[103]], [[106], [109]]]


def test_tensors_go_by_the_configs_order_alone(tmp_path, start):
    source = """
    class Net(torch.nn.Module):
        def forward(self, *given):
            return given[0] - given[1], given[0]
    """
    config = PYTHON_RUNTIME + EAGER + signature("IN__1 IN__0", "OUT__1 OUT__0")
    write_module(tmp_path, "m", source, config)
    assert listed(start().infer("m", {"IN__1": [5], "IN__0": [2]})) == {
        "OUT__1": [3],
        "OUT__0": [5],
    }


def test_a_class_of_the_files_own_wins_over_imported_ones_and_helpers(tmp_path, start):
    source = """
    from torch.nn import Dropout
    from torch_layers import Abs

    class Block(torch.nn.Module):
        def __init__(self, width): ...

    class Net(torch.nn.Module):
        def forward(self, x):
            return {"more": Abs()(x) + 1, "less": x - 1}
    """
    config = 'backend: "pytorch"' + EAGER + signature("X", "less more")
    path = write_module(tmp_path, "m", source, config)
    path.with_name("torch_layers.py").write_text(
        "import torch\nclass Abs(torch.nn.Module):\n  def forward(self, x): return x.abs()"
    )
    assert listed(start().infer("m", {"X": [-5]})) == {"less": [-6], "more": [6]}


def test_the_runtime_takes_torchscript_where_there_is_no_source(tmp_path, start):
    config = PYTHON_RUNTIME + EAGER + signature("b a")
    write_script(tmp_path, "m", "def forward(self, a, b): return a - b", config)
    assert listed(start().infer("m", {"b": [5], "a": [2]})) == {"Y": [3]}


@pytest.mark.parametrize(
    ("source", "config", "message"),
    [
        ("class TritonPythonModel: ...", signature(), 'set backend: "python"'),
        (SCALE.replace("__init__(self)", "__init__(self, n)"), signature(), "Scale needs some"),
        (SCALE, signature("X Z"), "'Z' is number 1, counting from 0, but the model takes ['x']"),
        ("1 / 0", signature(), "ZeroDivisionError"),
        (
            SCALE,
            signature() + parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS='{"speed": 11}'),
            "TORCH_COMPILE_OPTIONAL_PARAMETERS must be a JSON object of torch.compile's options",
        ),
    ],
)
def test_a_bad_module_fails_the_load(tmp_path, start, source, config, message):
    write_module(tmp_path, "m", source, PYTHON_RUNTIME + EAGER + config)
    with pytest.raises(InferenceError, match=re.escape(message)):
        start()


def test_the_weights_of_another_module_fail_the_load(tmp_path, start):
    path = write_module(tmp_path, "m", SCALE, PYTHON_RUNTIME + EAGER + signature())
    torch.save({"other": torch.ones(1)}, path.with_suffix(".pt"))
    with pytest.raises(InferenceError, match=r'(?s)cannot load .*model\.pt: .*Missing.*"factor"'):
        start()
