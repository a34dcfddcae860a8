"""One suite for two devices: the simulator, or with PB_TEST_GPU=real, the machine's GPUs.

The cyclic collector is off in every process, so a block that a cycle pins is a leak.
"""

import gc
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from pb_runtime import Runtime
from pb_runtime.arena.devices import recall
from pb_runtime.gpu import driver
from support import wait_until, write_model

HERE = Path(__file__).parent
ON_DEVICE = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }\n'
ONE_INSTANCE = "instance_group { kind: KIND_GPU gpus: 0 }\n"
CONFIGS = {
    "gpu": ON_DEVICE + ONE_INSTANCE,
    "caller": ON_DEVICE + ONE_INSTANCE,
    "cpu_inputs": ONE_INSTANCE,
    "stream": ONE_INSTANCE + "model_transaction_policy { decoupled: true }",
}


class Device:
    def __init__(self):
        self.driver = driver.current()
        self.xp = self.driver.framework

    def write(self, root, name, config=None, source=None):
        source = source or (HERE / "model.py").read_text()
        return write_model(root, name, source, CONFIGS[name] if config is None else config)

    def get(self, array):
        return self.xp.get(self.xp.wrap(array))

    def require_two(self):
        if self.driver.count() < 2:
            pytest.skip("needs two GPUs, and CUDA sees one")

    def require_simulator(self, why):
        if os.environ.get("PB_TEST_GPU") == "real":
            pytest.skip(f"needs the simulator: {why}")

    @contextmanager
    def failing(self, call=None, side=None, skip=0, times=1, status=999):
        """Fail a CUDA call. Afterwards, the dict's "failed" says which one did, if any."""
        plan = {"call": call, "side": side, "skip": skip, "times": times, "status": status}
        with self.driver.fault_plan() as current:
            current.update(plan, host=os.getpid(), failed=None)
        try:
            yield plan
        finally:
            with self.driver.fault_plan() as current:
                plan.update(current)
                current.clear()

    def wait_until_empty(self, runtime, *models):
        """Releases ride on a stub's next doorbell, so each of `models` is asked for one."""

        def nothing_is_used():
            for model in models:
                list(runtime.stream(model, {"X": [0]}, parameters={"do": "nothing", "count": 0}))
            return runtime._engine.arena.devices.used() == 0

        wait_until(nothing_is_used)

    def drop_slabs(self, runtime, *models):
        """Do now what a few idle seconds would, so that the next tensor needs a new slab."""
        self.wait_until_empty(runtime, *models)
        retired = [slab for _ in range(2) for slab in runtime._engine._give_back_memory()]
        with runtime._engine._reactor.lock:
            recall(retired)
        del retired
        self.wait_until_empty(runtime, *models)


@pytest.fixture(scope="session")
def device_state(tmp_path_factory):
    state = tmp_path_factory.mktemp("device")
    (state / "fault").write_text("{}")
    (state / "violations").touch()
    # Finalizers of device memory may run during any later test.
    os.environ["PB_TEST_GPU_STATE"] = str(state)
    return state


@pytest.fixture(scope="module")
def device(device_state, collector_off):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(driver.STAND_IN, str(HERE / "stand_in.py"))
        if os.environ.get("PB_TEST_GPU") != "real":
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if not driver.current().count():
            pytest.fail("there is no GPU that CUDA can use", pytrace=False)
        yield Device()
        gc.collect()
    assert (device_state / "violations").read_text() == ""


@pytest.fixture(autouse=True)
def nothing_undefined(device_state):
    yield
    violations = (device_state / "violations").read_text()
    (device_state / "violations").write_text("")
    assert violations == ""


@pytest.fixture(scope="module")
def xp(device):
    return device.xp


@pytest.fixture(scope="module")
def runtime(device, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in CONFIGS:
        device.write(root, name)
    with Runtime(root) as runtime:
        yield runtime


@pytest.fixture
def run(runtime):
    return lambda do, x, model="gpu", **options: runtime.infer(
        model, {"X": x}, parameters={"do": do, **options}
    )
