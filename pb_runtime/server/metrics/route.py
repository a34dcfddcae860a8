"""`/metrics`: alone on its port, or beside other routes."""

from __future__ import annotations

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.core import Core
from pb_runtime.server.http.exchange import HttpExchange, Serve
from pb_runtime.server.metrics.exporter import Exporter
from pb_runtime.server.metrics.settings import MetricSettings
from pb_runtime.server.metrics.text import CONTENT_TYPE
from pb_runtime.server.refusals import expected


def metrics_route(core: Core, settings: MetricSettings, others: Serve | None = None) -> Serve:
    """`others` gets every request for another path."""
    exporter = Exporter(core, settings)

    async def serve(exchange: HttpExchange) -> None:
        if exchange.heading.path.rstrip("/") != "/metrics":
            if others is not None:
                return await others(exchange)
            refusal = InferenceError("Not Found: this port has /metrics", Code.NOT_FOUND)
            return await exchange.fail(refusal)
        if exchange.heading.method != "GET":
            return await exchange.refuse_method("GET")
        try:
            text = await exporter.render()
        except Exception as error:
            return await exchange.fail(expected(error))
        await exchange.reply(200, [(b"content-type", CONTENT_TYPE)], [text])

    return serve
