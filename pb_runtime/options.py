"""Our own settings: a runtime's, and the `PB_*` entries of a model's `parameters`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pb_runtime.errors import Code, InferenceError
from pb_runtime.repository import Config, parameter

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Options:
    """What holds for every model of a runtime."""

    cpu_fallback: bool = False
    strict: bool = False
    backend_directory: Path | None = None
    model_config_name: str = ""  # picks each model's configs/NAME.pbtxt, where it has one
    in_process: bool = False
    loads_neighbours: bool = False  # a model beside the path is loaded when another needs it
    loads_awake: bool = False  # a model that could start asleep does not
    logs_output: bool = False  # what stubs print goes to the log
    audit: bool = False  # stubs log what Triton would refuse
    shares_imports: bool = False  # a stub on the host's interpreter gets the host's `sys.path`
    spin: bool | None = None  # whether waiters do; by default, unless there is a CPU quota
    queue_limit: int = 100_000  # for a model that sets none of its own
    memory_limit: int | None = None  # bytes, of all the models' processes
    loads_at_once: int | None = None
    # The `PB_*` parameters of each model that does not set them itself.
    model_options: Mapping[str, str] = field(default_factory=dict)
    # By backend, the `parameters` of each model that does not set them itself.
    backend_parameters: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def applied_to(self, config: Config) -> Config:
        given = {**self.model_options, **self.backend_parameters.get(config["backend"], {})}
        defaults = {key: {"string_value": value} for key, value in given.items()}
        return config | {"parameters": defaults | config["parameters"]}


def check_model_options(given: Mapping[str, object]) -> dict[str, str]:
    """As the text of parameters. Raises ValueError for one that no model could load with."""
    texts = {key: str(value) for key, value in given.items()}
    config = {"parameters": {key: {"string_value": text} for key, text in texts.items()}}
    for key in texts:
        if key not in _MODEL_OPTIONS:
            raise ValueError(
                f"there is no model option {key!r}; there are {sorted(_MODEL_OPTIONS)}"
            )
        try:
            _MODEL_OPTIONS[key](config, key)
        except InferenceError as error:
            raise ValueError(error.message) from None
    return texts


def count_option(config: Config, key: str, default: int, may_be_zero: bool = False) -> int:
    if may_be_zero and (parameter(config, key) or "").strip() == "0":
        return 0
    what = "0 or a whole number" if may_be_zero else "a whole number"
    return int(_positive(config, key, int, what) or default)


def preload_option(config: Config, key: str = "PB_PRELOAD") -> str:
    """One of "initialize" and "import", or "" for off."""
    text = (parameter(config, key) or "").lower()
    if text in ("initialize", "import"):
        return text
    if text not in ("", "off") and _FLAGS.get(text, True):
        raise InferenceError(
            f'parameter {key} must be "initialize", "import" or "off", not {text!r}',
            Code.INVALID_ARG,
        )
    return ""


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


_count = partial(count_option, default=1)
_MODEL_OPTIONS: dict[str, Callable[[Config, str], object]] = {
    **dict.fromkeys(("PB_CONCURRENCY", "PB_MAX_INSTANCES", "PB_MAX_QUEUE_SIZE"), _count),
    **dict.fromkeys(("PB_MAX_RSS_MB", "PB_THREADS"), _count),
    **dict.fromkeys(("PB_EXECUTE_TIMEOUT", "PB_IDLE_SECONDS", "PB_LOAD_TIMEOUT"), seconds_option),
    "PB_MIN_INSTANCES": partial(_count, may_be_zero=True),
    "PB_PRELOAD": preload_option,
    "PB_STRICT": partial(flag_option, default=False),
}
