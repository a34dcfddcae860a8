"""Reading and completing a config. A parameter with a wrong value fails the load by its name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import triton_python_backend_utils as pb_utils

T = TypeVar("T")
Config = dict[str, Any]

SWITCH = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}


def inner_dims(entry: Config) -> list[int]:
    """A tensor's dims as the model sees them, after any `reshape` and without the batch."""
    dims: list[int] = entry["reshape"]["shape"] if "reshape" in entry else entry["dims"]
    return dims


def is_complete(config: Config) -> bool:
    """Whether the config declares inputs and outputs in full, and so is taken as it is."""
    return all(config[side] and all(map(_is_filled, config[side])) for side in ("input", "output"))


def _is_filled(entry: Config) -> bool:
    return bool(entry["dims"]) and entry["data_type"] != "TYPE_INVALID"


def set_batching(config: Config, default_size: int) -> None:
    """Complete `max_batch_size` and the scheduler. The size is 0 if the model cannot batch."""
    config["max_batch_size"] = config["max_batch_size"] or default_size
    if config["max_batch_size"] > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})


def text(config: Config, key: str) -> str | None:
    value: str | None = config["parameters"].get(key, {}).get("string_value")
    return value


def number(config: Config, key: str) -> int | None:
    value = text(config, key)
    if value is not None and not value.strip().isdecimal():
        raise bad_parameter(config, key, "a whole number, 0 or more")
    return None if value is None else int(value)


def switch(config: Config, key: str) -> bool | None:
    value = text(config, key)
    if value is not None and value.lower() not in SWITCH:
        raise bad_parameter(config, key, "true or false")
    return None if value is None else SWITCH[value.lower()]


def choice(config: Config, key: str, values: Sequence[T]) -> T | None:
    """The value that the parameter selects by its position. Switches may also be true or false."""
    value = text(config, key)
    if value is None:
        return None
    by_text = {str(position): each for position, each in enumerate(values)}
    words = {"false": "0", "true": "1"} if len(values) == 2 else {}
    try:
        return by_text[words.get(value.lower(), value)]
    except KeyError:
        raise bad_parameter(config, key, f"one of {', '.join(by_text)}") from None


def bad_parameter(config: Config, key: str, expected: str) -> pb_utils.TritonModelException:
    return pb_utils.TritonModelException(
        f"parameter {key} must be {expected}, not {text(config, key)!r}"
    )
