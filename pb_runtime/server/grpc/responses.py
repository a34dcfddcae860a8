"""A ModelInferResponse, as parts that are sent one after another.

Protobuf would copy a tensor three times. But a message is its fields, in any order, so the raw
contents follow the other fields straight from the arena. Those repeat, and go through a cache.
"""

from __future__ import annotations

import json
from functools import lru_cache
from operator import attrgetter
from typing import Any

from pb_runtime.errors import InferenceError
from pb_runtime.server.grpc.fields import SIZED, field_start
from pb_runtime.server.grpc.outbox import Parts
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.inference import Inference
from pb_runtime.server.plan import CACHED_PLANS, LONGEST_CACHED, RequestPlan, Shape, brief
from pb_runtime.server.refusals import text_of
from pb_runtime.server.tensors import held
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import SEQUENCE_END, SEQUENCE_START

_ID = 3 << 3 | SIZED
_RAW_OUTPUT = 6 << 3 | SIZED
_STREAMED_RESPONSE = 2 << 3 | SIZED
_LONGEST_ERROR = 256 << 10  # characters

_LAYOUT = attrgetter("name", "dtype", "shape")


def encode(inference: Inference, response: Response, streamed: bool = False) -> Parts:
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
        parts += (field_start(_ID, len(text)), text)
    for tensor in response.outputs:
        data = b"" if outputs and outputs[tensor.name].place else held(tensor)
        parts += (field_start(_RAW_OUTPUT, len(data)), data)
    if streamed:
        if inference.plan.correlation_id or inference.plan.flags:
            parts.append(_sequence_echo(inference.plan))
        parts.insert(0, field_start(_STREAMED_RESPONSE, sum(map(len, parts))))
    return parts


def encode_error(error: InferenceError, request_id: str, last: bool) -> Parts:
    """A ModelStreamInferResponse."""
    text = brief(text_of(error), _LONGEST_ERROR).encode(errors="replace").decode()
    # Clients tell an error from a response by its message not being empty.
    message = service_pb2.ModelStreamInferResponse(error_message=text or str(error.code))
    message.infer_response.id = request_id
    message.infer_response.parameters["triton_final_response"].bool_param = last
    return [message.SerializeToString()]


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
