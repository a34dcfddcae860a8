"""Triton's protobuf messages, built from the schemas that tritonclient ships.

The client's generated modules are read, and never run. To run, they need grpcio, and a protobuf
at least as new as the one that generated them. The schemas inside them suit any protobuf.

The classes live in a descriptor pool of our own. So they cannot clash with what the application
imports, be it `tritonclient.grpc` or another package with an `inference` schema. They have the
same wire format as the client's classes, but a message of one cannot be a field of the other.
"""

import functools
import importlib.machinery
import importlib.util
import os
import threading
from types import SimpleNamespace
from typing import Any

_loading = threading.Lock()


def config_messages() -> SimpleNamespace:
    """The message classes of model_config.proto, by name."""
    with _loading:
        return _build_messages("model_config_pb2")


def service_messages() -> SimpleNamespace:
    """The message classes of grpc_service.proto, by name."""
    config_messages()  # the service's schema refers to these
    with _loading:
        return _build_messages("service_pb2")


def messages_of(schema: bytes) -> SimpleNamespace:
    """The message classes of a serialized FileDescriptorProto, by name."""
    file = _pool().AddSerializedFile(schema)
    return SimpleNamespace(**_build_classes(file.message_types_by_name))


@functools.cache
def _pool() -> Any:
    from google.protobuf.descriptor_pool import DescriptorPool

    return DescriptorPool()


@functools.cache
def _build_messages(module: str) -> SimpleNamespace:
    return messages_of(_read_schema(module))


def _build_classes(descriptors: Any) -> dict[str, Any]:
    # Generated code calls this metaclass too. `message_factory` would leave out the nested classes
    # in a pure-Python protobuf, and its functions differ from one major version to the next.
    from google.protobuf import message, reflection

    new_class: Any = reflection.GeneratedProtocolMessageType
    classes = {}
    for name, descriptor in descriptors.items():
        members = {"DESCRIPTOR": descriptor, **_build_classes(descriptor.nested_types_by_name)}
        classes[name] = new_class(name, (message.Message,), members)
    return classes


def _read_schema(module: str) -> bytes:
    """The serialized schema in a generated module, which is its longest bytes literal."""
    package = importlib.util.find_spec("tritonclient")
    roots = (package and package.submodule_search_locations) or []
    folders = [os.path.join(root, "grpc") for root in roots]
    spec = importlib.machinery.PathFinder.find_spec(module, folders)
    if spec is None:
        raise ImportError(
            f"tritonclient/grpc/{module}.py is missing, and Triton's schema is read from it;"
            " run: pip install --force-reinstall --no-deps tritonclient"
        )
    loader: Any = spec.loader
    constants = loader.get_code(module).co_consts
    return max((value for value in constants if isinstance(value, bytes)), key=len)
