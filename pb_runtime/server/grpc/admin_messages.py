"""The requests that have no tensors, parsed a piece at a time. A load's may hold whole models."""

from __future__ import annotations

from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from pb_runtime.server.grpc.inbox import Message
from pb_runtime.server.grpc.plans import plain
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.grpc.stretches import Stretch, cut
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import PIECE, pause

_FILE = service_pb2.ModelRepositoryParameter.BYTES_PARAM_FIELD_NUMBER


async def parse(kind: Any, message: Message) -> Any:
    await message.append_to(data := bytearray())
    try:
        if kind is service_pb2.RepositoryModelLoadRequest:
            return await _parse_load(memoryview(data))
        if len(data) <= PIECE:  # a probe must not wait in line behind heavy requests
            return kind.FromString(bytes(data))
        request = kind()
        for stretch in await cut(memoryview(data)):
            await pause()
            if not stretch.number or stretch.number in kind.DESCRIPTOR.fields_by_number:
                request.MergeFromString(bytes(stretch.fields))
        return request
    except DecodeError as error:
        raise invalid(f"the request is not a {kind.__name__}: {error}") from None


class Load(NamedTuple):
    model_name: str
    parameters: dict[str, Any]  # a long file is a view of the request


async def _parse_load(data: memoryview) -> Load:
    kind, name, parameters = service_pb2.RepositoryModelLoadRequest, "", {}
    for stretch in await cut(data):
        await pause()
        if stretch.number == kind.PARAMETERS_FIELD_NUMBER and (file := await _long_file(stretch)):
            parameters.update(file)
        else:
            piece = kind.FromString(bytes(stretch.fields))
            name = piece.model_name or name
            parameters |= plain(piece.parameters)
    return Load(name, parameters)


async def _long_file(entry: Stretch) -> dict[str, memoryview]:
    """Of an entry in the map that is a key and then a long `bytes_param`. Otherwise, empty."""
    match await cut(entry.content):
        case [Stretch(key, 0), Stretch(_, 2, value)]:  # the numbers of a map's entry
            match await cut(value):
                case [Stretch(_, number, file)] if number == _FILE:
                    entry_kind = service_pb2.RepositoryModelLoadRequest.ParametersEntry
                    return {entry_kind.FromString(bytes(key)).key: file}
    return {}
