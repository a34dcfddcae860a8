"""Which of a config's settings have no effect here.

Fields are honoured by name, so one that a newer schema adds is reported until it is listed.
A value that asks for nothing, such as `response_cache { enable: false }`, is not reported.
"""

from typing import Any

from pb_runtime.snapshots.histograms import DEFAULT_BUCKETS, configured_buckets

from .config import Config
from .ragged_checks import JOINING_BACKENDS

_HONOURED = {
    "name",
    "platform",
    "backend",
    "version_policy",
    "max_batch_size",
    "dynamic_batching",
    "sequence_batching",
    "ensemble_scheduling",
    "default_model_filename",
    "parameters",
    "model_warmup",
    "model_transaction_policy",
    "metric_tags",
}
_TENSOR = {"name", "data_type", "dims", "reshape"}
_HONOURED_WITHIN = {
    # `format` only describes an input to clients, in Triton too.
    "input": _TENSOR | {"format", "optional", "allow_ragged_batch"},
    "output": _TENSOR | {"label_filename"},
    "instance_group": {"name", "kind", "count", "gpus"},
    "model_metrics": {"metric_control"},
    # Every completed config has these two.
    "optimization": {"input_pinned_memory", "output_pinned_memory"},
}
_IGNORED_INSIDE = (
    "ensemble_scheduling.max_inflight_requests",
    "ensemble_scheduling.step.model_namespace",
    "sequence_batching.state.use_growable_memory",
    "sequence_batching.state.use_same_buffer_for_input_output",
)


def ignored_fields(config: Config) -> list[str]:
    """The dotted name of each field that is set and not honoured, once."""
    names = []
    for field, value in config.items():
        if field in _HONOURED_WITHIN:
            names += [
                f"{field}.{key}"
                for entry in (value if isinstance(value, list) else [value])
                for key in entry
                if key not in _HONOURED_WITHIN[field] and _is_set(entry[key])
            ]
        elif field not in _HONOURED and _is_set(value):
            names.append(field)
    names += [name for name in _IGNORED_INSIDE if _is_set_at(config, name.split("."))]
    unknown = [family for family in configured_buckets(config) if family not in DEFAULT_BUCKETS]
    names += [f"model_metrics.metric_control (for {family!r})" for family in unknown]
    by_backend = _honoured_by_backend(config)
    return [name for name in dict.fromkeys(names) if name not in by_backend]


def _honoured_by_backend(config: Config) -> set[str]:
    fields = {"batch_input", "batch_output"} if config["backend"] in JOINING_BACKENDS else set()
    if config["backend"] != "python" and config["runtime"] == "model.py":
        fields.add("runtime")  # this is what a Python-based backend is
    elif config["backend"] == "onnxruntime":
        fields.add("optimization.graph")
        if _has_only_gpu_accelerators(config):
            fields.add("optimization.execution_accelerators")
    return fields


def _has_only_gpu_accelerators(config: Config) -> bool:
    """And an instance that can use them."""
    for_the_cpu = ["optimization", "execution_accelerators", "cpu_execution_accelerator"]
    kinds = {group["kind"] for group in config["instance_group"]}
    return "KIND_GPU" in kinds and not _is_set_at(config, for_the_cpu)


def _is_set_at(value: Any, path: list[str]) -> bool:
    if isinstance(value, list):
        return any(_is_set_at(entry, path) for entry in value)
    return _is_set_at(value.get(path[0], {}), path[1:]) if path else _is_set(value)


def _is_set(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_set, value.values()))
    return bool(value) and value != "PRIORITY_DEFAULT"
