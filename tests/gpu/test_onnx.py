"""ONNX models on a GPU. Without onnxruntime-gpu, the providers are those in simulated/."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from pb_runtime import InferenceError, Runtime, to_numpy
from support import wait_until

pytest.importorskip("onnx", reason="this Python has no onnx")
onnxruntime = pytest.importorskip("onnxruntime", reason="this Python has no onnxruntime")

from backends.batching import together  # noqa: E402
from backends.graphs import write_onnx  # noqa: E402

SIMULATED = Path(__file__).with_name("simulated")
IS_REAL = os.environ.get("PB_TEST_GPU") == "real"
HAS_CUDA = IS_REAL and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"

X = np.arange(12, dtype=np.float32).reshape(4, 3)
ONE_INSTANCE = "instance_group { kind: KIND_GPU gpus: 0 }\n"
FORCE_CPU = 'parameters {{ key: "FORCE_CPU_ONLY_INPUT_TENSORS" value {{ string_value: "{}" }} }}'
NEGATE = "(float[N,3] X) => (float[N,3] Y) { Y = Neg(X) }"
# ROWS tells each row how many rows ran together.
ADD = """(float[N,3] X, float[N,3] B) => (float[N,3] Y, int64[N] ROWS) {
    Y = Add(X, B)
    shape = Shape<end=1>(X)
    ROWS = Expand(shape, shape)
}"""
TYPES = {"bool": bool, "float16": "f2", "double": "f8", "uint8": "u1", "int64": "i8"}
ASSORTED = f"""
({", ".join(f"{t}[2] in_{t}" for t in TYPES)}, float SCALE, float[E] NOTHING)
=> ({", ".join(f"{t}[2] out_{t}" for t in TYPES)}, float SCALED, float[E] NONE) {{
    {" ".join(f"out_{t} = Identity(in_{t})" for t in TYPES)}
    SCALED = Neg(SCALE)
    NONE = Neg(NOTHING)
}}"""
TEXT = "(float[N,3] X, string[N] T) => (float[N,3] Y, string[N] U) { Y = Neg(X) U = Identity(T) }"
MODELS = {
    "negate": (NEGATE, ""),
    "always": (NEGATE, FORCE_CPU.format("no")),
    "never": (NEGATE, FORCE_CPU.format("yes")),
    "add": (ADD, "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"),
    "assorted": (ASSORTED, ""),
    "text": (TEXT, ""),
}


@contextmanager
def providers(log):
    """For the stubs that start meanwhile."""
    with pytest.MonkeyPatch.context() as patch:
        for folder, is_needed in (("cupy", not IS_REAL), ("cuda_provider", not HAS_CUDA)):
            if is_needed:
                patch.setenv("PYTHONPATH", str(SIMULATED / folder), os.pathsep)
        patch.setenv("PB_TEST_ONNX_LOG", str(log))
        yield


@pytest.fixture(scope="module")
def runtime(device, tmp_path_factory):
    root = tmp_path_factory.mktemp("onnx")
    for name, (graph, config) in MODELS.items():
        write_onnx(root, name, graph, ONE_INSTANCE + config)
    with providers(root.parent / "onnx.log"):
        runtime = Runtime(root)
    with runtime:
        yield runtime


@pytest.fixture
def open_model(device, tmp_path, open_runtime):
    def open_model(config, graph=NEGATE):
        write_onnx(tmp_path / "models", "m", graph, config)
        with providers(tmp_path / "log"):
            return open_runtime(tmp_path / "models")

    return open_model


def is_on_gpu(array):
    return not isinstance(array, np.ndarray)


@pytest.mark.parametrize(
    ("model", "from_the_cpu", "from_the_gpu"),
    [("negate", False, True), ("always", True, True), ("never", False, False)],
)
def test_outputs_lie_where_the_inputs_came_from(runtime, xp, model, from_the_cpu, from_the_gpu):
    for x, expected in ((X, from_the_cpu), (xp.array(X), from_the_gpu)):
        y = runtime.infer(model, {"X": x})["Y"]
        assert is_on_gpu(y) is expected
        assert np.array_equal(to_numpy(y), -X)


def test_a_shared_input_is_bound_where_it_lies_unless_it_is_misaligned(runtime, device, xp):
    shared = runtime.empty(X.shape, X.dtype, device=0)
    xp.put(xp.wrap(shared), X)
    with device.failing("memcpy", "host") as copy:
        results = [runtime.infer("negate", {"X": x})["Y"] for x in (shared, xp.wrap(shared)[1:])]
    assert copy["failed"] is None
    assert [to_numpy(y).tolist() for y in results] == [(-X).tolist(), (-X[1:]).tolist()]
    assert np.array_equal(to_numpy(shared), X)
    del shared, results
    wait_until(lambda: runtime.infer("negate", {"X": X}) and not runtime.status()["arena"]["used"])


def test_a_batch_is_joined_on_the_device_and_its_cpu_requests_run_apart(runtime, xp):
    row, ones = X[:1], np.ones((1, 3), np.float32)
    results = together(
        runtime,
        "add",
        ({"X": xp.array(row), "B": xp.array(ones)}, None),
        ({"X": row + 1, "B": ones}, None),
        ({"X": xp.array(row + 2), "B": ones}, None),
        ({"X": row + 3, "B": xp.array(ones)}, ["Y"]),
    )
    assert [is_on_gpu(result["Y"]) for result in results] == [True, False, True, True]
    assert [to_numpy(result["Y"])[0, 0] for result in results] == [1, 2, 3, 4]
    assert [to_numpy(result["ROWS"]).item() for result in results[:3]] == [3, 1, 3]
    assert list(results[3]) == ["Y"]


def test_other_types_scalars_and_empty_tensors_are_bound(runtime, xp):
    inputs = {f"in_{name}": np.array([0, 1], dtype) for name, dtype in TYPES.items()}
    inputs |= {"SCALE": np.array([2], np.float32), "NOTHING": np.zeros(0, np.float32)}
    expected = runtime.infer("assorted", inputs)
    result = runtime.infer("assorted", {name: xp.array(x) for name, x in inputs.items()})
    for name, array in expected.items():
        assert is_on_gpu(result[name])
        np.testing.assert_array_equal(to_numpy(result[name]), array, strict=True)


def test_a_graph_with_strings_takes_device_inputs_by_way_of_the_cpu(runtime, xp):
    result = runtime.infer("text", {"X": xp.array(X[:1]), "T": [["a"]]})
    assert np.array_equal(result["Y"], -X[:1]) and result["U"].tolist() == [[b"a"]]


def test_a_shape_that_the_graph_refuses_is_the_callers_fault(open_model, xp):
    runtime = open_model(ONE_INSTANCE + 'input { name: "X" data_type: TYPE_FP32 dims: [-1, -1] }')
    with pytest.raises(InferenceError, match="invalid dimensions for input: X") as caught:
        runtime.infer("m", {"X": xp.array(X.T)})
    assert caught.value.code == "INVALID_ARG"
    assert np.array_equal(to_numpy(runtime.infer("m", {"X": xp.array(X)})["Y"]), -X)


def test_an_input_on_another_gpu_is_fetched(open_model, device, xp):
    device.require_two()
    runtime = open_model("instance_group { kind: KIND_GPU gpus: 1 }")
    for where in (0, 1):
        y = runtime.infer("m", {"X": xp.array(X, where)})["Y"]
        assert y.__dlpack_device__() == (2, 1) and np.array_equal(to_numpy(y), -X)


def test_an_onnxruntime_with_no_cuda_takes_device_inputs(device, xp, tmp_path, open_runtime):
    if CUDA in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime has the CUDA provider")
    write_onnx(tmp_path, "m", NEGATE, ONE_INSTANCE)
    assert np.array_equal(open_runtime(tmp_path).infer("m", {"X": xp.array(X)})["Y"], -X)


def accelerated(**accelerators):
    entries = (
        f'gpu_execution_accelerator {{ name: "{name}" '
        + "".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in parameters.items())
        + "}"
        for name, parameters in accelerators.items()
    )
    return f"{ONE_INSTANCE} optimization {{ execution_accelerators {{ {''.join(entries)} }} }}"


@pytest.fixture
def last_providers(tmp_path):
    if HAS_CUDA:
        pytest.skip("the real providers do not report to the test")
    return lambda: json.loads((tmp_path / "log").read_text().splitlines()[-1])["providers"]


def test_accelerators_reach_the_providers(open_model, last_providers, caplog):
    tensorrt = {
        "precision_mode": "FP16",
        "max_workspace_size_bytes": "1024",
        "trt_engine_cache_enable": "1",
        "int8_use_native_calibration_table": "FALSE",
        "trt_engine_cache_path": "/cache",
        "trt_auxiliary_streams": "-1",
        "trt_cuda_graph_enable": "0",
    }
    cuda = {"cudnn_conv_use_max_workspace": "0", "use_ep_level_unified_stream": "true"}
    open_model(accelerated(tensorrt=tensorrt, cuda=cuda | {"device_id": "7"}))
    assert list(last_providers()) == [TENSORRT, CUDA]
    assert last_providers()[TENSORRT] == {
        "device_id": "0",
        "trt_fp16_enable": "True",
        "trt_max_workspace_size": "1024",
        "trt_engine_cache_enable": "True",
        "trt_int8_use_native_calibration_table": "False",
        "trt_engine_cache_path": "/cache",
        "trt_auxiliary_streams": "-1",
    }
    assert last_providers()[CUDA] == cuda | {"use_ep_level_unified_stream": "1", "device_id": "0"}
    assert caplog.text == ""


def test_what_cannot_be_honoured_is_named(open_model, last_providers, caplog):
    tensorrt = {
        "precision_mode": "FP8",
        "max_workspace_size_bytes": "1GB",
        "trt_dla_enable": "maybe",
        "trt_cuda_graph_enable": "1",
        "precision": "FP16",
    }
    open_model(accelerated(tensorrt=tensorrt, cuda={"enable_cuda_graph": "1"}, other={}))
    assert last_providers() == {TENSORRT: {"device_id": "0"}, CUDA: {"device_id": "0"}}
    for name in (*tensorrt, "enable_cuda_graph", "other"):
        wait_until(lambda name=name: f"'{name}': " in caplog.text)


@pytest.mark.parametrize(
    ("tensorrt", "cuda", "warning"),
    [
        ("absent", {}, "tensorrt accelerator: the onnxruntime of"),
        ("raises", {}, "Please install TensorRT libraries"),
        ("does not start", {}, "could not start its Tensorrt provider on GPU 0"),
        ("raises", {"nonsense": "1"}, "cuda accelerator: onnxruntime cannot load"),
    ],
)
def test_a_model_runs_without_an_accelerator_that_fails(
    open_model, last_providers, monkeypatch, caplog, tensorrt, cuda, warning
):
    monkeypatch.setenv("PB_TEST_TENSORRT", tensorrt)
    runtime = open_model(accelerated(tensorrt={}, cuda=cuda))
    assert last_providers() == {CUDA: {"device_id": "0"}}
    assert np.array_equal(runtime.infer("m", {"X": X})["Y"], -X)
    wait_until(lambda: warning in caplog.text)


def test_a_bad_option_of_cuda_does_not_cost_a_model_its_tensorrt(
    open_model, last_providers, caplog
):
    open_model(accelerated(tensorrt={}, cuda={"nonsense": "1"}))
    assert last_providers() == {TENSORRT: {"device_id": "0"}, CUDA: {"device_id": "0"}}
    wait_until(lambda: "without its cuda accelerator" in caplog.text)
    assert "nonsense" in caplog.text
    assert "tensorrt accelerator" not in caplog.text


def test_an_empty_option_of_cuda_is_left_out(open_model, last_providers, caplog):
    open_model(accelerated(cuda={"nonsense": "", "gpu_mem_limit": "1024"}))
    assert last_providers() == {CUDA: {"device_id": "0", "gpu_mem_limit": "1024"}}


def test_the_real_tensorrt_provider_answers(open_model, xp, caplog):
    if not HAS_CUDA:
        pytest.skip("needs a real GPU and onnxruntime-gpu")
    parameters = {"precision_mode": "FP16", "max_workspace_size_bytes": 1 << 28}
    runtime = open_model(accelerated(tensorrt=parameters))
    assert np.array_equal(to_numpy(runtime.infer("m", {"X": xp.array(X)})["Y"]), -X)
    if "without its tensorrt accelerator" in caplog.text:
        pytest.skip(f"TensorRT did not start: {caplog.text}")
