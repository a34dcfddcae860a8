"""Server reflection, by which a client such as grpcurl learns the schemas."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from pb_runtime.server.admin import Document
from pb_runtime.server.core import Core
from pb_runtime.server.grpc import admin_messages
from pb_runtime.server.grpc.rpc import Rpc
from pb_runtime.server.grpc.schema import reflection_pb2
from pb_runtime.server.refusals import shown

SERVICES = (
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
    "inference.GRPCInferenceService",
)
_NOT_FOUND = 5

_pool = reflection_pb2.ServerReflectionRequest.DESCRIPTOR.file.pool


async def reflect(core: Core, rpc: Rpc) -> None:
    while (message := await rpc.read()) is not None:
        request = await admin_messages.parse(reflection_pb2.ServerReflectionRequest, message)
        response = reflection_pb2.ServerReflectionResponse(
            valid_host=request.host, original_request=request, **_answer(request)
        )
        await rpc.stream([response.SerializeToString()])


def _answer(request: Any) -> Document:
    kind = request.WhichOneof("message")
    asked = getattr(request, kind) if kind else ""
    try:
        if kind == "list_services":
            return {"list_services_response": {"service": [{"name": name} for name in SERVICES]}}
        if kind == "all_extension_numbers_of_type":  # no message here has any
            name = _pool.FindMessageTypeByName(asked).full_name
            return {"all_extension_numbers_response": {"base_type_name": name}}
        if kind in ("file_by_filename", "file_containing_symbol"):
            file = _pool.FindFileByName(asked) if kind == "file_by_filename" else _holder(asked)
            return {"file_descriptor_response": {"file_descriptor_proto": [*_with_imports(file)]}}
    except KeyError:
        pass
    problem = f"there is no {shown(str(asked))} in this server's schemas"
    return {"error_response": {"error_code": _NOT_FOUND, "error_message": problem}}


def _holder(symbol: str) -> Any:
    """The pool knows a service by its name, but not the service's methods."""
    service, _, method = symbol.rpartition(".")
    if service in SERVICES and method in _pool.FindServiceByName(service).methods_by_name:
        symbol = service
    return _pool.FindFileContainingSymbol(symbol)


def _with_imports(file: Any) -> Iterator[bytes]:
    yield _with_json_names(file)
    for imported in file.dependencies:
        yield from _with_imports(imported)


@cache
def _with_json_names(file: Any) -> bytes:
    """Python's schemas leave them out, and grpcurl would then differ from one given the .proto."""
    schema = FileDescriptorProto.FromString(file.serialized_pb)
    pending = [(each, file.message_types_by_name[each.name]) for each in schema.message_type]
    for message, known in pending:
        for field in message.field:
            field.json_name = known.fields_by_name[field.name].json_name
        pending += [(each, known.nested_types_by_name[each.name]) for each in message.nested_type]
    return schema.SerializeToString()
