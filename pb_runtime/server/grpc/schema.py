"""The schemas of the gRPC port's services.

Triton's comes from tritonclient. gRPC's own two are small, and are written out here: the packages
that ship them need grpcio, and each of their releases needs the newest protobuf.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from pb_runtime.repository.protos import messages_of, service_messages

# For each message, its fields in the order of their numbers, as in a .proto file. "" skips a
# number, and "|" puts a field in the message's one `oneof`.
_REFLECTION = {
    "ServerReflectionRequest": (
        *("string host", "", "| string file_by_filename", "| string file_containing_symbol"),
        "| ExtensionRequest file_containing_extension",
        *("| string all_extension_numbers_of_type", "| string list_services"),
    ),
    "ExtensionRequest": ("string containing_type", "int32 extension_number"),
    "ServerReflectionResponse": (
        *("string valid_host", "ServerReflectionRequest original_request", ""),
        "| FileDescriptorResponse file_descriptor_response",
        "| ExtensionNumberResponse all_extension_numbers_response",
        *("| ListServiceResponse list_services_response", "| ErrorResponse error_response"),
    ),
    "FileDescriptorResponse": ("repeated bytes file_descriptor_proto",),
    "ExtensionNumberResponse": ("string base_type_name", "repeated int32 extension_number"),
    "ListServiceResponse": ("repeated ServiceResponse service",),
    "ServiceResponse": ("string name",),
    "ErrorResponse": ("int32 error_code", "string error_message"),
}
_HEALTH = {
    "HealthCheckRequest": ("string service",),
    "HealthCheckResponse": ("ServingStatus status",),
}
# The fields of a ModelInferRequest that differ from one request to the next.
_VARYING = ("", "", "string id", "", "", "", "repeated bytes raw_input_contents")


def _file(package: str, name: str, messages: Mapping[str, tuple[str, ...]]) -> FileDescriptorProto:
    path = f"{package.replace('.', '/')}/{name}.proto"
    file = FileDescriptorProto(name=path, package=package, syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, text in enumerate(fields, 1):
            if not text:
                continue
            *marks, kind, field_name = text.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if "repeated" in marks else field.LABEL_OPTIONAL
            if kind.islower():
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
            elif kind in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type, field.type_name = field.TYPE_ENUM, f".{package}.{message_name}.{kind}"
            if "|" in marks:
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="message")
    return file


def _reflection(version: str) -> SimpleNamespace:
    file = _file(f"grpc.reflection.{version}", "reflection", _REFLECTION)
    file.service.add(name="ServerReflection").method.add(
        name="ServerReflectionInfo",
        input_type=f".{file.package}.ServerReflectionRequest",
        output_type=f".{file.package}.ServerReflectionResponse",
        client_streaming=True,
        server_streaming=True,
    )
    return messages_of(file.SerializeToString())


def _health() -> SimpleNamespace:
    file = _file("grpc.health.v1", "health", _HEALTH)
    status = file.message_type[1].enum_type.add(name="ServingStatus")
    for number, name in enumerate(("UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")):
        status.value.add(name=name, number=number)
    file.service.add(name="Health").method.add(
        name="Check",
        input_type=f".{file.package}.HealthCheckRequest",
        output_type=f".{file.package}.HealthCheckResponse",
    )
    return messages_of(file.SerializeToString())


service_pb2 = service_messages()
health_pb2 = _health()
_varying = _file("pb_runtime", "varying", {"ModelInferRequest": _VARYING})
Varying = messages_of(_varying.SerializeToString()).ModelInferRequest
# The two versions are the same on the wire. Many clients still know only the older one.
reflection_pb2, older_reflection_pb2 = _reflection("v1"), _reflection("v1alpha")
