"""Which handler an RPC goes to, and who may call it. Every failure becomes a status."""

from __future__ import annotations

import hmac
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf import empty_pb2, wrappers_pb2
from google.protobuf.message import DecodeError

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.admin import Document
from pb_runtime.server.core import Core
from pb_runtime.server.grpc import endpoints
from pb_runtime.server.grpc.infer import infer, stream_infer
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.grpc.transport import Rpc
from pb_runtime.server.refusals import expected, invalid, shown, text_of

Endpoint = Callable[[Core, Any], Awaitable[Document]]
Handler = Callable[[Core, Rpc], Awaitable[bytes | None]]

_PREFIX = b"/inference.GRPCInferenceService/"
_ENDPOINTS: dict[str, tuple[str, Endpoint]] = {
    "ServerLive": ("health", endpoints.live),
    "ServerReady": ("health", endpoints.ready),
    "ModelReady": ("health", endpoints.model_ready),
    "ServerMetadata": ("metadata", endpoints.server_metadata),
    "ModelMetadata": ("metadata", endpoints.model_metadata),
    "ModelConfig": ("model-config", endpoints.model_config),
    "ModelStatistics": ("statistics", endpoints.statistics),
    "RepositoryIndex": ("model-repository", endpoints.index),
    "RepositoryModelLoad": ("model-repository", endpoints.load),
    "RepositoryModelUnload": ("model-repository", endpoints.unload),
    "SystemSharedMemoryStatus": ("shared-memory", partial(endpoints.region_status, "system")),
    "SystemSharedMemoryRegister": ("shared-memory", endpoints.register_system),
    "SystemSharedMemoryUnregister": ("shared-memory", partial(endpoints.unregister, "system")),
    "CudaSharedMemoryStatus": ("shared-memory", partial(endpoints.region_status, "cuda")),
    "CudaSharedMemoryRegister": ("shared-memory", endpoints.register_cuda),
    "CudaSharedMemoryUnregister": ("shared-memory", partial(endpoints.unregister, "cuda")),
    "TraceSetting": ("trace", endpoints.trace),
    "LogSettings": ("logging", endpoints.log_settings),
}
_STATUS_NAMES = {Code.INVALID_ARG: "INVALID_ARGUMENT", Code.UNSUPPORTED: "UNIMPLEMENTED"}
# Clients drop a status whose percent-encoded text passes 8 KiB, and with it the cause.
_LONGEST_DETAILS = 2400


class Service:
    def __init__(self, core: Core) -> None:
        self._core = core
        methods: dict[str, tuple[str, Handler]] = {
            "ModelInfer": ("inference", infer),
            "ModelStreamInfer": ("inference", stream_infer),
        }
        for name, (api, endpoint) in _ENDPOINTS.items():
            types = getattr(service_pb2, f"{name}Request"), getattr(service_pb2, f"{name}Response")
            methods[name] = (api, partial(_call, endpoint, *types))
        self._routes = {_PREFIX + name.encode(): route for name, route in methods.items()}
        # On the wire, a HealthCheckResponse is one number in field 1, just as an Int32Value is.
        check = partial(_call, endpoints.health, empty_pb2.Empty, wrappers_pb2.Int32Value)
        self._routes[b"/grpc.health.v1.Health/Check"] = ("health", check)
        self.unary = self._routes.keys() - {_PREFIX + b"ModelStreamInfer"}

    async def serve(self, rpc: Rpc) -> None:
        try:
            if rpc.method not in self._routes:
                method = shown(rpc.method.decode(errors="replace"))
                raise InferenceError(f"Method not found: {method}", Code.UNSUPPORTED)
            api, handler = self._routes[rpc.method]
            if restriction := self._core.settings.grpc.restricted.get(api):
                _admit(rpc, *restriction)
            if rpc.message is None and rpc.method in self.unary:
                raise invalid("the call ended without a request")
            rpc.finish(await handler(self._core, rpc))
        except Exception as error:
            rpc.finish(None, *_status(expected(error)))


async def _call(
    endpoint: Endpoint, request_type: Any, response_type: Any, core: Core, rpc: Rpc
) -> bytes:
    try:
        request = request_type.FromString(rpc.message)
    except DecodeError as error:
        raise invalid(f"the request is not a {request_type.__name__}: {error}") from None
    return bytes(response_type(**await endpoint(core, request)).SerializeToString())


def _admit(rpc: Rpc, key: str, value: str) -> None:
    header = f"triton-grpc-protocol-{key.lower()}"
    given = rpc.headers.get(header, "")
    if not hmac.compare_digest(
        given if isinstance(given, bytes) else given.encode(), value.encode()
    ):
        message = f"This protocol is restricted, expecting header '{header}'"
        raise InferenceError(message, Code.UNAVAILABLE)


def _status(error: InferenceError) -> tuple[int, bytes]:
    text = text_of(error).encode(errors="replace")
    if len(text) > _LONGEST_DETAILS:
        text = text[:_LONGEST_DETAILS] + b"..."
    code = grpc.StatusCode[_STATUS_NAMES.get(error.code, error.code.value)]
    return code.value[0], text.decode(errors="ignore").encode()
