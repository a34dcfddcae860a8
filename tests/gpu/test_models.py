"""Where instances are placed, and device tensors in ensembles, sequences and the host's process."""

import subprocess
import sys

import numpy as np
import pytest

from pb_runtime import InferenceError, Runtime
from pb_runtime.gpu import driver

X = np.arange(6, dtype=np.float32)
ON_DEVICE = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }\n'
ONE_INSTANCE = "instance_group { kind: KIND_GPU gpus: 0 }\n"


def tensors(inputs, outputs):
    sides = [("input", name) for name in inputs] + [("output", name) for name in outputs]
    return "".join(f'{s} {{ name: "{n}" data_type: TYPE_FP32 dims: -1 }}\n' for s, n in sides)


def step(model, source, target):
    maps = f'input_map {{ key: "X" value: "{source}" }} output_map {{ key: "Y" value: "{target}" }}'
    return f'step {{ model_name: "{model}" model_version: -1 {maps} }}\n'


def test_instances_are_placed_as_their_groups_say(device, tmp_path, open_runtime):
    last = device.driver.count() - 1
    device.write(tmp_path, "listed", f"instance_group {{ kind: KIND_GPU gpus: {last} }}")
    device.write(tmp_path, "own", "instance_group { kind: KIND_MODEL }")
    device.write(tmp_path, "every", "")
    runtime = open_runtime(tmp_path)

    def placement(model):
        return runtime.infer(model, {"X": X}, parameters={"do": "placement"}).parameters["is"]

    assert (placement("listed"), placement("own")) == (f"GPU {last}", "MODEL 0")
    assert placement("every").startswith("GPU")
    assert len(runtime.status()["models"]["every"]["pids"]) == last + 1
    device.write(tmp_path, "absent", "instance_group { kind: KIND_GPU gpus: 99 }")
    with pytest.raises(InferenceError, match="asks for GPU 99"):
        runtime.load("absent")


def test_a_gpu_is_the_same_whatever_its_ordinal_in_the_stub(device, xp, tmp_path, open_runtime):
    device.require_two()
    visible = 'parameters { key: "visible" value { string_value: "1" } }'
    runtime = open_runtime(device.write(tmp_path, "m", ON_DEVICE + ONE_INSTANCE + visible))
    seen = runtime.infer("m", {"X": xp.array(X, 1)}, parameters={"do": "describe"}).parameters
    assert (seen["device"], seen["values"]) == ("(2, 0)", str(X.tolist()))
    assert runtime.infer("m", {"X": X}, parameters={"do": "own"})["Y"].__dlpack_device__() == (2, 1)
    hidden = f"UUID starts with {device.driver.keys()[0]:08x}.*CUDA_VISIBLE_DEVICES"
    with pytest.raises(InferenceError, match=hidden):
        runtime.infer("m", {"X": xp.array(X, 0)})


def test_a_tensor_leaves_gpu_1_while_gpu_0_has_no_context(device, tmp_path, open_runtime):
    device.require_simulator("CuPy makes a context on GPU 0. test_torch.py has the real case")
    runtime = open_runtime(device.write(tmp_path, "m", "instance_group { kind: KIND_GPU gpus: 1 }"))
    y = runtime.infer("m", {"X": X}, parameters={"do": "own", "device": 1})["Y"]
    assert np.array_equal(device.get(y), X + 1)
    assert runtime.infer("m", {"X": X}, parameters={"do": "contexts"}).parameters["on"] == "[1]"


def test_an_ensemble_passes_device_tensors_on_and_keeps_readers_apart(
    device, xp, tmp_path, open_runtime
):
    device.write(tmp_path, "add", ON_DEVICE + ONE_INSTANCE + tensors("X", "Y"))
    steps = step("add", "X", "T") + step("add", "T", "A") + step("add", "T", "B")
    (tmp_path / "both/1").mkdir(parents=True)
    (tmp_path / "both/config.pbtxt").write_text(
        f'platform: "ensemble"\n{tensors("X", "TAB")} ensemble_scheduling {{ {steps} }}'
    )
    runtime = open_runtime(tmp_path)
    x = xp.array(X)
    with device.failing("memcpy", "host", skip=1) as second_copy:
        result = runtime.infer("both", {"X": x}, outputs=["A", "B"])
    assert second_copy["failed"] is None
    assert [device.get(result[name]).tolist() for name in "AB"] == [(X + 2).tolist()] * 2
    result = runtime.infer("both", {"X": x})
    assert [device.get(result[name])[0] for name in "TAB"] == [1, 2, 2]


