"""What the user has asked a smoke test to send and to expect. A fault here is wrong usage."""

from __future__ import annotations

import argparse
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.cli.smoke.input_data import InputStep, read_input_data
from pb_runtime.cli.usage import UsageError
from pb_runtime.repository import lfs
from pb_runtime.server.plan import RESERVED
from pb_runtime.wire import dtypes
from pb_runtime.wire.parameters import Parameters

# Unless --timeout says otherwise.
LOAD_SECONDS, REQUEST_SECONDS = 600.0, 60.0


@dataclass
class SmokePlan:
    given: dict[str, Array]
    expected: dict[str, Array]
    shapes: dict[str, tuple[int, ...]]  # without the batch
    rtol: float
    atol: float
    repeats: int | None  # None for as many as fit a moment
    load_seconds: float | None  # None for no limit
    request_seconds: float | None
    sequences: list[list[InputStep]] = field(default_factory=list)
    parameters: Parameters = field(default_factory=dict)  # of every request

    def steps(self) -> list[InputStep]:
        return [step for sequence in self.sequences for step in sequence]


def read_plan(arguments: argparse.Namespace) -> SmokePlan:
    for flag in ("rtol", "atol", "repeat", "timeout"):
        if not (getattr(arguments, flag) or 0) >= 0:
            raise UsageError(f"--{flag} must be 0 or more")
    if arguments.debug and arguments.timeout:
        raise UsageError("--timeout cannot end a model that --debug runs in this process")
    is_unlimited = arguments.debug or arguments.timeout in (0, math.inf)
    return SmokePlan(
        _read_arrays("--input", arguments.input),
        _read_arrays("--expect", arguments.expect),
        dict(map(_read_shape, arguments.shape)),
        arguments.rtol,
        arguments.atol,
        0 if arguments.debug and arguments.repeat is None else arguments.repeat,
        None if is_unlimited else arguments.timeout or LOAD_SECONDS,
        None if is_unlimited else arguments.timeout or REQUEST_SECONDS,
        read_input_data(arguments.input_data) if arguments.input_data is not None else [],
        _read_parameters(arguments.parameter),
    )


def _read_parameters(arguments: Iterable[str]) -> Parameters:
    parameters: dict[str, bool | int | float | str] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not name or not equals:
            raise UsageError(f"--parameter takes NAME=VALUE, not {argument!r}")
        if name in parameters:
            raise UsageError(f"--parameter gives '{name}' twice")
        if name in RESERVED or name.startswith("triton_"):
            raise UsageError(f"--parameter: '{name}' is reserved, so a server gives it to no model")
        parameters[name] = _typed(text)
    return parameters


def _typed(text: str) -> bool | int | float | str:
    """A boolean, a number or a quoted string as JSON reads it. Anything else is a string."""
    if text.lower() in ("true", "false"):  # as a string, Python's False would count as true
        return text.lower() == "true"
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value)):
            return value
    return text


def _read_shape(argument: str) -> tuple[str, tuple[int, ...]]:
    found = re.fullmatch(r"(.+)[:=]\s*(\d+(?:\s*,\s*\d+)*)", argument)
    if found is None:
        raise UsageError(f"--shape takes NAME:3,224,224, not {argument!r}")
    return found[1], tuple(map(int, found[2].split(",")))


def _read_arrays(flag: str, arguments: Iterable[str]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for argument in arguments:
        name, _, file = argument.partition("=")
        if not name or not file:
            raise UsageError(f"{flag} takes NAME=FILE.npy, not {argument!r}")
        if name in arrays:
            raise UsageError(f"{flag} gives '{name}' twice")
        arrays[name] = _read_array(f"{flag} {name}", file)
    return arrays


def _read_array(label: str, file: str) -> Array:
    try:
        with open(file, "rb") as stream:
            # An object array is a pickle, and loading one runs whatever code it holds.
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    except OSError as error:
        raise UsageError(f"{label}: cannot read {file}: {error.strerror}") from None
    except Exception as error:  # a damaged header fails in many ways
        if Path(file).is_file() and lfs.is_pointer_file(Path(file)):
            raise UsageError(f"{label}: {file}: {lfs.POINTER}") from None
        advice = "; save strings with dtype=bytes or str" if "pickle" in str(error) else ""
        raise UsageError(f"{label}: {file} is not a usable .npy file ({error}){advice}") from None
    if dtypes.from_numpy(array.dtype) is None:
        raise UsageError(f"{label}: {file} holds {array.dtype}, which is no tensor type")
    return array
