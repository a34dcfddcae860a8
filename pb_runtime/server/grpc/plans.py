"""The plan of a ModelInferRequest, from all of its fields but the id and the raw contents."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.plan import (
    CACHED_PLANS,
    LONGEST_CACHED,
    Input,
    RequestPlan,
    check_layout,
    make_output,
    make_plan,
    parse_version,
    place_of,
    sized_input,
)
from pb_runtime.server.refusals import invalid
from pb_runtime.server.values import listed_input
from pb_runtime.wire.dtypes import ITEM_SIZE

_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64")},
    "BYTES": "bytes_contents",
}


async def plan_of(
    head: bytes | memoryview, raw_sizes: tuple[int, ...]
) -> tuple[RequestPlan, str, int]:
    """With the model's name and version."""
    parse = _parse_cached if len(head) <= LONGEST_CACHED else _parse
    return parse(bytes(head), raw_sizes)


def _parse(head: bytes, raw_sizes: tuple[int, ...]) -> tuple[RequestPlan, str, int]:
    try:
        message = service_pb2.ModelInferRequest.FromString(head)
    except DecodeError as error:
        raise malformed(error) from None
    model, sizes = message.model_name, list(reversed(raw_sizes))
    inputs = [_parse_input(model, entry, sizes, bool(raw_sizes)) for entry in message.inputs]
    if sizes:
        raise invalid(f"{len(sizes)} of the raw_input_contents for model '{model}' have no input")
    outputs = [make_output(each.name, plain(each.parameters), True) for each in message.outputs]
    plan = make_plan(inputs, outputs, plain(message.parameters))
    return plan, model, parse_version(message.model_version)


_parse_cached = lru_cache(CACHED_PLANS)(_parse)


def _parse_input(model: str, entry: Any, sizes: list[int], is_raw: bool) -> Input:
    name, dtype = entry.name, entry.datatype
    shape = check_layout(name, dtype, list(entry.shape))
    place = place_of(name, plain(entry.parameters))
    if (place or is_raw) and entry.contents.ListFields():
        raise invalid(
            "contents field must not be specified when using raw_input_contents or shared memory"
            f" for '{name}' for model '{model}'"
        )
    if place:
        return sized_input(model, name, dtype, shape, place.nbytes, place)
    if is_raw:
        if not sizes:
            raise invalid(f"raw_input_contents has no entry for '{name}' for model '{model}'")
        return sized_input(model, name, dtype, shape, sizes.pop())
    if dtype not in _CONTENTS:
        raise invalid(f"input '{name}' is {dtype}, which can be sent only in raw_input_contents")
    values = list(getattr(entry.contents, _CONTENTS[dtype]))
    if dtype != "BYTES":
        sized_input(model, name, dtype, shape, len(values) * ITEM_SIZE[dtype])
    return listed_input(name, dtype, shape, values)


def plain(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A map of parameter messages as Python values. One that holds nothing is None."""
    return {
        key: next((value for _, value in parameter.ListFields()), None)
        for key, parameter in sorted(parameters.items())
    }


def malformed(error: Exception) -> Exception:
    return invalid(f"the request is not a ModelInferRequest: {error}")
