"""Requests and responses, to and from InferRequestShm and ResponseShm records.

The same two records serve both directions: a BLS call is a request from a stub.
Decoding trusts nothing, and raises only WireError. All of a record but its tokens,
data and strings is its *head*, which repeats, and so is built and parsed through a cache.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, TypeVar

from pb_runtime.errors import InferenceError
from pb_runtime.wire.cache import layout_cache
from pb_runtime.wire.record import Tail, read_correlation_id, read_error, read_string, read_struct
from pb_runtime.wire.structs import MEMORY_ANY, InferRequestShm, ResponseShm, WireError
from pb_runtime.wire.tables import (
    Description,
    Lend,
    Resolve,
    TensorEntry,
    build_table,
    memory_of,
    read_table,
)
from pb_runtime.wire.tensor import WireTensor

_REQUEST_SIZE = InferRequestShm.size
_RESPONSE_SIZE = ResponseShm.size
_REQUEST_START, _REQUEST_HEAD = InferRequestShm.split("size")
_RESPONSE_START, _RESPONSE_HEAD = ResponseShm.split("size")
_REQUEST_HEAD_AT = _REQUEST_START.size
_RESPONSE_HEAD_AT = _RESPONSE_START.size
_TOKENS = InferRequestShm.split("layout_size")[0]
_TOKEN = ResponseShm.split("layout_size")[0]


@dataclass(slots=True, eq=False)
class RequestData:
    model_name: str
    inputs: list[WireTensor]
    outputs: tuple[str, ...] = ()
    token: int = 0
    parent_token: int = 0
    model_version: int = -1
    timeout: int = 0  # microseconds
    flags: int = 0
    is_decoupled: bool = False
    is_blocking: bool = False
    preferred_memory: int = MEMORY_ANY
    preferred_device_id: int = 0
    priority: int = 0
    request_id: str = ""
    correlation_id: int | str = 0
    parameters: str = ""  # a JSON object
    trace_context: str = ""  # JSON; a BLS call may put the token of the traced request before it
    offset: int = 0  # of the record, within its message


@dataclass(slots=True, eq=False)
class Response:
    outputs: list[WireTensor]
    last: bool = True
    error: InferenceError | None = None
    empty: bool = False  # carries `last` and nothing else
    parameters: str = ""  # a JSON object
    token: int = 0


@dataclass(slots=True)
class RequestHead:
    size: int
    inputs: tuple[TensorEntry, ...]
    is_decoupled: bool
    strings: tuple[int, ...]  # the handles of request id to trace context, unless all are absent
    model_name: str
    outputs: tuple[str, ...]
    settings: tuple[Any, ...]  # RequestData's fields from model_version to priority


AnyRequest = TypeVar("AnyRequest", bound=RequestData)


def describe(tensors: list[WireTensor], lend: Lend) -> tuple[Description, bytes]:
    """What a table is built from, and the data of the tensors that travel inside the record."""
    entries: list[tuple[Any, ...]] = []
    inline = []
    for tensor in tensors:
        entry = (tensor.name, tensor.dtype, tensor.shape, tensor.nbytes)
        if isinstance(tensor.data, bytes):
            entries.append(entry)
            inline.append(tensor.data)
        else:
            loan = (lend(tensor), tensor.data.handle, tensor.start, memory_of(tensor.data))
            entries.append(entry + loan)
    return tuple(entries), b"".join(inline)


def read_tensor(record: bytes, entry: TensorEntry, resolve: Resolve) -> WireTensor:
    span = entry.span
    if not entry.handle:
        return WireTensor(entry.name, entry.dtype, entry.shape, entry.nbytes, record[span])
    block = resolve(entry.handle, span.stop)
    if memory_of(block) != entry.memory:
        raise WireError(f"block {entry.handle:#x} does not lie in memory {entry.memory}")
    return WireTensor(
        entry.name, entry.dtype, entry.shape, entry.nbytes, block, span.start, entry.shared
    )


def encode_request(request: RequestData, lend: Lend) -> bytes:
    tensors, data = describe(request.inputs, lend)
    strings: tuple[int, ...] = (0, 0, 0, 0)
    end = 0
    if request.request_id or request.correlation_id or request.parameters or request.trace_context:
        _, end, _ = build_table(_REQUEST_SIZE, tensors, request.outputs, request.model_name)
        tail = Tail([data], end)
        strings = (
            tail.string(request.request_id),
            tail.correlation_id(request.correlation_id),
            tail.string(request.parameters),
            tail.string(request.trace_context),
        )
        data, end = b"".join(tail.parts), tail.end
    head = _build_request_head(
        tensors, strings, end, request.model_name, request.outputs, request.model_version,
        request.timeout, request.flags, request.is_decoupled, request.is_blocking,
        request.preferred_memory, request.preferred_device_id, request.priority,
    )  # fmt: skip
    return _TOKENS.pack(request.token, request.parent_token) + head + data


@layout_cache
def _build_request_head(
    tensors: Description,
    strings: tuple[int, ...],
    end: int,
    model_name: str,
    outputs: tuple[str, ...],
    *settings: int,
) -> bytes:
    table, data_end, name = build_table(_REQUEST_SIZE, tensors, outputs, model_name)
    counts = (len(table), end or data_end, len(tensors), len(outputs))
    packed = InferRequestShm.pack(0, 0, *counts, *settings, name, *strings, 0, 0, 0, 0)
    return packed[_TOKENS.size :] + table


def read_request(message: bytes, offset: int) -> tuple[int, int, RequestHead, bytes]:
    """The token, parent token, head and bytes of the record at `offset`."""
    try:
        token, parent_token, layout_size = _REQUEST_START.unpack_from(message, offset)
    except struct.error:
        raise WireError("the message ends inside an InferRequestShm") from None
    head = _read_request_head(
        message[offset + _REQUEST_HEAD_AT : offset + _REQUEST_SIZE + layout_size]
    )
    record = message[offset : offset + head.size]
    if len(record) < head.size:
        raise WireError(f"a request of {head.size} bytes does not fit its message")
    return token, parent_token, head, record


@layout_cache
def _read_request_head(head: bytes) -> RequestHead:
    (
        size, input_count, output_count, version, timeout, flags, decoupled,
        blocking, memory, device_id, priority, model_name, *strings, _, _, _, _,
    ) = read_struct(_REQUEST_HEAD, head, 0)  # fmt: skip
    record = _checked(bytes(_REQUEST_HEAD_AT) + head, size)
    inputs, outputs = read_table(record, _REQUEST_SIZE, size, input_count, output_count)
    settings = (version, timeout, flags, decoupled != 0, blocking != 0, memory, device_id, priority)
    handles = tuple(strings) if any(strings) else ()
    name = read_string(record, model_name)
    return RequestHead(size, inputs, decoupled != 0, handles, name, outputs, settings)


def request_fields(cls: type[AnyRequest], head: RequestHead, record: bytes) -> AnyRequest:
    """A request without its tokens and inputs."""
    request = cls(head.model_name, [], head.outputs, 0, 0, *head.settings)
    if head.strings:
        request_id, correlation_id, parameters, trace = head.strings
        request.request_id = read_string(record, request_id)
        request.correlation_id = read_correlation_id(record, correlation_id)
        request.parameters = read_string(record, parameters)
        request.trace_context = read_string(record, trace)
    return request


def decode_requests(message: bytes, resolve: Resolve, cls: type[AnyRequest]) -> list[AnyRequest]:
    requests = []
    offset = 0
    while offset < len(message):
        token, parent_token, head, record = read_request(message, offset)
        request = request_fields(cls, head, record)
        request.token, request.parent_token, request.offset = token, parent_token, offset
        for entry in head.inputs:
            request.inputs.append(read_tensor(record, entry, resolve))
        requests.append(request)
        offset += head.size
    return requests


def encode_response(response: Response, lend: Lend) -> bytes:
    tensors, data = describe(response.outputs, lend)
    rest = (response.last, response.empty, response.error, response.parameters)
    return pack_response(response.token, tensors, data, *rest)


def pack_response(
    token: int,
    tensors: Description,
    data: bytes,
    last: bool,
    empty: bool,
    error: InferenceError | None,
    parameters: str,
) -> bytes:
    """The record of a response whose outputs are described already."""
    error_at = parameters_at = end = 0
    if error or parameters:
        tail = Tail([data], build_table(_RESPONSE_SIZE, tensors, (), "")[1])
        error_at, parameters_at = tail.error(error), tail.string(parameters)
        data, end = b"".join(tail.parts), tail.end
    head = _build_response_head(tensors, last, empty, error_at, parameters_at, end)
    return _TOKEN.pack(token) + head + data


@layout_cache
def _build_response_head(
    tensors: Description, last: bool, empty: bool, error: int, parameters: int, end: int
) -> bytes:
    table, data_end, _ = build_table(_RESPONSE_SIZE, tensors, (), "")
    counts = (len(table), end or data_end, len(tensors))
    packed = ResponseShm.pack(0, *counts, error != 0, last, empty, error, parameters)
    return packed[_TOKEN.size :] + table


def decode_responses(message: bytes, resolve: Resolve) -> list[Response]:
    responses = []
    offset, end = 0, len(message)
    while offset < end:
        if offset + _RESPONSE_SIZE > end:
            raise WireError("the message ends inside a ResponseShm")
        token, layout_size = _RESPONSE_START.unpack_from(message, offset)
        size, entries, last, empty, error, parameters = _read_response_head(
            message[offset + _RESPONSE_HEAD_AT : offset + _RESPONSE_SIZE + layout_size]
        )
        record = message[offset : (offset := offset + size)]
        if offset > end:
            raise WireError(f"a response of {size} bytes does not fit its message")
        outputs = []
        for entry in entries:
            outputs.append(read_tensor(record, entry, resolve))
        responses.append(
            Response(
                outputs,
                last,
                None if error is None else read_error(record, error),
                empty,
                read_string(record, parameters) if parameters else "",
                token,
            )
        )
    return responses


@layout_cache
def _read_response_head(
    head: bytes,
) -> tuple[int, tuple[TensorEntry, ...], bool, bool, int | None, int]:
    size, count, has_error, last, empty, error, parameters = read_struct(_RESPONSE_HEAD, head, 0)
    record = _checked(bytes(_RESPONSE_HEAD_AT) + head, size)
    entries, _ = read_table(record, _RESPONSE_SIZE, size, count, 0)
    return size, entries, last != 0, empty != 0, error if has_error else None, parameters


def _checked(start: bytes, size: int) -> bytes:
    if size < len(start):
        raise WireError(f"a record of {size} bytes cannot have a head of {len(start)}")
    return start
