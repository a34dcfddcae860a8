"""What the `pytorch` backend owes to other processes: shared memory, forks, threads and smoke."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pb_runtime.gpu import driver
from support import wait_until

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

from backends.torch_models import (  # noqa: E402
    PYTHON_RUNTIME,
    parameters,
    signature,
    write_exported,
    write_module,
    write_script,
)

SIZE = 1 << 16  # too large to travel inside a message
EAGER = PYTHON_RUNTIME + parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS='{"disable": true}')
MODULE = """
class Net(torch.nn.Module):
    def forward(self, x):
        return {}
"""
# In evaluation, dropout returns its very input, and nothing in the graph says so.
WRITES = "torch.dropout(x, 0.5, False)[:].add_(1)"
KEEPER = """
def forward(self, x):
    before, self.kept = self.kept, x
    return before
"""


class Writer(torch.nn.Module):
    def forward(self, x):
        return x.add_(1)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, open_module_runtime):
    root = tmp_path_factory.mktemp("pytorch")
    write_script(root, "script", f"def forward(self, x): return {WRITES}", signature())
    write_exported(
        root, "exported", torch.export.export(Writer(), (torch.ones(SIZE),)), signature()
    )
    write_module(root, "module", MODULE.format(WRITES), EAGER + signature())
    write_script(root, "reader", "def forward(self, x): return x", signature())
    write_script(root, "keeper", KEEPER, signature(), kept=torch.zeros(1))
    steps = [
        f"""step {{ model_name: "{name}" model_version: -1
        input_map {{ key: "X" value: "{given}" }} output_map {{ key: "Y" value: "{name}" }} }}"""
        for name, given in (("reader", "X"), ("script", "reader"), ("module", "reader"))
    ]
    (root / "both").mkdir()
    (root / "both/config.pbtxt").write_text(
        f"""platform: "ensemble" {signature("X", "reader script module")}
        ensemble_scheduling {{ {" ".join(steps)} }}"""
    )
    return open_module_runtime(root)


@pytest.mark.parametrize("name", ["script", "exported", "module"])
def test_a_model_that_writes_to_its_input_leaves_the_callers_array_alone(runtime, name):
    shared = runtime.empty(SIZE, "float32")
    shared[:] = 5
    for _ in range(2):
        assert set(runtime.infer(name, {"X": shared})["Y"]) == {6}
    assert set(shared) == {5}


def test_it_leaves_another_steps_tensor_alone_too(runtime):
    result = runtime.infer("both", {"X": np.full(SIZE, 5, np.float32)})
    found = {name: set(array) for name, array in result.items()}
    assert found == {"reader": {5}, "script": {6}, "module": {6}}


def test_a_model_that_only_reads_gets_a_shared_input_where_it_lies(runtime):
    """It answers with the input of the call before, so it sees what is written there later."""
    shared = runtime.empty(SIZE, "float32")
    shared[:] = 1
    runtime.infer("keeper", {"X": shared})
    shared[:] = 2
    assert set(runtime.infer("keeper", {"X": [0]})["Y"]) == {2}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1]),
        ({"PB_THREADS": 3, "PB_PRELOAD": "initialize"}, [3, 1]),
        (
            {"INTRA_OP_THREAD_COUNT": 4, "INTER_OP_THREAD_COUNT": 5, "PB_PRELOAD": "initialize"},
            [4, 5],
        ),
        (
            {"NUM_THREADS": 4, "NUM_INTEROP_THREADS": 5, "PB_THREADS": 3, "PB_PRELOAD": "import"},
            [4, 5],
        ),
    ],
)
def test_threads_are_as_configured_also_in_a_fork(tmp_path, open_runtime, settings, expected):
    counts = "torch.tensor([[torch.get_num_threads(), torch.get_num_interop_threads()]])"
    config = EAGER + signature(dims=[-1, -1]) + parameters(**settings)
    write_module(tmp_path, "m", MODULE.format(f"(x @ x).mean() / 512 * {counts}"), config)
    result = open_runtime(tmp_path).infer("m", {"X": np.ones((512, 512), np.float32)}, timeout=120)
    assert result["Y"].tolist() == [expected]


def test_a_preloaded_model_restarts_without_its_file(tmp_path, open_runtime):
    config = signature(dims=[-1, -1]) + "instance_group { kind: KIND_CPU count: 2 }"
    config += parameters(PB_PRELOAD="initialize", INTRA_OP_THREAD_COUNT=2)
    source = "def forward(self, x): return x @ self.weights"
    path = write_script(tmp_path, "m", source, config, weights=torch.eye(512) * 2)
    runtime, x = open_runtime(tmp_path), np.ones((512, 512), np.float32)
    path.unlink()
    killed = set(runtime.status()["models"]["m"]["pids"])
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: killed.isdisjoint(runtime.status()["models"]["m"]["pids"]))
    np.testing.assert_array_equal(runtime.infer("m", {"X": x}, timeout=120)["Y"], x * 2)


def test_smoke_passes_a_model(tmp_path):
    write_script(
        tmp_path, "m", "def forward(self, x): return -x", "max_batch_size: 4 " + signature()
    )
    command = [sys.executable, "-m", "pb_runtime", "smoke", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


GPU_CALLER = """
import sys
import numpy as np
from pb_runtime import Runtime
from pb_runtime.gpu import driver

with Runtime(sys.argv[1]) as runtime:
    x = driver.current().framework.array(np.float32([1, 2]))
    print(runtime.infer("m", {"X": x})["Y"].tolist())
"""


def test_a_gpu_instance_serves_on_the_cpu_where_pytorch_cannot_use_cuda(tmp_path):
    """The runtime sees simulated GPUs, and PyTorch sees none."""
    config = signature() + "instance_group { kind: KIND_GPU gpus: 0 }"
    write_script(tmp_path / "models", "m", "def forward(self, x): return -x", config)
    if torch.cuda.is_available():
        pytest.skip("this PyTorch has a GPU")
    (tmp_path / "fault").write_text("{}")
    env = os.environ | {
        driver.STAND_IN: str(Path(__file__).parents[1] / "gpu/stand_in.py"),
        "PB_TEST_GPU_STATE": str(tmp_path),
    }
    env.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-c", GPU_CALLER, tmp_path / "models"]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.stdout == "[-1.0, -2.0]\n", done.stderr
    assert "model 'm' runs on the CPU" in done.stderr
