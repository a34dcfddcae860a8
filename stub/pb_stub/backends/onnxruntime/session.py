"""A config's settings, as an onnxruntime session. Parameters keep Triton's names and numbers.

onnxruntime is imported on first use: a complete config is auto-completed without it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import triton_python_backend_utils as pb_utils
from pb_stub.backends.onnxruntime.graph import DEFAULT_MAX_BATCH_SIZE, Config

T = TypeVar("T")

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_DEVICE_INITIALIZERS = "session.use_device_allocator_for_initializers"
_FATAL_ONLY = 4
_LFS_START = b"version https://git-lfs.github.com/spec/"


def inspect(config: Config) -> Any:
    """A session that is quick to make, for reading the graph's inputs and outputs."""
    ort = _onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    gpus = [gpu for group in config["instance_group"] for gpu in group["gpus"]]
    # Some graphs have nodes that only the CUDA provider implements.
    return _load(config, options, gpus[0] if gpus and _has_cuda() else None)


def start(config: Config, gpu: int | None) -> Any:
    if gpu is not None and not _has_cuda():
        # Not an error: a config that names no kind gets a GPU wherever there is one.
        pb_utils.Logger.log_warn(
            f"model '{config['name']}' runs on the CPU: the onnxruntime of {sys.executable} has no"
            " CUDA provider. Install onnxruntime-gpu in its place, or ask for KIND_CPU"
        )
        gpu = None
    return _load(config, session_options(config), gpu)


def default_batch_size(config: Config) -> int:
    size = _number(config, "default-max-batch-size")
    return DEFAULT_MAX_BATCH_SIZE if size is None else size


def session_options(config: Config) -> Any:
    ort = _onnxruntime()
    options = ort.SessionOptions()
    level = config.get("optimization", {}).get("graph", {}).get("level")
    options.graph_optimization_level = getattr(
        ort.GraphOptimizationLevel, _LEVELS.get(level, "ORT_ENABLE_ALL")
    )
    options.intra_op_num_threads = _number(config, "intra_op_thread_count") or _threads(config)
    options.inter_op_num_threads = _number(config, "inter_op_thread_count") or 0
    if _choice(config, "execution_mode", (False, True)):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_cpu_mem_arena = _choice(config, "enable_mem_arena", (False, True)) is not False
    options.enable_mem_pattern = _choice(config, "enable_mem_pattern", (False, True)) is not False
    if value := _choice(config, _DEVICE_INITIALIZERS, ("0", "1")):
        options.add_session_config_entry(_DEVICE_INITIALIZERS, value)
    # Threads that spin after a run take the cores that a pipeline's next step needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _threads(config: Config) -> int:
    """0 lets onnxruntime pin a thread to each core of the machine, even those that are not ours.

    With PB_THREADS or PB_PRELOAD, the stub gives the count to every session that leaves it at 0.
    """
    allowed = len(os.sched_getaffinity(0))
    is_given = "PB_THREADS" in os.environ or _text(config, "PB_PRELOAD") == "initialize"
    return 0 if is_given or allowed == os.cpu_count() else allowed


def run_options(config: Config) -> Any:
    options = _onnxruntime().RunOptions()
    options.log_severity_level = _FATAL_ONLY  # a request's error goes to its caller
    if devices := _text(config, _SHRINKAGE):
        options.add_run_config_entry(_SHRINKAGE, devices)
    return options


def providers(config: Config, gpu: int | None) -> list[Any]:
    if gpu is None:
        return [_CPU]
    choices = {
        "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
        "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
        "do_copy_in_default_stream": ("0", "1"),
    }
    cuda: Config = {key: _choice(config, key, values) for key, values in choices.items()}
    cuda |= {"device_id": gpu, "gpu_mem_limit": _number(config, "gpu_mem_limit")}
    return [(_CUDA, {key: str(value) for key, value in cuda.items() if value is not None}), _CPU]


def _load(config: Config, options: Any, gpu: int | None) -> Any:
    path = os.path.join(pb_utils.get_model_dir(), config["default_model_filename"])
    if os.path.isdir(path):  # a graph and its external weights, in a folder of their own
        path = os.path.join(path, "model.onnx")
    chosen = providers(config, gpu)
    try:
        session = _onnxruntime().InferenceSession(path, options, chosen, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors have no common base
        message = f"onnxruntime cannot load {path}: {error}"
        if pointers := _lfs_pointers(Path(path).parent):
            message += (
                f" (a Git LFS pointer stands in place of {', '.join(pointers)};"
                " run `git lfs pull` in its repository)"
            )
        raise pb_utils.TritonModelException(message) from None
    if gpu is not None and _CUDA not in session.get_providers():
        raise pb_utils.TritonModelException(
            f"onnxruntime could not start its CUDA provider on GPU {gpu}; its log says why"
        )
    return session


def _lfs_pointers(folder: Path) -> list[str]:
    """The whole folder is searched, because a graph's weights may lie in other files."""
    names = []
    for file in sorted(filter(os.path.isfile, folder.rglob("*"))):
        with suppress(OSError), file.open("rb") as stream:
            if stream.read(len(_LFS_START)) == _LFS_START:
                names.append(str(file.relative_to(folder)))
    return names


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise pb_utils.TritonModelException(
            f"the onnxruntime backend needs the 'onnx' extra, and {sys.executable} has no module"
            f" '{error.name}'; run: pip install 'pb-runtime[onnx]'"
        ) from None
    return onnxruntime


def _has_cuda() -> bool:
    return _CUDA in _onnxruntime().get_available_providers()


def _text(config: Config, key: str) -> str | None:
    text: str | None = config["parameters"].get(key, {}).get("string_value")
    return text


def _number(config: Config, key: str) -> int | None:
    text = _text(config, key)
    if text is not None and not text.strip().isdecimal():
        raise pb_utils.TritonModelException(
            f"parameter {key} must be a whole number, 0 or more, not {text!r}"
        )
    return None if text is None else int(text)


def _choice(config: Config, key: str, values: Sequence[T]) -> T | None:
    """The value that the parameter selects by its position. Switches may also be true or false."""
    text = _text(config, key)
    if text is None:
        return None
    by_text = {str(position): value for position, value in enumerate(values)}
    words = {"false": "0", "true": "1"} if len(values) == 2 else {}
    try:
        return by_text[words.get(text.lower(), text)]
    except KeyError:
        raise pb_utils.TritonModelException(
            f"parameter {key} must be one of {', '.join(by_text)}, not {text!r}"
        ) from None
