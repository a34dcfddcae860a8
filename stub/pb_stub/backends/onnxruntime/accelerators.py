"""A config's `gpu_execution_accelerator` list, as the options of onnxruntime's providers.

An accelerator only makes a model faster, so what cannot be honoured is a warning.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import triton_python_backend_utils as pb_utils
from pb_stub.backends.settings import SWITCH, Config

ProviderOptions = dict[str, str]

_PRECISIONS = {"FP16": "trt_fp16_enable", "BF16": "trt_bf16_enable", "INT8": "trt_int8_enable"}
_RENAMED = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_SWITCHES = {
    "int8_use_native_calibration_table", "trt_build_heuristics_enable",
    "trt_context_memory_sharing_enable", "trt_detailed_build_log", "trt_dla_enable",
    "trt_dump_ep_context_model", "trt_dump_subgraphs", "trt_engine_cache_enable",
    "trt_force_sequential_engine_build", "trt_force_timing_cache", "trt_layer_norm_fp32_fallback",
    "trt_sparsity_enable", "trt_timing_cache_enable",
}  # fmt: skip
_INTEGERS = {
    "max_workspace_size_bytes", "trt_auxiliary_streams", "trt_builder_optimization_level",
    "trt_dla_core", "trt_ep_context_embed_mode", "trt_max_partition_iterations",
    "trt_min_subgraph_size",
}  # fmt: skip
_TEXTS = {
    "int8_calibration_table_name", "trt_engine_cache_path", "trt_engine_cache_prefix",
    "trt_ep_context_file_path", "trt_extra_plugin_lib_paths", "trt_profile_max_shapes",
    "trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_tactic_sources",
    "trt_timing_cache_path",
}  # fmt: skip
_CUDA_SWITCHES = {"do_copy_in_default_stream", "use_ep_level_unified_stream"}


def gpu_accelerators(config: Config) -> dict[str, ProviderOptions]:
    """The options for "tensorrt" and for "cuda", where the config asks for them."""
    accelerators = config.get("optimization", {}).get("execution_accelerators", {})
    found: dict[str, ProviderOptions] = {}
    for entry in accelerators.get("gpu_execution_accelerator", ()):
        name = entry["name"]
        if name not in _TRANSLATORS:
            _ignore(config, f"the accelerator {name!r}", "only 'tensorrt' and 'cuda' exist")
            continue
        options = found.setdefault(name, {})
        for key, value in sorted(entry["parameters"].items()):
            try:
                options |= _TRANSLATORS[name](key, value)
            except ValueError as error:
                _ignore(config, f"the {name} parameter {key!r}", str(error))
    return found


def _for_tensorrt(key: str, value: str) -> ProviderOptions:
    if key == "precision_mode":
        if value != "FP32" and value not in _PRECISIONS:
            raise ValueError(f"it must be FP32, FP16, BF16 or INT8, not {value!r}")
        return {} if value == "FP32" else {_PRECISIONS[value]: "True"}
    if key == "trt_cuda_graph_enable":
        return _without_a_graph(value)
    if key in _SWITCHES:
        value = str(_switch(value))  # this provider refuses 1 and 0
    elif key in _INTEGERS:
        if not re.fullmatch("-?[0-9]+", value):
            raise ValueError(f"it must be a whole number, not {value!r}")
    elif key not in _TEXTS:
        raise ValueError("Triton has no such parameter")
    return {_RENAMED.get(key, key): value} if value else {}


def _for_cuda(key: str, value: str) -> ProviderOptions:
    if key == "enable_cuda_graph":
        return _without_a_graph(value)
    if key in _CUDA_SWITCHES:
        return {key: str(int(_switch(value)))}
    return {key: value} if value else {}


def _without_a_graph(value: str) -> ProviderOptions:
    if _switch(value):
        raise ValueError("a CUDA graph would replay the first request's addresses for every other")
    return {}


def _switch(value: str) -> bool:
    if value.lower() not in SWITCH:
        raise ValueError(f"it must be true or false, not {value!r}")
    return SWITCH[value.lower()]


def _ignore(config: Config, what: str, why: str) -> None:
    pb_utils.Logger.log_warn(f"model '{config['name']}' ignores {what}: {why}")


_TRANSLATORS: dict[str, Callable[[str, str], ProviderOptions]] = {
    "tensorrt": _for_tensorrt,
    "cuda": _for_cuda,
}
