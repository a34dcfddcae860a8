"""The HTTP endpoints that are not inferences. Each one reads a body, and replies."""

from __future__ import annotations

import base64
from functools import partial

from pb_runtime.server import admin
from pb_runtime.server.http.documents import member
from pb_runtime.server.http.exchange import HttpExchange
from pb_runtime.server.plan import switch, whole
from pb_runtime.server.refusals import invalid
from pb_runtime.server.system_region import SystemRegion


async def live(exchange: HttpExchange) -> None:
    await exchange.reply(200, [], [])


async def ready(exchange: HttpExchange) -> None:
    await exchange.reply(200 if await admin.server_ready(exchange.core) else 400, [], [])


async def model_ready(exchange: HttpExchange, model: str, version: str) -> None:
    if not await admin.model_ready(exchange.core, model, version):
        raise invalid("Model version not ready")
    await exchange.reply(200, [], [])


async def server_metadata(exchange: HttpExchange) -> None:
    await exchange.reply_json(admin.server_metadata(exchange.core))


async def model_metadata(exchange: HttpExchange, model: str, version: str) -> None:
    await exchange.reply_json(admin.model_metadata(exchange.core, model, version))


async def model_config(exchange: HttpExchange, model: str, version: str) -> None:
    await exchange.reply_json(admin.model_config(exchange.core, model, version))


async def statistics(exchange: HttpExchange, model: str = "", version: str = "") -> None:
    await exchange.reply_json(admin.statistics(exchange.core, model, version))


async def index(exchange: HttpExchange) -> None:
    only_ready = switch(await exchange.document(), "ready")
    await exchange.reply_json(await admin.index(exchange.core, only_ready))


async def load(exchange: HttpExchange, model: str) -> None:
    parameters = member(await exchange.document(), "parameters", dict, {})
    config = member(parameters, "config", str, "")
    files = {
        key: _decode(key, member(parameters, key, str)) for key in parameters if key != "config"
    }
    await admin.load(exchange.core, model, config or None, files)
    await exchange.reply_json(None)


async def unload(exchange: HttpExchange, model: str) -> None:
    parameters = member(await exchange.document(), "parameters", dict, {})
    await admin.unload(exchange.core, model, switch(parameters, "unload_dependents"))
    await exchange.reply_json(None)


async def region_status(exchange: HttpExchange, kind: str, name: str) -> None:
    await exchange.reply_json(exchange.core.regions.status(kind, name))


async def register(exchange: HttpExchange, kind: str, name: str) -> None:
    document = await exchange.document()
    if "byte_size" not in document:
        raise invalid("Shared memory register request has no 'byte_size' field")
    byte_size = whole(document, "byte_size")
    if kind == "system":
        key, offset = member(document, "key", str), whole(document, "offset")
        exchange.core.regions.register(name, partial(SystemRegion, name, key, offset, byte_size))
    else:
        handle = _decode("raw_handle", member(member(document, "raw_handle", dict), "b64", str))
        admin.register_cuda(exchange.core, name, handle, whole(document, "device_id"), byte_size)
    await exchange.reply_json(None)


async def unregister(exchange: HttpExchange, kind: str, name: str) -> None:
    exchange.core.regions.unregister(kind, name)
    await exchange.reply_json(None)


async def log_settings(exchange: HttpExchange) -> None:
    await exchange.reply_json(admin.log_settings(exchange.core, {}))


async def update_log_settings(exchange: HttpExchange) -> None:
    await exchange.reply_json(admin.log_settings(exchange.core, await exchange.document()))


async def trace(exchange: HttpExchange, *_: str) -> None:
    raise admin.no_tracing()


def _decode(what: str, text: str) -> bytes:
    try:
        # The C++ client breaks its lines.
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise invalid(f"'{what}' is not valid base64: {error}") from None
