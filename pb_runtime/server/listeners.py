"""The three ports. Each is bound before any model loads, and listens only afterwards."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.core import Core
from pb_runtime.server.http.body import Message, Receive
from pb_runtime.server.http.connection import Connection
from pb_runtime.server.http.crowding import Crowd
from pb_runtime.server.http.exchange import App, HttpExchange, Send
from pb_runtime.server.metrics import CONTENT_TYPE, Exporter

_BACKLOG = 2048
_HANDSHAKE_SECONDS = 10.0
_SHUTDOWN_SECONDS = 24 * 3600.0  # it includes the time that a slow client takes to read its reply


@dataclass(frozen=True)
class Address:
    host: str
    port: int  # 0 for any free one
    reuse: bool = False

    def text(self, port: int | None = None) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port if port is None else port}"


@dataclass(frozen=True)
class Tls:
    certificate: bytes
    key: bytes
    clients_root: bytes | None  # with one, a client must show a certificate that it signed


@dataclass(frozen=True)
class GrpcOptions:
    tls: Tls | None = None
    channel: Mapping[str, int] = field(default_factory=dict)
    compression_level: int = 0  # from 0 for none to 3 for high


class Listener(Protocol):
    where: str

    async def start(self) -> None: ...

    async def stop(self, seconds: float) -> None:
        """Take no new connection, close the idle ones, and wait for the others."""


class HttpListener:
    def __init__(
        self, app: App, address: Address, crowd: Crowd, tls: ssl.SSLContext | None = None
    ) -> None:
        try:
            family, *_, where = socket.getaddrinfo(address.host, address.port)[0]
            self._socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, address.reuse)
            self._socket.bind(where)
        except OSError as error:
            raise _cannot_listen(address.text(), error.strerror) from None
        self.where = address.text(self._socket.getsockname()[1])
        self._app, self._crowd, self._tls = app, crowd, tls
        self._connections: set[Connection] = set()

    async def start(self) -> None:
        try:
            self._socket.listen(_BACKLOG)
        except OSError as error:
            raise _cannot_listen(self.where, error.strerror) from None
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._app, self._connections, self._crowd),
            sock=self._socket,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if self._tls else None,
            ssl_shutdown_timeout=_SHUTDOWN_SECONDS if self._tls else None,
        )

    async def stop(self, seconds: float) -> None:
        self._server.close()
        await asyncio.sleep(0)  # for a connection that was accepted in this turn of the loop
        for connection in self._connections:
            connection.stop()
        await self._closed(seconds)
        for connection in self._connections:
            connection.abort()
        await self._closed(None)

    async def _closed(self, seconds: float | None) -> None:
        if self._connections:
            await asyncio.wait([each.task for each in self._connections], timeout=seconds)


class GrpcListener:
    """gRPC cannot bind without listening, so this one does both when it starts."""

    def __init__(self, core: Core, address: Address, options: GrpcOptions) -> None:
        self._core, self._address, self._options = core, address, options
        self.where = address.text()

    async def start(self) -> None:
        import grpc

        from pb_runtime.server.grpc.service import Service
        from pb_runtime.server.grpc.transport import Server

        channel = {
            "grpc.so_reuseport": int(self._address.reuse),
            "grpc.max_receive_message_length": min(self._core.settings.max_input_size, 2**31 - 1),
            "grpc.enable_channelz": 0,
            "grpc.max_send_message_length": -1,
            **self._options.channel,
        }
        if level := self._options.compression_level:
            # Given a level and no algorithm, gRPC picks one that the call's client accepts.
            channel["grpc.default_compression_level"] = level
        credentials = None
        if tls := self._options.tls:
            credentials = grpc.ssl_server_credentials(
                [(tls.key, tls.certificate)], tls.clients_root, tls.clients_root is not None
            )
        service = Service(self._core)
        self._server = Server(service.serve, service.unary, channel)
        if not (port := self._server.start(self.where, credentials)):
            also = ", or its certificate and key are not valid" if tls else ""
            raise _cannot_listen(self.where, f"it is in use or not this machine's{also}")
        self.where = self._address.text(port)

    async def stop(self, seconds: float) -> None:
        await self._server.stop(seconds)


def metrics_app(core: Core, latencies: bool) -> App:
    exporter = Exporter(core, latencies)

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(core, scope, receive, send)
        if scope["path"].rstrip("/") != "/metrics":
            await exchange.fail(InferenceError("Not Found: this port has /metrics", Code.NOT_FOUND))
        elif scope["method"] != "GET":
            await exchange.refuse_method("GET")
        else:
            await exchange.reply(200, [(b"content-type", CONTENT_TYPE)], [await exporter.render()])

    return app


def _cannot_listen(where: str, reason: object) -> InferenceError:
    return InferenceError(f"cannot listen on {where}: {reason}", Code.UNAVAILABLE)
