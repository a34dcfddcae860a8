"""The rules for the tensors that a config declares, and for its warm-up samples.

A config that passes needs no further care on the request path: names are unique, types are
known, and a reshape always fits. Declaring no tensors at all is valid.
"""

import math

from .config import Config, invalid
from .ragged_checks import check_ragged


def check_tensors(config: Config) -> None:
    if config["max_batch_size"] < 0:
        raise invalid(config, f"max_batch_size must be 0 or more, got {config['max_batch_size']}")
    for side in ("input", "output"):
        seen = set()
        for position, tensor in enumerate(config[side], 1):
            if not tensor["name"]:
                raise invalid(config, f"{side} number {position} must specify 'name'")
            label = f"{side} '{tensor['name']}'"
            if tensor["name"] in seen:
                raise invalid(config, f"{label} is declared twice, in different ways")
            seen.add(tensor["name"])
            check_type_and_dims(config, label, tensor)
            if "reshape" in tensor:
                _check_reshape(config, label, tensor["dims"], tensor["reshape"]["shape"])
            if tensor.get("format") in ("FORMAT_NHWC", "FORMAT_NCHW") and len(tensor["dims"]) != 3:
                raise invalid(
                    config, f"{label} is {tensor['format']}, so needs 3 dims, got {tensor['dims']}"
                )
    check_ragged(config)


def check_type_and_dims(config: Config, label: str, tensor: Config) -> None:
    _check_type(config, label, tensor)
    if not tensor["dims"]:
        raise invalid(config, f"{label} must specify 'dims'; for one value, write dims: [1]")
    _check_sizes(config, f"{label} has dims", tensor["dims"])


def check_warmup(config: Config) -> None:
    largest = max(config["max_batch_size"], 1)
    for sample in config["model_warmup"]:
        label = f"model_warmup '{sample['name']}'"
        if sample["batch_size"] > largest:
            raise invalid(
                config, f"{label} has batch_size {sample['batch_size']}; the most is {largest}"
            )
        for name, tensor in sample["inputs"].items():
            where = f"input '{name}' of {label}"
            _check_type(config, where, tensor)
            if any(size < 0 for size in tensor["dims"]):
                raise invalid(config, f"{where} needs fixed dims, got {tensor['dims']}")
            if not tensor.keys() & {"zero_data", "random_data", "input_data_file"}:
                raise invalid(config, f"{where} needs zero_data, random_data or input_data_file")


def _check_type(config: Config, label: str, tensor: Config) -> None:
    if tensor["data_type"] == "TYPE_INVALID" or not isinstance(tensor["data_type"], str):
        raise invalid(config, f"{label} must specify 'data_type', such as TYPE_FP32")


def _check_sizes(config: Config, label: str, sizes: list[int]) -> None:
    if any(size < 1 and size != -1 for size in sizes):
        raise invalid(config, f"{label} {sizes}; each must be 1 or more, or -1 for any size")


def _check_reshape(config: Config, label: str, dims: list[int], shape: list[int]) -> None:
    if not shape and config["max_batch_size"] == 0:
        raise invalid(config, f"{label} has an empty reshape, which needs max_batch_size above 0")
    _check_sizes(config, f"{label} has reshape", shape)
    if _fixed_runs(dims) != _fixed_runs(shape):
        raise invalid(
            config,
            f"{label} cannot reshape dims {dims} to {shape}; both need the same number of "
            "elements before, between and after any -1",
        )


def _fixed_runs(sizes: list[int]) -> list[int]:
    """The element count of each stretch between variable sizes: [2, 3, -1, 4] gives [6, 4]."""
    runs: list[list[int]] = [[]]
    for size in sizes:
        if size == -1:
            runs.append([])
        else:
            runs[-1].append(size)
    return [math.prod(run) for run in runs]
