"""The plan of a ModelInferRequest, from all of its fields but the id and the raw contents."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from pb_runtime.server import steps
from pb_runtime.server.grpc.long_tensors import LongTensor
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.grpc.stretches import Stretch, cut
from pb_runtime.server.parameters import Gathered
from pb_runtime.server.plan import (
    CACHED_PLANS,
    LONGEST_CACHED,
    Input,
    Output,
    RequestPlan,
    check_layout,
    make_output,
    make_plan,
    parse_version,
    place_of,
    sized_input,
)
from pb_runtime.server.refusals import invalid
from pb_runtime.server.values import check_nesting, pack
from pb_runtime.wire.dtypes import ITEM_SIZE

_Request = service_pb2.ModelInferRequest
_INPUTS, _OUTPUTS = _Request.INPUTS_FIELD_NUMBER, _Request.OUTPUTS_FIELD_NUMBER
_READ_WHOLE = {0, *_Request.DESCRIPTOR.fields_by_number} - {_INPUTS, _OUTPUTS}
_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64")},
    "BYTES": "bytes_contents",
}


async def plan_of(head: bytearray, raw_sizes: tuple[int, ...]) -> tuple[RequestPlan, str, int]:
    """With the model's name and version. A long `head` must not change until `fetch` has run."""
    if len(head) <= LONGEST_CACHED:
        return _parse_cached(bytes(head), raw_sizes)
    try:
        if len(head) > steps.PIECE:
            return await _parse_long(await cut(memoryview(head)), raw_sizes)
    except DecodeError as error:
        raise malformed(error) from None
    if len(head) > steps.SMALL:
        await steps.pause()
    return _parse(bytes(head), raw_sizes)


def _parse(head: bytes, raw_sizes: tuple[int, ...]) -> tuple[RequestPlan, str, int]:
    try:
        message = _Request.FromString(head)
    except DecodeError as error:
        raise malformed(error) from None
    model, sizes = message.model_name, list(reversed(raw_sizes))
    inputs = [_parse_input(model, entry, sizes, bool(raw_sizes)) for entry in message.inputs]
    _require_used(model, sizes)
    plan = make_plan(inputs, list(map(_parse_output, message.outputs)), plain(message.parameters))
    return plan, model, parse_version(message.model_version)


_parse_cached = lru_cache(CACHED_PLANS)(_parse)


async def _parse_long(
    stretches: list[Stretch], raw_sizes: tuple[int, ...]
) -> tuple[RequestPlan, str, int]:
    """The inputs come in a second pass, since their refusals name the model."""
    model, version, gathered, outputs = "", "", Gathered(), {}
    for stretch in stretches:
        await steps.pause()
        if stretch.number == _OUTPUTS:
            await (long := LongTensor(_Request.InferRequestedOutputTensor)).read(stretch.content)
            outputs[long.entry.name] = _parse_output(long.entry)
        elif stretch.number in _READ_WHOLE:
            piece = _Request.FromString(bytes(stretch.fields))
            model, version = piece.model_name or model, piece.model_version or version
            await gathered.add(plain(piece.parameters))
            for entry in piece.outputs:
                await steps.pause()
                outputs[entry.name] = _parse_output(entry)
    sizes, inputs = list(reversed(raw_sizes)), []
    for stretch in stretches:
        await steps.pause()
        if stretch.number == _INPUTS:
            await (long := LongTensor(_Request.InferInputTensor)).read(stretch.content)
            inputs.append(_parse_input(model, long.entry, sizes, bool(raw_sizes), long))
        elif not stretch.number:
            for entry in _Request.FromString(bytes(stretch.fields)).inputs:
                await steps.pause()
                inputs.append(_parse_input(model, entry, sizes, bool(raw_sizes)))
    _require_used(model, sizes)
    written = await gathered.text()
    plan = make_plan(inputs, [*outputs.values()], gathered.fields, "", written)
    return plan, model, parse_version(version)


def _require_used(model: str, sizes: list[int]) -> None:
    if sizes:
        raise invalid(f"{len(sizes)} of the raw_input_contents for model '{model}' have no input")


def _parse_output(entry: Any) -> Output:
    return make_output(entry.name, plain(entry.parameters), True)


def _parse_input(
    model: str, entry: Any, sizes: list[int], is_raw: bool, long: LongTensor | None = None
) -> Input:
    name, dtype = entry.name, entry.datatype
    shape = check_layout(name, dtype, entry.shape[:], long.rank if long else 0)
    place = place_of(name, plain(entry.parameters))
    if (place or is_raw) and (long.counts if long else entry.contents.ListFields()):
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
    field = _CONTENTS[dtype]
    values = getattr(entry.contents, field)[:]
    count = long.counts.get(field, 0) if long else len(values)
    if dtype != "BYTES":
        sized_input(model, name, dtype, shape, count * ITEM_SIZE[dtype])
    check_nesting(name, shape, [count])
    if long:
        return Input(name, dtype, shape, long.nbytes(dtype, field), long.pieces(dtype, field))
    data = pack(name, dtype, values)
    return Input(name, dtype, shape, len(data), data)


def plain(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A map of parameter messages as Python values. One that holds nothing is None."""
    return {
        key: next((value for _, value in parameter.ListFields()), None)
        for key, parameter in sorted(parameters.items())
    }


def malformed(error: Exception) -> Exception:
    return invalid(f"the request is not a ModelInferRequest: {error}")
