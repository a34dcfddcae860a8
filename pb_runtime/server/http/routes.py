"""Which handler a request goes to, and who may call it. Every failure becomes a JSON error."""

from __future__ import annotations

import hmac
import re
from collections.abc import Awaitable, Callable

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.core import Core
from pb_runtime.server.http import endpoints
from pb_runtime.server.http.exchange import HttpExchange
from pb_runtime.server.http.generate import generate, generate_stream
from pb_runtime.server.http.infer import infer
from pb_runtime.server.http.overview import overview
from pb_runtime.server.http.profile import profile
from pb_runtime.server.refusals import expected, shown
from pb_runtime.wire.cache import bounded_cache

Handler = Callable[..., Awaitable[None]]

_MODEL = "/v2/models/([^/]+)(?:/versions/([^/]+))?"
_REGIONS = "/v2/(system|cuda)sharedmemory"
_TRACE = "/v2(?:/models/([^/]+))?/trace/setting"
_ROUTES: tuple[tuple[str, str, str, Handler], ...] = (
    ("POST", f"{_MODEL}/infer", "inference", infer),
    ("POST", f"{_MODEL}/generate", "inference", generate),
    ("POST", f"{_MODEL}/generate_stream", "inference", generate_stream),
    ("GET", "/v2/health/live", "health", endpoints.live),
    ("GET", "/v2/health/ready", "health", endpoints.ready),
    ("GET", f"{_MODEL}/ready", "health", endpoints.model_ready),
    ("HEAD", "/v2/health/live", "health", endpoints.live),
    ("HEAD", "/v2/health/ready", "health", endpoints.ready),
    ("HEAD", f"{_MODEL}/ready", "health", endpoints.model_ready),
    ("GET", "/v2/models/stats", "statistics", endpoints.statistics),
    ("GET", f"{_MODEL}/stats", "statistics", endpoints.statistics),
    ("GET", "/v2/overview", "statistics", overview),
    ("GET", "/v2", "metadata", endpoints.server_metadata),
    ("GET", _MODEL, "metadata", endpoints.model_metadata),
    ("GET", f"{_MODEL}/config", "model-config", endpoints.model_config),
    ("POST", "/v2/repository/index", "model-repository", endpoints.index),
    ("POST", "/v2/repository/models/([^/]+)/load", "model-repository", endpoints.load),
    ("POST", "/v2/repository/models/([^/]+)/unload", "model-repository", endpoints.unload),
    ("GET", f"{_REGIONS}(?:/region/([^/]+))?/status", "shared-memory", endpoints.region_status),
    ("POST", f"{_REGIONS}/region/([^/]+)/register", "shared-memory", endpoints.register),
    ("POST", f"{_REGIONS}(?:/region/([^/]+))?/unregister", "shared-memory", endpoints.unregister),
    ("GET", "/v2/logging", "logging", endpoints.log_settings),
    ("POST", "/v2/logging", "logging", endpoints.update_log_settings),
    ("GET", _TRACE, "trace", endpoints.trace_settings),
    ("POST", _TRACE, "trace", endpoints.update_trace_settings),
    ("POST", "/v2/models/([^/]+)/profile", "trace", profile),
)
_LONGEST_PATH = 2048


class Routes:
    def __init__(self, core: Core) -> None:
        self._restricted = {
            api: (header.lower().encode(), value.encode())
            for api, (header, value) in core.settings.http.restricted.items()
        }

    async def serve(self, exchange: HttpExchange) -> None:
        try:
            method, path, _, _ = exchange.heading
            api, handler, arguments = _route(method, path[:_LONGEST_PATH])
            if api in self._restricted:
                header, value = self._restricted[api]
                if not hmac.compare_digest(exchange.headers.get(header, b""), value):
                    handler, arguments = _forbidden, (header.decode(),)
            await handler(exchange, *arguments)
        except Exception as error:
            await exchange.fail(expected(error))
        finally:
            if exchange.traced is not None:
                exchange.traced.end()


@bounded_cache(lambda arguments, route: sum(map(len, arguments)))
def _route(method: str, path: str) -> tuple[str, Handler, tuple[str, ...]]:
    allowed = []
    for route_method, pattern, api, handler in _ROUTES if len(path) < _LONGEST_PATH else ():
        if found := re.fullmatch(pattern, path):
            if route_method == method:
                return api, handler, found.groups("")
            allowed.append(route_method)
    if allowed:
        return "", HttpExchange.refuse_method, (", ".join(dict.fromkeys(allowed)),)
    return "", _not_found, (path,)


async def _not_found(exchange: HttpExchange, path: str) -> None:
    raise InferenceError(f"Not Found: there is no endpoint {shown(path)}", Code.NOT_FOUND)


async def _forbidden(exchange: HttpExchange, header: str) -> None:
    await exchange.fail(InferenceError(f"This API is restricted, expecting header '{header}'"), 403)
