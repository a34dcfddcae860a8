"""The HTTP endpoints that are not inferences. Each one reads a body, and replies."""

from __future__ import annotations

import base64
from functools import partial
from typing import Any

import orjson

from pb_runtime.server import admin
from pb_runtime.server.http.documents import member, picked
from pb_runtime.server.http.exchange import JSON, HttpExchange
from pb_runtime.server.http.outline import LongString, parts_of, text_in
from pb_runtime.server.http.outline import load as load_part
from pb_runtime.server.plan import brief, switch, whole
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import joined, pause
from pb_runtime.server.system_region import SystemRegion
from pb_runtime.server.tracer import DEFAULTS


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
    entries = []
    for each in admin.counted(exchange.core, model, version):
        await pause()
        entries.append(orjson.dumps(admin.statistics_of(each)))
    await exchange.reply(200, [JSON], [b'{"model_stats":[%b]}' % b",".join(entries)])


async def index(exchange: HttpExchange) -> None:
    only_ready = switch(await exchange.document("ready"), "ready")
    await exchange.reply_json(await admin.index(exchange.core, only_ready))


async def load(exchange: HttpExchange, model: str) -> None:
    config, files = await exchange.interpret(_overrides)
    await admin.load(exchange.core, model, config or None, files)
    await exchange.reply_json(None)


async def _overrides(document: Any) -> tuple[str, dict[str, bytes]]:
    config: str | LongString = ""
    files = {}
    for part in parts_of(member(await picked({"parameters"}, document), "parameters", dict, {})):
        parameters = await load_part(part)
        for key in parameters:
            if key == "config":
                config = member(parameters, key, str, "")
            else:
                files[key] = await _decode(key, member(parameters, key, str))
    return await text_in(config) if isinstance(config, LongString) else config, files


async def unload(exchange: HttpExchange, model: str) -> None:
    document = await exchange.document("parameters")
    parameters = await picked({"unload_dependents"}, member(document, "parameters", dict, {}))
    await admin.unload(exchange.core, model, switch(parameters, "unload_dependents"))
    await exchange.reply_json(None)


async def region_status(exchange: HttpExchange, kind: str, name: str) -> None:
    await exchange.reply_json(exchange.core.regions.status(kind, name))


async def register(exchange: HttpExchange, kind: str, name: str) -> None:
    document = await exchange.document("byte_size", "key", "offset", "raw_handle", "device_id")
    if "byte_size" not in document:
        raise invalid("Shared memory register request has no 'byte_size' field")
    byte_size = whole(document, "byte_size")
    if kind == "system":
        key, offset = member(document, "key", str), whole(document, "offset")
        exchange.core.regions.register(name, partial(SystemRegion, name, key, offset, byte_size))
    else:
        encoded = await picked({"b64"}, member(document, "raw_handle", dict))
        handle = await _decode("raw_handle", member(encoded, "b64", str))
        admin.register_cuda(exchange.core, name, handle, whole(document, "device_id"), byte_size)
    await exchange.reply_json(None)


async def unregister(exchange: HttpExchange, kind: str, name: str) -> None:
    exchange.core.regions.unregister(kind, name)
    await exchange.reply_json(None)


async def log_settings(exchange: HttpExchange) -> None:
    await exchange.reply_json(admin.log_settings(exchange.core, {}))


async def update_log_settings(exchange: HttpExchange) -> None:
    changes = await exchange.document("log_format")  # the others are among its first few members
    await exchange.reply_json(admin.log_settings(exchange.core, changes))


async def trace_settings(exchange: HttpExchange, model: str) -> None:
    await exchange.reply_json(admin.trace_settings(exchange.core, model, {}))


async def update_trace_settings(exchange: HttpExchange, model: str) -> None:
    changes = await exchange.document("trace_file", *DEFAULTS)
    await exchange.reply_json(admin.trace_settings(exchange.core, model, changes))


async def _decode(what: str, text: str | LongString) -> bytes:
    pieces, left = [], ""
    try:
        for part in parts_of(text):
            if whole_groups := max(len(left) - 4, 0) // 4 * 4:  # the last group may be padded
                if "=" in left[:whole_groups]:
                    raise ValueError("Excess data after padding")
                pieces.append(base64.b64decode(left[:whole_groups], validate=True))
            # The C++ client breaks its lines.
            left = left[whole_groups:] + "".join((await load_part(part)).split())
        pieces.append(base64.b64decode(left, validate=True))
    except ValueError as error:
        raise invalid(f"'{brief(what)}' is not valid base64: {error}") from None
    return await joined(pieces)
