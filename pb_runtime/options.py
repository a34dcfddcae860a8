"""Our own settings: a runtime's, and the `PB_*` entries of a model's `parameters`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pb_runtime.errors import Code, InferenceError
from pb_runtime.repository import Config, ModelSource, parameter

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Options:
    """What holds for every model of a runtime."""

    cpu_fallback: bool = False
    strict: bool = False
    backend_directory: Path | None = None
    in_process: bool = False
    loads_neighbours: bool = False  # a model beside the path is loaded when another needs it
    audit: bool = False  # stubs log what Triton would refuse
    stand_ins: Mapping[str, ModelSource] = field(default_factory=dict)  # these run in process
    queue_limit: int = 100_000  # for a model that sets none of its own
    # By backend, the `parameters` of each model that does not set them itself.
    backend_parameters: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def applied_to(self, config: Config) -> Config:
        given = self.backend_parameters.get(config["backend"], {})
        defaults = {key: {"string_value": value} for key, value in given.items()}
        return config | {"parameters": defaults | config["parameters"]}


def count_option(config: Config, key: str, default: int) -> int:
    return int(_positive(config, key, int, "a whole number") or default)


def flag_option(config: Config, key: str, default: bool) -> bool:
    text = parameter(config, key)
    if text is None:
        return default
    if text.lower() not in _FLAGS:
        raise InferenceError(
            f'parameter {key} must be "true" or "false", not {text!r}', Code.INVALID_ARG
        )
    return _FLAGS[text.lower()]


def seconds_option(config: Config, key: str) -> float | None:
    return _positive(config, key, float, "a number of seconds")


def _positive(config: Config, key: str, kind: type[float], what: str) -> float | None:
    text = parameter(config, key)
    if text is None:
        return None
    try:
        value = kind(text)
    except ValueError:
        value = 0
    if not 0 < value < math.inf:
        raise InferenceError(
            f"parameter {key} must be {what} above 0, not {text!r}", Code.INVALID_ARG
        )
    return value
