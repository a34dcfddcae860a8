"""The RPCs that are not inferences. Each returns the fields of its response.

The values of a map are messages, since protobuf 4 and 5 take no dict there.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from pb_runtime.repository import config_to_proto
from pb_runtime.server import admin
from pb_runtime.server.admin import Document
from pb_runtime.server.core import Core
from pb_runtime.server.grpc.admin_messages import Load
from pb_runtime.server.grpc.plans import plain
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.plan import switch
from pb_runtime.server.refusals import invalid
from pb_runtime.server.system_region import SystemRegion

_REGION_STATUS = {
    "system": service_pb2.SystemSharedMemoryStatusResponse.RegionStatus,
    "cuda": service_pb2.CudaSharedMemoryStatusResponse.RegionStatus,
}


async def live(core: Core, request: Any) -> Document:
    return {"live": True}


async def ready(core: Core, request: Any) -> Document:
    return {"ready": await admin.server_ready(core)}


async def health(core: Core, request: Any) -> Document:
    """grpc.health.v1, which Kubernetes probes speak."""
    return {"status": "SERVING" if await admin.server_ready(core) else "NOT_SERVING"}


async def model_ready(core: Core, request: Any) -> Document:
    return {"ready": await admin.model_ready(core, request.name, request.version)}


async def server_metadata(core: Core, request: Any) -> Document:
    return admin.server_metadata(core)


async def model_metadata(core: Core, request: Any) -> Document:
    return admin.model_metadata(core, request.name, request.version)


async def model_config(core: Core, request: Any) -> Document:
    return {"config": config_to_proto(admin.model_config(core, request.name, request.version))}


async def statistics(core: Core, request: Any) -> Document:
    return admin.statistics(core, request.name, request.version)


async def index(core: Core, request: Any) -> Document:
    return {"models": await admin.index(core, request.ready)}


async def load(core: Core, request: Load) -> Document:
    files = request.parameters
    config = files.pop("config", "")
    are_files = all(isinstance(file, (bytes, memoryview)) for file in files.values())
    if not (isinstance(config, str) and are_files):
        raise invalid("a load takes 'config' as a string_param, and each file as a bytes_param")
    await admin.load(core, request.model_name, config or None, files)
    return {}


async def unload(core: Core, request: Any) -> Document:
    dependents = switch(plain(request.parameters), "unload_dependents")
    await admin.unload(core, request.model_name, dependents)
    return {}


async def region_status(kind: str, core: Core, request: Any) -> Document:
    rows = core.regions.status(kind, request.name)
    return {"regions": {row["name"]: _REGION_STATUS[kind](**row) for row in rows}}


async def register_system(core: Core, request: Any) -> Document:
    region = partial(SystemRegion, request.name, request.key, request.offset, request.byte_size)
    core.regions.register(request.name, region)
    return {}


async def register_cuda(core: Core, request: Any) -> Document:
    admin.register_cuda(
        core, request.name, request.raw_handle, request.device_id, request.byte_size
    )
    return {}


async def unregister(kind: str, core: Core, request: Any) -> Document:
    core.regions.unregister(kind, request.name)
    return {}


async def log_settings(core: Core, request: Any) -> Document:
    changes = {key: value for key, value in plain(request.settings).items() if value is not None}
    fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
    settings = {
        key: service_pb2.LogSettingsResponse.SettingValue(**{fields[type(value)]: value})
        for key, value in admin.log_settings(core, changes).items()
    }
    return {"settings": settings}


async def trace(core: Core, request: Any) -> Document:
    changes = {
        key: (list(each.value) if key == "trace_level" else each.value[0]) if each.value else None
        for key, each in request.settings.items()
    }
    values = admin.trace_settings(core, request.model_name, changes)
    lists = {key: value if isinstance(value, list) else [value] for key, value in values.items()}
    return {"settings": {key: {"value": value} for key, value in lists.items()}}
