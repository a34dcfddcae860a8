"""A sleeping model holds no device memory: no process of its own, and no slab of the host's."""

import gc
import os

import numpy as np
import pytest

from pb_runtime import Runtime
from pb_runtime.arena.slab import exported
from support import is_running, wait_until

X = np.zeros(4, np.float32)
CONFIG = """
    instance_group { kind: KIND_GPU gpus: 0 }
    parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }
    input { name: "X" data_type: TYPE_FP32 dims: -1 }
    output { name: "Y" data_type: TYPE_FP32 dims: -1 }
"""
SLEEPY = """
    parameters { key: "PB_MIN_INSTANCES" value { string_value: "0" } }
    parameters { key: "PB_IDLE_SECONDS" value { string_value: "0.05" } }
"""
# It holds all that it can: weights, a child process, and every input.
HOARDER = """
    import os, subprocess
    from pb_runtime.gpu import driver

    class TritonPythonModel:
        def initialize(self, args):
            self.xp = driver.current().framework
            self.kept = [self.xp.array(np.ones(4, np.float32))]
            self.child = subprocess.Popen(["sleep", "600"])

        def execute(self, requests):
            self.kept += [self.xp.wrap(x) for x in requests[0].inputs() if not x.is_cpu()]
            pids = {"stub": os.getpid(), "parent": os.getppid(), "child": self.child.pid}
            outputs = [pb_utils.Tensor.from_dlpack("Y", self.kept[0])]
            return [pb_utils.InferenceResponse(outputs, parameters=pids)]
"""


@pytest.fixture
def slabs(device):
    """Gives how many of the host's allocations, made since the test began, are not freed yet."""
    before = set(exported)
    return lambda: len(set(exported) - before)


def is_asleep(runtime):
    model = runtime.status()["models"]["m"]
    return model["state"] == "READY" and not model["pids"] + model["template_pids"]


@pytest.mark.parametrize("preload", ["off", "import"])
def test_its_processes_and_the_slabs_that_it_held_go(device, tmp_path, slabs, preload):
    folder = device.write(tmp_path, "m", CONFIG + SLEEPY, HOARDER)
    with Runtime(folder, model_options={"PB_PRELOAD": preload}) as runtime:
        for _ in range(2):
            result = runtime.infer("m", {"X": device.xp.array(X)})
            pids = set(result.parameters.values()) - {os.getpid()}
            assert slabs()
            del result
            wait_until(lambda: is_asleep(runtime) and not slabs())
            wait_until(lambda pids=pids: not any(map(is_running, pids)))


def test_what_its_import_allocates_goes_with_the_load(device, tmp_path):
    source = f"""
        import os, pathlib
        from pb_runtime.gpu import driver

        weights = driver.current().framework.array(np.ones(4))
        pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(os.getpid()))

        def execute(requests): ...
    """
    with Runtime(device.write(tmp_path, "m", CONFIG + SLEEPY, source)) as runtime:
        assert is_asleep(runtime)
        assert not is_running(int((tmp_path / "pid").read_text()))


def test_a_result_that_the_caller_keeps_outlasts_it(device, tmp_path, slabs):
    with Runtime(device.write(tmp_path, "m", CONFIG + SLEEPY, HOARDER)) as runtime:
        kept = runtime.infer("m", {"X": X})["Y"]
        wait_until(lambda: is_asleep(runtime))
        assert device.get(kept).tolist() == [1] * 4
        del kept
        wait_until(lambda: not slabs())


@pytest.mark.parametrize("ends", [True, False], ids=["ended", "abandoned"])
def test_the_state_of_its_sequences_goes(device, tmp_path, slabs, ends):
    state = 'state { input_name: "STATE" output_name: "Y" data_type: TYPE_FP32 dims: -1 }'
    idle = 600_000_000 if ends else 500_000
    batcher = f"sequence_batching {{ max_sequence_idle_microseconds: {idle} {state} }}"
    with Runtime(device.write(tmp_path, "m", CONFIG + SLEEPY + batcher, HOARDER)) as runtime:
        runtime.infer("m", {"X": X}, sequence_id=1, sequence_start=True)
        assert slabs()
        if ends:
            runtime.infer("m", {"X": X}, sequence_id=1, sequence_end=True)
        wait_until(lambda: is_asleep(runtime) and not slabs())


def test_a_caller_that_stays_awake_and_idle_keeps_none_of_it(device, tmp_path, slabs):
    source = """
        from pb_runtime.gpu import driver

        def execute(requests):
            call = pb_utils.InferenceRequest(
                model_name="m", inputs=requests[0].inputs(), requested_output_names=["Y"]
            )
            xp = driver.current().framework
            values = xp.get(xp.wrap(call.exec().output_tensors()[0]))
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", values)])]
    """
    device.write(tmp_path, "m", CONFIG + SLEEPY, HOARDER)
    device.write(tmp_path, "awake", CONFIG, source)
    with Runtime(tmp_path) as runtime:
        assert runtime.infer("awake", {"X": X})["Y"].tolist() == [1] * 4
        wait_until(lambda: is_asleep(runtime) and not slabs())


def test_in_process_its_object_and_what_that_held_go_with_a_collection(device, tmp_path, slabs):
    source = HOARDER.replace('subprocess.Popen(["sleep", "600"])', "self; self.pid = 0")  # a cycle
    with Runtime(device.write(tmp_path, "m", CONFIG + SLEEPY, source), in_process=True) as runtime:
        runtime.infer("m", {"X": device.xp.array(X)})
        assert slabs()
        wait_until(lambda: gc.collect() >= 0 and not slabs())
