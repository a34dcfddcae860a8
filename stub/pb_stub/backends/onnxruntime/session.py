"""A config's settings, as an onnxruntime session. Parameters keep Triton's names and numbers.

onnxruntime is imported on first use: a complete config is auto-completed without it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from itertools import combinations
from typing import Any

import triton_python_backend_utils as pb_utils
from pb_stub.backends import loading
from pb_stub.backends.graph import DEFAULT_MAX_BATCH_SIZE, Graph, Terminal
from pb_stub.backends.onnxruntime.accelerators import ProviderOptions, gpu_accelerators
from pb_stub.backends.settings import Config, choice, number, text

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_DEVICE_INITIALIZERS = "session.use_device_allocator_for_initializers"
_FATAL_ONLY = 4
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {f"tensor({name})": f"TYPE_{name.upper()}" for name in ("bool", "string", *_INTEGERS)} | {
    "tensor(float16)": "TYPE_FP16",
    "tensor(float)": "TYPE_FP32",
    "tensor(double)": "TYPE_FP64",
}


def inspect(config: Config) -> Any:
    """A session that is quick to make, for reading the graph's inputs and outputs."""
    ort = _onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    gpus = [gpu for group in config["instance_group"] for gpu in group["gpus"]]
    # Some graphs have nodes that only the CUDA provider implements.
    return _load(config, options, providers(config, gpus[0] if gpus and _has_cuda() else None))


def start(config: Config, gpu: int | None) -> Any:
    if gpu is not None and not _has_cuda():
        # Not an error: a config that names no kind gets a GPU wherever there is one.
        pb_utils.Logger.log_warn(
            f"model '{config['name']}' runs on the CPU: the onnxruntime of {sys.executable} has no"
            " CUDA provider. Install onnxruntime-gpu in its place, or ask for KIND_CPU"
        )
        gpu = None
    accelerators = {} if gpu is None else gpu_accelerators(config)
    reasons: dict[str, str] = {}
    # As many accelerators as work together, and TensorRT before the options of CUDA.
    names = sorted(accelerators, reverse=True)
    for kept in (each for size in range(len(names), -1, -1) for each in combinations(names, size)):
        chosen = providers(config, gpu, {name: accelerators[name] for name in kept})
        options = session_options(config)
        try:
            session = _load(config, options, chosen)
            break
        except pb_utils.TritonModelException as error:
            if not kept:
                raise
            reasons |= dict.fromkeys(kept, str(error))
    # Only now is it known that the fault was not the graph's.
    for name in sorted(accelerators.keys() - set(kept)):
        message = f"runs without its {name} accelerator: {reasons[name]}"
        pb_utils.Logger.log_warn(f"model '{config['name']}' {message}")
    return session


def can_bind(session: Any) -> bool:
    """Whether its tensors can stay on a GPU. I/O binding takes no strings."""
    ports = graph_of(session)
    types = {port.data_type for port in (*ports.inputs.values(), *ports.outputs.values())}
    return _CUDA in session.get_providers() and "TYPE_STRING" not in types


def graph_of(session: Any) -> Graph:
    required = _terminals(session.get_inputs())
    # A request may replace a weight that the graph lists among its inputs.
    inputs = required | _terminals(session.get_overridable_initializers())
    return Graph(required, inputs, _terminals(session.get_outputs()))


def _terminals(nodes: Iterable[Any]) -> dict[str, Terminal]:
    return {
        node.name: Terminal(
            node.type,
            _TYPES.get(node.type),
            [size if isinstance(size, int) else -1 for size in node.shape],
        )
        for node in nodes
    }


def default_batch_size(config: Config) -> int:
    size = number(config, "default-max-batch-size")
    return DEFAULT_MAX_BATCH_SIZE if size is None else size