@pytest.mark.parametrize("config", [ON_DEVICE, ""], ids=["on the device", "on the CPU"])
def test_a_sequences_state_may_be_a_device_tensor(device, tmp_path, open_runtime, config):
    source = """
        from pb_runtime.gpu import driver

        def execute(requests):
            xp = driver.current().framework
            state = pb_utils.get_input_tensor_by_name(requests[0], "STATE")
            array = xp.array(state.as_numpy()) if state.is_cpu() else xp.wrap(state)
            xp.add(array, 1)
            outputs = [pb_utils.Tensor.from_dlpack("Y", array)]
            return [pb_utils.InferenceResponse(outputs, parameters={"is_cpu": state.is_cpu()})]
    """
    state = 'state { input_name: "STATE" output_name: "Y" data_type: TYPE_FP32 dims: -1 }'
    batcher = f"sequence_batching {{ max_sequence_idle_microseconds: 60000000 {state} }}"
    text = config + ONE_INSTANCE + tensors("X", "Y") + batcher
    runtime = open_runtime(device.write(tmp_path, "m", text, source))
    results = [
        runtime.infer("m", {"X": X}, sequence_id=1, sequence_start=i == 0, sequence_end=i == 2)
        for i in range(3)
    ]
    assert [device.get(result["Y"])[0] for result in results] == [1, 2, 3]
    assert [result.parameters["is_cpu"] for result in results] == [True, not config, not config]


def test_a_model_in_the_hosts_process_takes_device_tensors(device, xp, tmp_path, open_runtime):
    runtime = open_runtime(device.write(tmp_path, "gpu"), in_process=True)
    for do in ("add", "own"):
        y = runtime.infer("gpu", {"X": xp.array(X)}, parameters={"do": do})["Y"]
        assert np.array_equal(device.get(y), X + 1)


def test_a_result_outlives_its_runtime_and_is_freed_with_its_last_view(device, xp, tmp_path):
    with Runtime(device.write(tmp_path, "gpu")) as runtime:
        view = xp.wrap(runtime.infer("gpu", {"X": xp.array(X)})["Y"])
    assert np.array_equal(xp.get(view), X + 1)
    with device.failing("free", skip=1000) as frees:
        del view
    assert frees["skip"] == 999


def test_without_a_gpu_nothing_imports_cupy(device, tmp_path, monkeypatch):
    source = """
        def execute(requests):
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError("as expected"))]
    """
    program = """if True:
        import sys, pb_runtime
        for fallback in (False, True):
            try:
                with pb_runtime.Runtime(sys.argv[1], cpu_fallback=fallback) as runtime:
                    runtime.infer("m", {"X": [1]})
            except pb_runtime.InferenceError as error:
                print(error)
    """
    folder = device.write(tmp_path / "models", "m", ONE_INSTANCE, source)
    (tmp_path / "cupy.py").write_text("import os; os._exit(3)")
    monkeypatch.delenv(driver.STAND_IN)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    command = [sys.executable, "-c", program, folder]
    refusal, answer = subprocess.check_output(command, text=True).splitlines()
    assert "cpu_fallback=True" in refusal and "--cpu-fallback" in refusal
    assert answer.endswith("as expected")


def test_smoke_shows_a_device_output(device, tmp_path):
    source = """
        from pb_runtime.gpu import driver

        def execute(requests):
            y = pb_utils.Tensor.from_dlpack("Y", driver.current().framework.array([12345]))
            return [pb_utils.InferenceResponse([y]) for _ in requests]
    """
    folder = device.write(tmp_path, "m", ONE_INSTANCE, source)
    command = [sys.executable, "-m", "pb_runtime", "smoke", folder]
    assert "12345" in subprocess.check_output(command, text=True)
