"""POST /v2/models/M/profile: sample a model for `seconds`, and answer with the profile as JSON."""

from __future__ import annotations

import asyncio
from dataclasses import asdict

import orjson

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.core import in_thread
from pb_runtime.server.http.exchange import JSON, HttpExchange
from pb_runtime.server.refusals import invalid

_DEFAULT_SECONDS = 10


async def profile(exchange: HttpExchange, model: str) -> None:
    core = exchange.core
    if why := core.settings.no_profiling:
        return await exchange.fail(InferenceError(f"profiling is off: {why}"), 403)
    seconds = (await exchange.document("seconds")).get("seconds", _DEFAULT_SECONDS)
    if type(seconds) not in (int, float):
        raise invalid("seconds must be a number")

    def take() -> bytes:
        return orjson.dumps(asdict(core.engine.profile(model, seconds)))

    # A long profile must not use up the time that open requests have when the server stops.
    taking = asyncio.ensure_future(in_thread(take))
    stopping = asyncio.ensure_future(core.stopping.wait())
    try:
        await asyncio.wait([taking, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not taking.done():
            raise InferenceError("the server is stopping", Code.UNAVAILABLE)
    finally:
        taking.cancel()
        stopping.cancel()
    await exchange.reply(200, [JSON], [taking.result()])
