"""What an inference request asks for, whichever protocol it came by.

A plan is checked as it is made and never changes, so the faces cache it by the
bytes that it was parsed from. It holds no region: those are looked up on each use.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pb_runtime.server.refusals import invalid, shown
from pb_runtime.wire import dtypes
from pb_runtime.wire.parameters import encode_parameters
from pb_runtime.wire.structs import SEQUENCE_END, SEQUENCE_START
from pb_runtime.wire.tables import holds
from pb_runtime.wire.tensor import MAX_RANK

Shape = tuple[int, ...]
Fields = Mapping[str, Any]

CACHED_PLANS = 512
LONGEST_CACHED = 2048  # bytes of a request's head


class Place(NamedTuple):
    """A range of a client's region."""

    region: str
    offset: int
    nbytes: int


class Input(NamedTuple):
    """With neither `data` nor `place`, its bytes follow the request's head.

    Long `data` comes in pieces, which can be read only once. Such a plan is never cached.
    """

    name: str
    dtype: str
    shape: Shape
    nbytes: int
    data: bytes | Iterator[bytes] | None = None
    place: Place | None = None


class Output(NamedTuple):
    name: str
    binary: bool
    classes: int = 0
    place: Place | None = None


@dataclass(slots=True)  # a frozen one takes five times as long to make
class RequestPlan:
    inputs: tuple[Input, ...]
    input_bytes: int
    has_strings: bool
    request_id: str
    outputs: dict[str, Output]  # empty for all of them
    output_names: tuple[str, ...] = ()
    reworked: tuple[Output, ...] = ()  # those that are classified, or go to a region
    binary_output: bool = False
    empty_final_response: bool = False
    correlation_id: int | str = 0
    flags: int = 0
    priority: int = 0
    timeout: int = 0  # microseconds
    parameters: str = ""  # the model's own, as a JSON object


def make_plan(
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    parameters: Fields,
    request_id: str = "",
    written: str = "",
) -> RequestPlan:
    """`written` has the model's own parameters as JSON, if `parameters` does not."""
    size, has_strings = 0, False
    for each in inputs:
        size += each.nbytes
        has_strings |= each.dtype == "BYTES"
    plan = RequestPlan(tuple(inputs), size, has_strings, request_id, {})
    if outputs:
        plan.outputs = {output.name: output for output in outputs}
        plan.output_names = tuple([output.name for output in outputs])
        plan.reworked = tuple([output for output in outputs if output.classes or output.place])
    own = own_parameters(parameters) if parameters else ""
    plan.parameters = written or own
    if not RESERVED.isdisjoint(parameters):
        _apply_reserved(plan, parameters)
    return plan


def _apply_reserved(plan: RequestPlan, parameters: Fields) -> None:
    plan.binary_output = switch(parameters, "binary_data_output")
    plan.empty_final_response = switch(parameters, "triton_enable_empty_final_response")
    sequence = parameters.get("sequence_id")
    plan.correlation_id = (
        sequence if isinstance(sequence, str) else whole(parameters, "sequence_id")
    )
    plan.flags = SEQUENCE_START * switch(parameters, "sequence_start")
    plan.flags |= SEQUENCE_END * switch(parameters, "sequence_end")
    plan.priority = whole(parameters, "priority")
    plan.timeout = whole(parameters, "timeout")


def own_parameters(parameters: Fields) -> str:
    own = {key: value for key, value in parameters.items() if key not in RESERVED}
    for key, value in own.items():
        if key.startswith("triton_"):
            raise invalid(
                "parameter keys starting with 'triton_' are reserved for Triton usage:"
                f" {brief(key)!r}"
            )
        if not isinstance(value, (bool, int, float, str)):
            raise invalid(
                f"parameter '{brief(key)}' has invalid type. It should be either 'int', 'bool',"
                f" 'double' or 'string', not {shown(value)}"
            )
    return encode_parameters(own) if own else ""


