"""The backend's rules for configs, on real sessions but without a stub for each case."""

import os
import re

import onnxruntime
import pytest

from backends.graphs import parse
from pb_runtime import repository
from pb_stub.backends import graph
from pb_stub.backends.onnxruntime import session
from pb_stub.backends.settings import is_complete
from triton_python_backend_utils import TritonModelException

BATCHED = "(float[N,3] X) => (float[N,3] Y) { Y = Neg(X) }"
FIXED = "(float[1,3] X) => (float[1,3] Y) { Y = Neg(X) }"
X = 'input { name: "X" data_type: TYPE_FP32 dims: 3 }'
Y = 'output { name: "Y" data_type: TYPE_FP32 dims: 3 }'
RAGGED = "(float[E] X, int32[R] N) => (float[E] Y) { Y = Neg(X) }"
COUNTED = """max_batch_size: 4 input { name: "X" allow_ragged_batch: true }
batch_input { kind: BATCH_ELEMENT_COUNT target_name: "N" data_type: TYPE_INT32 source_input: "X" }
"""


def config_of(text="", **parameters):
    config = repository.parse_config(f'name: "m" backend: "onnxruntime" {text}', "config")
    config["parameters"] = {key: {"string_value": value} for key, value in parameters.items()}
    return config


def served(text, config):
    ports = session.graph_of(onnxruntime.InferenceSession(parse(text).SerializeToString()))
    config = config_of(config)
    if not is_complete(config):
        graph.complete(config, ports)
    config = repository.complete_config(config)
    graph.check(config, ports)
    graph.scalar_inputs(config, ports)
    return config


@pytest.mark.parametrize(
    ("text", "config", "max_batch_size", "dynamic", "dims"),
    [
        (BATCHED, "", 4, True, [3]),
        (BATCHED, "max_batch_size: 32", 32, True, [3]),
        (BATCHED, "max_batch_size: 1", 1, False, [3]),
        (BATCHED, X, 4, True, [3]),
        (BATCHED, X.replace("3 }", "[-1, 3] }"), 0, False, [-1, 3]),
        (BATCHED, f"max_batch_size: 8 {X} {Y}", 8, False, [3]),
        (BATCHED, "sequence_batching {}", 4, False, [3]),
        (FIXED, "", 0, False, [1, 3]),
        (FIXED, "max_batch_size: 1", 1, False, [3]),
        (FIXED, Y.replace("3 }", "[-1, -1] }"), 0, False, [-1, -1]),
    ],
)
def test_the_config_is_completed_from_the_graph(text, config, max_batch_size, dynamic, dims):
    config = served(text, config)
    assert (config["max_batch_size"], "dynamic_batching" in config) == (max_batch_size, dynamic)
    assert [(o["name"], o["data_type"], o["dims"]) for o in config["output"]] == [
        ("Y", "TYPE_FP32", dims)
    ]


@pytest.mark.parametrize(
    ("text", "config", "message"),
    [
        (BATCHED, X.replace('"X"', '"x"'), "the input 'x', but the graph has only ['X']"),
        (BATCHED, Y.replace("FP32", "INT32"), "output 'Y' is TYPE_INT32 in the config"),
        (BATCHED, X.replace("3 }", "4 }"), "input 'X' has the shape [-1, 4] in the config"),
        (BATCHED, f"{X} {Y}", "input 'X' has the shape [3] in the config, but [-1, 3]"),
        (FIXED, "max_batch_size: 2", "input 'X' has the shape [1, 3] in the graph, whose fixed"),
        (BATCHED, X.replace("}", "allow_ragged_batch: true }"), "'X' has allow_ragged_batch"),
        (RAGGED, COUNTED.replace("INT32", "FP32"), "input 'N' is TYPE_FP32 in the config, but"),
        (RAGGED, COUNTED.replace("ELEMENT_COUNT", "ITEM_SHAPE"), "of rank 2, but the graph takes"),
        (RAGGED, COUNTED.replace('"N"', '"M"'), "the input 'M', but the graph has only"),
        (
            RAGGED,
            COUNTED + 'batch_output { target_name: "Y" source_input: "X" }',
            "output 'Y' is a batch_output, so the graph does not give the shape",
        ),
        (BATCHED, "model_transaction_policy { decoupled: true }", "cannot be decoupled"),
        (
            "(float[N,3] X, float[N,3] Z) => (float[N,3] Y) { Y = Add(X, Z) }",
            X,
            "needs the input 'Z', which the config does not declare",
        ),
        (BATCHED, X.replace("}", "optional: true }"), "input 'X', which the config makes optional"),
        (
            "(float[N,2] X, float S) => (float[N,2] Y) { Y = Mul(X, S) }",
            "max_batch_size: 4",
            "input 'S' has no dimensions in the graph, so it cannot be batched",
        ),
        (
            "(float[1] X) => (bfloat16[1] Y) { Y = Cast<to=16>(X) }",
            "",
            "output 'Y' is a tensor(bfloat16), which this backend cannot serve",
        ),
        (
            BATCHED,
            'sequence_batching { control_input { name: "S" control { fp32_false_true: [0, 1] } } }',
            "the input 'S', but the graph has only ['X']",
        ),
    ],
)
def test_a_contradiction_names_the_tensor(text, config, message):
    with pytest.raises(TritonModelException, match=re.escape(message)):
        served(text, config)


def test_parameters_reach_the_session():
    options = session.session_options(
        config_of(
            "optimization { graph { level: -1 } }",
            intra_op_thread_count="3",
            inter_op_thread_count="2",
            execution_mode="1",
            enable_mem_arena="0",
            enable_mem_pattern="false",
        )
    )
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (3, 2)
    assert options.execution_mode == onnxruntime.ExecutionMode.ORT_PARALLEL
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert (options.enable_cpu_mem_arena, options.enable_mem_pattern) == (False, False)


@pytest.mark.skipif(os.cpu_count() == 1, reason="needs a core to stay off")
def test_there_are_no_more_threads_than_cores_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert session.session_options(config_of()).intra_op_num_threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("key", "value"),
    [("intra_op_thread_count", "-1"), ("inter_op_thread_count", "many"), ("execution_mode", "2")],
)
def test_a_bad_parameter_is_named(key, value):
    with pytest.raises(TritonModelException, match=f"{key} must be .*, not '{value}'"):
        session.session_options(config_of(**{key: value}))


def test_a_gpu_instance_asks_for_the_cuda_provider_on_its_device():
    config = config_of(cudnn_conv_algo_search="2", gpu_mem_limit="1024")
    cuda = {"device_id": "1", "cudnn_conv_algo_search": "DEFAULT", "gpu_mem_limit": "1024"}
    assert session.providers(config, 1) == [("CUDAExecutionProvider", cuda), "CPUExecutionProvider"]
    assert session.providers(config, None) == ["CPUExecutionProvider"]


def test_only_the_optimizations_that_have_no_effect_are_warned_of():
    config = config_of("""optimization {
        graph { level: 1 }
        execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } }
    }""")
    accelerators = "optimization.execution_accelerators"
    assert repository.ignored_fields(config) == [accelerators]
    on_gpu = config | {"instance_group": [{"kind": "KIND_GPU"}]}
    assert repository.ignored_fields(on_gpu) == []
    openvino = {"execution_accelerators": {"cpu_execution_accelerator": [{"name": "openvino"}]}}
    assert repository.ignored_fields(on_gpu | {"optimization": openvino}) == [accelerators]
    as_python = on_gpu | {"backend": "python"}
    assert set(repository.ignored_fields(as_python)) == {"optimization.graph", accelerators}
