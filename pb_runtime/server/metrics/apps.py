"""`/metrics` as an ASGI app: alone on its port, or beside another app's routes."""

from __future__ import annotations

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.core import Core
from pb_runtime.server.http.body import Message, Receive
from pb_runtime.server.http.exchange import App, HttpExchange, Send
from pb_runtime.server.metrics.exporter import Exporter
from pb_runtime.server.metrics.settings import MetricSettings
from pb_runtime.server.metrics.text import CONTENT_TYPE
from pb_runtime.server.refusals import expected


def metrics_app(core: Core, settings: MetricSettings, others: App | None = None) -> App:
    """`others` gets every request for another path."""
    exporter = Exporter(core, settings)

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        paths = ("/metrics", f"{scope.get('root_path', '')}/metrics")  # where it is mounted
        is_ours = scope["type"] == "http" and scope["path"].rstrip("/") in paths
        if others is not None and not is_ours:
            return await others(scope, receive, send)
        exchange = HttpExchange(core, scope, receive, send)
        if not is_ours:
            refusal = InferenceError("Not Found: this port has /metrics", Code.NOT_FOUND)
            return await exchange.fail(refusal)
        if scope["method"] != "GET":
            return await exchange.refuse_method("GET")
        try:
            text = await exporter.render()
        except Exception as error:
            return await exchange.fail(expected(error))
        await exchange.reply(200, [(b"content-type", CONTENT_TYPE)], [text])

    return app