def session_options(config: Config) -> Any:
    ort = _onnxruntime()
    options = ort.SessionOptions()
    level = config.get("optimization", {}).get("graph", {}).get("level")
    options.graph_optimization_level = getattr(
        ort.GraphOptimizationLevel, _LEVELS.get(level, "ORT_ENABLE_ALL")
    )
    options.intra_op_num_threads = number(config, "intra_op_thread_count") or _threads(config)
    options.inter_op_num_threads = number(config, "inter_op_thread_count") or 0
    if choice(config, "execution_mode", (False, True)):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_cpu_mem_arena = choice(config, "enable_mem_arena", (False, True)) is not False
    options.enable_mem_pattern = choice(config, "enable_mem_pattern", (False, True)) is not False
    if value := choice(config, _DEVICE_INITIALIZERS, ("0", "1")):
        options.add_session_config_entry(_DEVICE_INITIALIZERS, value)
    # Threads that spin after a run take the cores that a pipeline's next step needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _threads(config: Config) -> int:
    """0 lets onnxruntime pin a thread to each core of the machine, even those that are not ours.

    With PB_THREADS or PB_PRELOAD, the stub gives the count to every session that leaves it at 0.
    """
    allowed = len(os.sched_getaffinity(0))
    is_given = "PB_THREADS" in os.environ or text(config, "PB_PRELOAD") == "initialize"
    return 0 if is_given or allowed == os.cpu_count() else allowed


def run_options(config: Config) -> Any:
    options = _onnxruntime().RunOptions()
    options.log_severity_level = _FATAL_ONLY  # a request's error goes to its caller
    if devices := text(config, _SHRINKAGE):
        options.add_run_config_entry(_SHRINKAGE, devices)
    return options


def providers(
    config: Config, gpu: int | None, accelerators: dict[str, ProviderOptions] | None = None
) -> list[Any]:
    """In the order of their choice of nodes: CUDA runs those that TensorRT cannot."""
    if gpu is None:
        return [_CPU]
    choices = {
        "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
        "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
        "do_copy_in_default_stream": ("0", "1"),
    }
    cuda: Config = {key: choice(config, key, values) for key, values in choices.items()}
    cuda |= {"device_id": gpu, "gpu_mem_limit": number(config, "gpu_mem_limit")}
    given = {key: str(value) for key, value in cuda.items() if value is not None}
    accelerators = accelerators or {}
    chosen = [(_CUDA, accelerators.get("cuda", {}) | given), _CPU]
    if "tensorrt" in accelerators:
        return [(_TENSORRT, accelerators["tensorrt"] | {"device_id": str(gpu)}), *chosen]
    return chosen


def _load(config: Config, options: Any, chosen: list[Any]) -> Any:
    path = loading.model_path(config)
    if path.is_dir():  # a graph and its external weights, in a folder of their own
        path /= "model.onnx"
    on_gpu = dict(chosen[:-1])
    if missing := on_gpu.keys() - set(_onnxruntime().get_available_providers()):
        message = f"the onnxruntime of {sys.executable} has no {', '.join(missing)}"
        raise pb_utils.TritonModelException(message)
    if on_gpu and hasattr(_onnxruntime(), "preload_dlls"):  # from 1.21 on
        _onnxruntime().preload_dlls()  # its providers do not find CUDA's libraries in pip's folders
    try:
        session = _onnxruntime().InferenceSession(str(path), options, chosen, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors have no common base
        raise loading.cannot_load("onnxruntime", path, error) from None
    session.disable_fallback()  # older versions ignore the argument
    for provider, its_options in on_gpu.items():
        if provider not in session.get_providers():
            raise pb_utils.TritonModelException(
                f"onnxruntime could not start its {provider.removesuffix('ExecutionProvider')}"
                f" provider on GPU {its_options['device_id']}; its log says why"
            )
    return session


def _onnxruntime() -> Any:
    return loading.import_extra("onnxruntime", backend="onnxruntime", extra="onnx")


def _has_cuda() -> bool:
    return _CUDA in _onnxruntime().get_available_providers()
