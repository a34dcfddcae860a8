"""ModelInferRequest and ModelInferResponse, to and from bytes.

Protobuf would copy a tensor three times each way. So the raw contents are cut
out of a request before it is parsed, and joined to a response once it is
serialized: a message is its fields, one after another, in any order. What is
left repeats from request to request, and goes through a cache.
"""

from __future__ import annotations

import json
from functools import lru_cache
from operator import attrgetter
from typing import Any

from google.protobuf.message import DecodeError

from pb_runtime.request import Request
from pb_runtime.server.core import Core
from pb_runtime.server.grpc.plans import malformed, plan_of
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.inference import Inference, fetch, make_request
from pb_runtime.server.plan import (
    CACHED_PLANS,
    LONGEST_CACHED,
    RequestPlan,
    Shape,
)
from pb_runtime.server.refusals import invalid
from pb_runtime.tensors import from_bytes
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import SEQUENCE_END, SEQUENCE_START

# The first byte of a field: its number, and 2 for "has a length".
_ID = 3 << 3 | 2
_RAW_INPUT = 7 << 3 | 2
_RAW_OUTPUT = 6 << 3 | 2
_STREAMED_RESPONSE = 2 << 3 | 2
_MOST_FIELDS = 100_000

_LAYOUT = attrgetter("name", "dtype", "shape")

Parts = tuple[str, bytes, list[memoryview]]  # the id, the other fields, and the raw contents


def split(message: bytes) -> Parts:
    try:
        parts = _split(message)
        if parts is None:  # it has fields from some later schema, or is malformed
            parsed = service_pb2.ModelInferRequest.FromString(message)
            parsed.DiscardUnknownFields()
            parts = _split(parsed.SerializeToString())
    except (DecodeError, UnicodeDecodeError) as error:
        raise malformed(error) from None
    if parts is None:
        raise invalid(f"the request has more than {_MOST_FIELDS} inputs, outputs and parameters")
    return parts


def _split(message: bytes) -> Parts | None:
    request_id = ""
    fields: list[bytes] = []
    raws: list[memoryview] = []
    view, at, size = memoryview(message), 0, len(message)
    try:
        for _ in range(_MOST_FIELDS):
            if at >= size:
                return (request_id, b"".join(fields), raws) if at == size else None
            tag, length, start = message[at], message[at + 1], at + 2
            if tag & 0x87 != 2:
                return None
            if length > 0x7F:
                length, start = _read_varint(message, at + 1)
            if tag == _RAW_INPUT:
                raws.append(view[start : start + length])
            elif tag == _ID:
                request_id = message[start : start + length].decode()
            else:
                fields.append(message[at : start + length])
            at = start + length
    except IndexError:
        pass
    return None


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[at + index] & 0x7F) << 7 * index
        if message[at + index] < 0x80:
            return value, at + index + 1
    raise IndexError


async def decode(core: Core, parts: Parts) -> tuple[RequestPlan, Request]:
    request_id, head, raws = parts
    plan, model, version = await plan_of(head, tuple(map(len, raws)))
    arena, contents = core.engine.arena, iter(raws)
    tensors = [
        from_bytes(arena, spec.name, spec.dtype, spec.shape, next(contents))
        if spec.data is None and spec.place is None
        else await fetch(core, spec)
        for spec in plan.inputs
    ]
    request = await make_request(plan, model, version, tensors)
    request.request_id = request_id
    return plan, request


def encode(inference: Inference, response: Response, streamed: bool = False) -> bytes:
    """A ModelInferResponse, or one wrapped in a ModelStreamInferResponse."""
    request, outputs = inference.request, inference.plan.outputs
    layout = tuple(map(_LAYOUT, response.outputs))
    final = response.last if streamed else None
    head = _head if len(response.parameters) > LONGEST_CACHED else _head_cached
    parts: list[bytes | memoryview] = [
        head(request.model_name, request.model_version, layout, response.parameters, final)
    ]
    if request.request_id:
        text = request.request_id.encode()
        parts += (_field(_ID, len(text)), text)
    for tensor in response.outputs:
        data = b"" if outputs and outputs[tensor.name].place else tensor.buffer()
        parts += (_field(_RAW_OUTPUT, len(data)), data)
    if streamed:
        if inference.plan.correlation_id or inference.plan.flags:
            parts.append(_sequence_echo(inference.plan))
        parts.insert(0, _field(_STREAMED_RESPONSE, sum(map(len, parts))))
    return b"".join(parts)


def _head(
    model: str,
    version: int,
    layout: tuple[tuple[str, str, Shape], ...],
    parameters: str,
    final: bool | None,
) -> bytes:
    message = service_pb2.ModelInferResponse(model_name=model, model_version=str(version))
    for name, dtype, shape in layout:
        message.outputs.add(name=name, datatype=dtype, shape=shape)
    for key, value in json.loads(parameters or "{}").items():
        _set(message.parameters[key], value)
    if final is not None:
        message.parameters["triton_final_response"].bool_param = final
    return bytes(message.SerializeToString())


_head_cached = lru_cache(CACHED_PLANS)(_head)


def _sequence_echo(plan: RequestPlan) -> bytes:
    message = service_pb2.ModelInferResponse()
    _set(message.parameters["sequence_id"], plan.correlation_id)
    _set(message.parameters["sequence_start"], bool(plan.flags & SEQUENCE_START))
    _set(message.parameters["sequence_end"], bool(plan.flags & SEQUENCE_END))
    return bytes(message.SerializeToString())


def _set(parameter: Any, value: Any) -> None:
    if isinstance(value, bool):
        parameter.bool_param = value
    elif isinstance(value, float):
        parameter.double_param = value
    elif isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        setattr(parameter, "int64_param" if value < 1 << 63 else "uint64_param", value)
    else:
        parameter.string_param = str(value)


def _field(tag: int, length: int) -> bytes:
    """What comes before a field's content."""
    start = [tag]
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes((*start, length))
