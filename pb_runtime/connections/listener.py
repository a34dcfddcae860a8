"""Admitting processes to a runtime. Everything but the start runs under the runtime's lock."""

from __future__ import annotations

import os
import pwd
import socket
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from pb_runtime.arena.arena import Arena
from pb_runtime.arena.segment import Segment
from pb_runtime.connections.client import ConnectedProcess, Submit
from pb_runtime.connections.greeting import greet, refusal
from pb_runtime.connections.services import ClientServices
from pb_runtime.connections.socket_file import SocketFile, peer_of, reason_of
from pb_runtime.door import Door
from pb_runtime.errors import Code, InferenceError
from pb_runtime.log import log
from pb_runtime.loop.reactor import Reactor

_RETRY_SECONDS = 0.5


class Listener:
    def __init__(
        self,
        path: Path,
        users: Iterable[int | str],
        reactor: Reactor,
        arena: Arena,
        door: Door,
        submit: Submit,
    ) -> None:
        """Blocks, and raises InferenceError if the path is taken. `start` opens the socket."""
        users = [users] if isinstance(users, (int, str)) else users
        self._users = {os.geteuid(), *map(_uid_of, users)}
        self._file = SocketFile(path)
        self._reactor = reactor
        self._arena = arena
        self._door = door
        self._submit = submit
        self._socket: socket.socket | None = None
        self._arriving: set[socket.socket] = set()
        self._clients: set[ConnectedProcess] = set()

    def start(self) -> None:
        """Blocks. Where others may connect, their credentials decide and not the file's mode."""
        listening = self._file.listen(0o666 if len(self._users) > 1 else 0o600)
        with self._reactor.lock:
            self._socket = listening
            self._watch()

    def count(self) -> int:
        return sum(client.is_connected for client in list(self._clients))

    def is_busy(self) -> bool:
        return any(client.is_busy() for client in self._clients)

    def abort(self, error: Callable[[], InferenceError], streams_only: bool) -> None:
        for client in list(self._clients):
            for request in client.requests():
                if request.is_decoupled or not streams_only:
                    request.abort(error())

    def drop_callers_of(self, names: Collection[str]) -> None:
        """An interrupt may have cut short a response to them; see `models/repair.py`."""
        for client in list(self._clients):
            if any(request.model_name in names for request in client.requests()):
                client.drop("after an interrupt in the host")

    def stop_admitting(self) -> None:
        if self._socket is not None:
            self._file.remove()
            self._reactor.unwatch(self._socket.fileno())
            self._socket.close()
            self._socket = None
        while self._arriving:
            self._arriving.pop().close()

    def close(self) -> None:
        self.stop_admitting()
        for client in list(self._clients):
            client.leave_for_good()

    def disown(self) -> None:
        """In a fork of the host: close the copies that would hide the host's death."""
        for sock in filter(None, (self._socket, *self._arriving)):
            sock.close()
        for client in self._clients:
            client.disown()

    def _watch(self) -> None:
        if self._socket is not None:
            self._reactor.watch_in_background(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        assert self._socket is not None
        try:
            sock, _ = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # no descriptor; the socket stays readable meanwhile
            log.warning("cannot accept a connection on %s: %s", self._file.path, reason_of(error))
            self._reactor.unwatch(self._socket.fileno())
            self._reactor.timers.call_later(_RETRY_SECONDS, self._watch)
            return
        sock.setblocking(False)
        pid, uid = peer_of(sock)
        if uid not in self._users:
            why = (
                f"user {uid} may not connect; the host's listen_users (--listen-user) says who may"
            )
            return _refuse(sock, pid, why)
        self._arriving.add(sock)
        # The arena's reserve is left to the stubs, which must be able to restart.
        open_outbox = partial(self._arena.open_outbox, may_use_reserve=False)
        self._reactor.offload(open_outbox, partial(self._admit, sock, pid))

    def _admit(self, sock: socket.socket, pid: int, outbox: Segment | InferenceError) -> None:
        if isinstance(outbox, InferenceError):
            self._arriving.discard(sock)
            return _refuse(sock, pid, outbox.message)
        try:
            self._arriving.remove(sock)
            tether = greet(sock, self._arena.limit)
        except (KeyError, OSError):  # the runtime is closing, or the process has left
            self._arena.close_outbox(outbox)
            return sock.close()
        services = ClientServices(self._door, self._reactor)
        self._clients.add(
            ConnectedProcess(
                self._reactor, self._arena, sock, tether, outbox, pid,
                self._submit, services.serve, self._forget,
            )
        )  # fmt: skip
        self._reactor.has_outside_callers = True

    def _forget(self, client: ConnectedProcess) -> None:
        self._clients.discard(client)
        self._reactor.has_outside_callers = bool(self._clients)


def _refuse(sock: socket.socket, pid: int, why: str) -> None:
    log.warning("refused a connection from pid %d: %s", pid, why)
    with sock, suppress(OSError):
        sock.send(refusal(why), socket.MSG_NOSIGNAL)


def _uid_of(user: int | str) -> int:
    if isinstance(user, int) or user.isdecimal():
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        message = f"there is no user {user!r} to let connect"
        raise InferenceError(message, Code.INVALID_ARG) from None
