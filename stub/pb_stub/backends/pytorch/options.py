"""A config's parameters and an instance's kind, as PyTorch's settings. The names are Triton's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

import triton_python_backend_utils as pb_utils
from pb_stub.backends import settings
from pb_stub.backends.pytorch import naming
from pb_stub.backends.settings import Config

CPU = torch.device("cpu")

_JIT_SWITCHES = {
    "ENABLE_JIT_EXECUTOR": "_jit_set_profiling_executor",
    "ENABLE_JIT_PROFILING": "_jit_set_profiling_mode",
    "ENABLE_TENSOR_FUSER": "_jit_set_texpr_fuser_enabled",
}


def choose_device(config: Config, args: dict[str, str]) -> torch.device | None:
    """None for KIND_MODEL, which leaves a model on its own devices."""
    if args["model_instance_kind"] != "GPU":
        return None if args["model_instance_kind"] == "MODEL" else CPU
    if not torch.cuda.is_available():
        # Not an error: a config that names no kind gets a GPU wherever there is one.
        warn_of_cpu(config, f"the PyTorch of {sys.executable} cannot use CUDA")
        return CPU
    device = torch.device("cuda", int(args["model_instance_device_id"]))
    torch.cuda.set_device(device)
    return device


def warn_of_cpu(config: Config, reason: str) -> None:
    pb_utils.Logger.log_warn(f"model '{config['name']}' runs on the CPU: {reason}")


def configure_process(config: Config) -> None:
    # Triton's Python runtime has one thread of each kind, and the others have PyTorch's default.
    usual = 1 if naming.is_python_runtime(config) else None
    threads = _threads(config, "INTRA_OP_THREAD_COUNT") or _threads(config, "NUM_THREADS")
    if threads := threads or (None if settings.text(config, "PB_THREADS") else usual):
        torch.set_num_threads(threads)
    threads = _threads(config, "INTER_OP_THREAD_COUNT") or _threads(config, "NUM_INTEROP_THREADS")
    if (threads := threads or usual) and threads != torch.get_num_interop_threads():
        try:
            torch.set_num_interop_threads(threads)
        except RuntimeError as error:  # it can be set once, and `in_process` models share it
            pb_utils.Logger.log_warn(f"model '{config['name']}' keeps its threads: {error}")

    for key, setter in _JIT_SWITCHES.items():
        if (value := settings.switch(config, key)) is not None:
            getattr(torch._C, setter)(value)
    if settings.switch(config, "DISABLE_CUDNN"):
        torch.backends.cudnn.enabled = False
    if settings.switch(config, "ENABLE_WEIGHT_SHARING") and not settings.text(config, "PB_PRELOAD"):
        pb_utils.Logger.log_warn(
            f"model '{config['name']}': ENABLE_WEIGHT_SHARING has no effect, since each instance is"
            ' a process. On the CPU, they share their weights with PB_PRELOAD set to "initialize"'
        )


def _threads(config: Config, key: str) -> int | None:
    return None if settings.text(config, key) == "-1" else settings.number(config, key)


class CallModes:
    """The settings that hold for one thread, and so are made for each call."""

    def __init__(self, config: Config) -> None:
        is_inference = settings.switch(config, "INFERENCE_MODE") is not False
        self._grad_mode: Callable[[], AbstractContextManager[Any]]
        self._grad_mode = torch.inference_mode if is_inference else torch.no_grad
        self._optimizes = not settings.switch(config, "DISABLE_OPTIMIZED_EXECUTION")
        self._cleans_cache = settings.switch(config, "ENABLE_CACHE_CLEANING")

    def run(self, call: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Any:
        try:
            with self._grad_mode(), torch.jit.optimized_execution(self._optimizes):
                return call(inputs)
        finally:
            if self._cleans_cache:
                torch.cuda.empty_cache()
