"""A forest's one input and one output, and how a config is completed from them and held to them.

Both are tables with a row for each sample. The rows are the batch, or with no `max_batch_size`,
the first of the `dims`. The other dims may take any shape that holds a row's values.
"""

from __future__ import annotations

import math

import triton_python_backend_utils as pb_utils
from pb_stub.backends.fil.forest import Forest
from pb_stub.backends.settings import Config, inner_dims, set_batching
from triton_python_backend_utils import TritonModelException

INPUT, OUTPUT = "input__0", "output__0"

_NAMES = {"input": INPUT, "output": OUTPUT}
_DEFAULT_MAX_BATCH_SIZE = 32768  # a row is small, and clients send whole tables


def complete(config: Config, forest: Forest) -> None:
    """Fill in what the config leaves out: a whole side, or a declared tensor's type or dims."""
    spells_out_rows = any(len(entry["dims"]) > 1 for side in _NAMES for entry in config[side])
    set_batching(config, 0 if spells_out_rows else _DEFAULT_MAX_BATCH_SIZE)
    rows = [] if config["max_batch_size"] else [-1]
    for side, width in (("input", forest.features), ("output", forest.widths()[0])):
        blank = {"name": _NAMES[side], "data_type": "TYPE_INVALID", "dims": []}
        config[side] = config[side] or [blank]
        for entry in config[side]:
            entry["dims"] = entry["dims"] or [*rows, width]
            if entry["data_type"] == "TYPE_INVALID":
                entry["data_type"] = "TYPE_FP32"


def check(config: Config, forest: Forest) -> None:
    """Raise unless the config fits the forest. `output_row_shape` checks the output's dims."""
    _check_supported(config)
    for side, name in _NAMES.items():
        if (names := [entry["name"] for entry in config[side]]) != [name]:
            raise TritonModelException(
                f"a fil model has one {side}, named '{name}', but the config declares {names}"
            )
        if (data_type := config[side][0]["data_type"]) != "TYPE_FP32":
            raise TritonModelException(f"{side} '{name}' must be TYPE_FP32, not {data_type}")
    if _resolve(_row_dims(config, "input"), forest.features) is None:
        raise _wrong_dims(config, "input", f"takes {forest.features} features in each row")


def output_row_shape(config: Config, forest: Forest) -> list[int]:
    for width in forest.widths():
        if (shape := _resolve(_row_dims(config, "output"), width)) is not None:
            return shape
    widths = " or ".join(map(str, forest.widths()))
    raise _wrong_dims(config, "output", f"gives {widths} for each row: {forest.describe_answer()}")


def _check_supported(config: Config) -> None:
    if pb_utils.get_output_config_by_name(config, "treeshap_output"):
        raise TritonModelException(
            "output 'treeshap_output' is not supported, because Treelite computes no Shapley"
            " values; remove it from the config, or compute them in a Python model"
        )
    unsupported = {
        "decoupled": pb_utils.using_decoupled_model_transaction_policy(config),
        "optional": any(entry["optional"] for entry in config["input"]),
        "allow_ragged_batch": any(entry["allow_ragged_batch"] for entry in config["input"]),
        "batch_input": config["batch_input"],
        "batch_output": config["batch_output"],
        "sequence_batching.state": config.get("sequence_batching", {}).get("state"),
    }
    for field, is_set in unsupported.items():
        if is_set:
            raise TritonModelException(
                f"a fil model gives one answer for each row of its input; remove '{field}'"
            )


def _row_dims(config: Config, side: str) -> list[int]:
    dims = inner_dims(config[side][0])
    return dims if config["max_batch_size"] else dims[1:]


def _resolve(dims: list[int], width: int) -> list[int] | None:
    """The shape that fits `dims` and holds `width` values, if there is just one."""
    fixed = math.prod(size for size in dims if size != -1)
    shape = [width // fixed if size == -1 else size for size in dims]
    return shape if math.prod(shape) == width else None


def _wrong_dims(config: Config, side: str, fact: str) -> TritonModelException:
    note = "" if config["max_batch_size"] else " (with no max_batch_size, the first counts rows)"
    return TritonModelException(
        f"{side} '{_NAMES[side]}' has the dims {inner_dims(config[side][0])} in the config{note},"
        f" but the model {fact}"
    )
