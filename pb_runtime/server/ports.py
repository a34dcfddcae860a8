"""A port, and the connections that it has accepted.

It is bound before any model loads, so that a port in use fails the start at once, and it listens
only afterwards. It accepts for itself, so that the crowd counts a client before its TLS handshake.
"""

from __future__ import annotations

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.crowding import Client, Crowd
from pb_runtime.server.refusals import log

_BACKLOG = 2048
_ACCEPTED_IN_A_TURN = 32
_REST_SECONDS = 0.05  # from accepting, while there is no descriptor to spare
_HANDSHAKE_SECONDS = 10.0
_SHUTDOWN_SECONDS = 24 * 3600.0  # it includes the time that a slow client takes to read its reply
_NO_SUCH_ADDRESS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


@dataclass(frozen=True)
class Address:
    host: str
    port: int  # 0 for any free one
    reuse: bool = False
    is_dual: bool = False  # whether every address of IPv4 or of IPv6 means those of both

    def text(self, port: int | None = None) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port if port is None else port}"


class Accepted(Client, Protocol):
    """It is an asyncio protocol too."""

    @property
    def ended(self) -> asyncio.Future[None]: ...

    def turn_away(self, why: str) -> None:
        """Called before it is made. It then tells its client why, and closes."""

    def stop(self) -> None:
        """Close, once what is open has its reply."""


class Port:
    def __init__(
        self,
        address: Address,
        connect: Callable[[], Accepted],
        crowd: Crowd,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        try:
            self._sockets = _bind(address)
        except OSError as error:
            raise _cannot_listen(address.text(), error) from None
        self.where = address.text(self._sockets[0].getsockname()[1])
        self._connect, self._crowd = connect, crowd
        self._loop = asyncio.get_running_loop()
        self._tls: dict[str, Any] = {}
        if tls is not None:
            self._tls = {"ssl": tls, "ssl_handshake_timeout": _HANDSHAKE_SECONDS}
            self._tls["ssl_shutdown_timeout"] = _SHUTDOWN_SECONDS
        self._tasks: set[asyncio.Task[None]] = set()
        self._handshakes: set[socket.socket] = set()
        self._connections: set[Accepted] = set()

    def start(self) -> None:
        try:
            for listening in self._sockets:
                listening.listen(_BACKLOG)
                self._resume(listening)
        except OSError as error:
            raise _cannot_listen(self.where, error) from None

    async def stop(self, seconds: float) -> None:
        """Take no new connection, close the idle ones, and wait that long for the others."""
        while self._sockets:
            self._loop.remove_reader(listening := self._sockets.pop())
            listening.close()
        for accepted in self._handshakes:
            self._crowd.hang_up(accepted)
        for connection in self._connections:
            connection.stop()
        await self._ended(seconds)
        for connection in self._connections:
            connection.abort()
        await self._ended(None)

    async def _ended(self, seconds: float | None) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    def _resume(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTED_IN_A_TURN):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # descriptors or memory have run out, through no client's doing
                return self._rest(listening)
            refusal = self._crowd.admit(accepted)
            if self._tls:
                self._handshakes.add(accepted)
                self._crowd.handshakes[accepted] = self._loop.time()
            self._tasks.add(task := self._loop.create_task(self._serve(accepted, refusal)))
            task.add_done_callback(self._tasks.discard)
            if self._crowd.is_in_reserve(accepted):
                return self._rest(listening)

    def _rest(self, listening: socket.socket) -> None:
        self._loop.remove_reader(listening)
        self._loop.call_later(_REST_SECONDS, self._resume, listening)

    async def _serve(self, accepted: socket.socket, refusal: str) -> None:
        connection: Any = self._connect()
        if refusal:
            connection.turn_away(refusal)
        try:
            await self._loop.connect_accepted_socket(lambda: connection, accepted, **self._tls)
        except OSError as error:  # the client has gone, or its handshake has failed
            if isinstance(error, ssl.SSLError):
                log.add(logging.INFO, "a TLS handshake at %s has failed: %s", self.where, error)
            return accepted.close()
        finally:
            self._handshakes.discard(accepted)
            self._crowd.handshakes.pop(accepted, None)
        self._connections.add(connection)
        self._crowd.clients.add(connection)
        if not self._sockets:
            connection.stop()
        try:
            await connection.ended
        finally:
            self._connections.remove(connection)
            self._crowd.clients.discard(connection)


def _bind(address: Address) -> list[socket.socket]:
    """One socket for each address that the host's name has on this machine."""
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    places = [(family, where) for family, *_, where in dict.fromkeys(found)]
    if address.is_dual and places[0][1][0] in ("0.0.0.0", "::"):
        places = [(socket.AF_INET, ("0.0.0.0", 0)), (socket.AF_INET6, ("::", 0, 0, 0))]
    sockets: list[socket.socket] = []
    for count, (family, (host, _, *scope)) in enumerate(places, 1):
        port = sockets[0].getsockname()[1] if sockets else address.port
        try:
            sockets.append(_bound(family, (host, port, *scope), address.reuse, len(places) > 1))
        except OSError as error:
            if error.errno not in _NO_SUCH_ADDRESS or (count == len(places) and not sockets):
                raise
    return sockets


def _bound(family: int, where: tuple[Any, ...], reuse: bool, is_one_of_many: bool) -> socket.socket:
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse)
    if family == socket.AF_INET6 and is_one_of_many:
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    bound.setblocking(False)
    try:
        bound.bind(where)
    except OSError:
        bound.close()
        raise
    return bound


def _cannot_listen(where: str, error: OSError) -> InferenceError:
    return InferenceError(f"cannot listen on {where}: {error.strerror}", Code.UNAVAILABLE)