def brief(text: str, most: int = 1024) -> str:
    """A name or a message, without its middle if it is too long to send back."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


# All that is read of the parameters of an input or an output.
TENSOR_PARAMETERS = frozenset(
    {"shared_memory_region", "shared_memory_offset", "shared_memory_byte_size"}
    | {"binary_data_size", "binary_data", "classification"}
)
RESERVED = frozenset(
    {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout"}
    | {"binary_data_output", "triton_enable_empty_final_response"}
)


def check_layout(name: Any, dtype: Any, shape: Any, rank: int = 0) -> Shape:
    """With a `rank`, `shape` may be only the first dimensions of one that has too many."""
    if not isinstance(name, str) or not name:
        raise invalid(f"an input's 'name' must be a string that is not empty, not {shown(name)}")
    if dtype not in dtypes.NAMES[1:]:
        known = ", ".join(dtypes.NAMES[1:])
        raise invalid(
            f"invalid datatype for input '{brief(name)}': {shown(dtype)} is not one of {known}"
        )
    if not isinstance(shape, list) or any(type(dim) is not int or dim < 0 for dim in shape):
        raise invalid(
            f"the 'shape' of input '{brief(name)}' must be a list of whole numbers, none of them"
            f" negative, not {shown(shape)}"
        )
    if len(shape) > MAX_RANK:
        raise invalid(
            f"input '{brief(name)}' has {rank or len(shape)} dimensions; the most is {MAX_RANK}"
        )
    if not holds(_least_size(dtype, shape), dtype, tuple(shape)):
        raise invalid(
            f"the 'shape' of input '{brief(name)}' overflows: {shape} has too many elements"
        )
    return tuple(shape)


def sized_input(
    model: str, name: str, dtype: str, shape: Shape, nbytes: int, place: Place | None = None
) -> Input:
    """An input whose bytes are elsewhere, if there are as many as its shape needs."""
    if not holds(nbytes, dtype, shape):
        least = "at least " if dtype == "BYTES" else ""
        raise invalid(
            f"input byte size mismatch for input '{brief(name)}' for model '{model}'."
            f" Expected {least}{_least_size(dtype, shape)}, got {nbytes},"
            f" for {dtype} of shape {list(shape)}"
        )
    return Input(name, dtype, shape, nbytes, None, place)


def make_output(name: Any, parameters: Fields, binary: bool) -> Output:
    if not isinstance(name, str):
        raise invalid(f"an output's 'name' must be a string, not {shown(name)}")
    classes, place = whole(parameters, "classification"), place_of(name, parameters)
    if classes and place:
        raise invalid(f"Output can't set both 'shared_memory_region' and 'classification': {name}")
    if "classification" in parameters and not classes:
        raise invalid(
            f"invalid value for 'classification' of output '{brief(name)}': expected >= 1"
        )
    return Output(name, switch(parameters, "binary_data", binary), classes, place)


def place_of(tensor: str, parameters: Fields) -> Place | None:
    region = parameters.get("shared_memory_region")
    if region is None:
        if "shared_memory_byte_size" in parameters or "shared_memory_offset" in parameters:
            raise invalid(f"'{tensor}' has a shared memory range, but no 'shared_memory_region'")
        return None
    if not isinstance(region, str):
        raise invalid(f"'shared_memory_region' of '{tensor}' must be a string: {shown(region)}")
    if "shared_memory_byte_size" not in parameters:
        raise invalid(
            "'shared_memory_byte_size' must be specified along with 'shared_memory_region'"
            f" for '{tensor}'"
        )
    offset = whole(parameters, "shared_memory_offset")
    return Place(region, offset, whole(parameters, "shared_memory_byte_size"))


def whole(fields: Fields, key: str) -> int:
    value = fields.get(key, 0)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise invalid(f"'{key}' must be a whole number from 0 to 2^64 - 1, not {shown(value)}")
    return value


def switch(fields: Fields, key: str, default: bool = False) -> bool:
    value = fields.get(key, default)
    if not isinstance(value, bool):
        raise invalid(f"'{key}' must be true or false, not {shown(value)}")
    return value


def parse_version(text: str) -> int:
    """-1 stands for the latest."""
    if text in ("", "-1"):
        return -1
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise invalid(
            f"failed to get model version from specified version string {shown(text)}:"
            " a version is a whole number"
        )
    return int(text)


def _least_size(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * dtypes.ITEM_SIZE.get(dtype, 4)
