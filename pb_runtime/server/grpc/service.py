"""Which handler an RPC goes to, and who may call it. Every failure becomes a status."""

from __future__ import annotations

import base64
import hmac
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.admin import Document
from pb_runtime.server.core import Core
from pb_runtime.server.grpc import admin_messages, endpoints
from pb_runtime.server.grpc.infer import infer, stream_infer
from pb_runtime.server.grpc.reflection import reflect
from pb_runtime.server.grpc.rpc import Rpc
from pb_runtime.server.grpc.schema import health_pb2, service_pb2
from pb_runtime.server.refusals import expected, shown

Endpoint = Callable[[Core, Any], Awaitable[Document]]
Handler = Callable[[Core, Rpc], Awaitable[None]]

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
        types = health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse
        check = partial(_call, endpoints.health, *types)
        self._routes[b"/grpc.health.v1.Health/Check"] = ("health", check)
        for version in (b"v1", b"v1alpha"):
            path = b"/grpc.reflection.%b.ServerReflection/ServerReflectionInfo" % version
            self._routes[path] = ("metadata", reflect)

    async def serve(self, rpc: Rpc) -> None:
        try:
            rpc.begin()
            if (path := rpc.headers.get(b":path", b"")) not in self._routes:
                method = shown(path.decode(errors="replace"))
                raise InferenceError(f"Method not found: {method}", Code.UNSUPPORTED)
            api, handler = self._routes[path]
            if restriction := self._core.settings.grpc.restricted.get(api):
                _admit(rpc, *restriction)
            await handler(self._core, rpc)
        except Exception as error:
            rpc.fail(expected(error))
        else:
            rpc.finish()


async def _call(
    endpoint: Endpoint, request_type: Any, response_type: Any, core: Core, rpc: Rpc
) -> None:
    request = await admin_messages.parse(request_type, await rpc.read_one())
    await rpc.send([response_type(**await endpoint(core, request)).SerializeToString()])


def _admit(rpc: Rpc, key: str, value: str) -> None:
    header = f"triton-grpc-protocol-{key.lower()}"
    given, wanted = rpc.headers.get(header.encode(), b""), value.encode()
    if header.endswith("-bin"):  # gRPC sends such a value as base64, with or without its padding
        given, wanted = given.rstrip(b"="), base64.b64encode(wanted).rstrip(b"=")
    if not hmac.compare_digest(given, wanted):
        message = f"This protocol is restricted, expecting header '{header}'"
        raise InferenceError(message, Code.UNAVAILABLE)
