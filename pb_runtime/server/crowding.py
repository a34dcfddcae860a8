"""Which connections give way when descriptors or memory run short.

While there is room, a client may be as idle or as slow as it likes. The kernel already notes when
each socket last moved a byte, so a request pays nothing for this.
"""

from __future__ import annotations

import asyncio
import resource
import socket
import struct
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Protocol

from pb_runtime.arena.source import BlockSource
from pb_runtime.server.compression import expanded_bytes
from pb_runtime.server.refusals import log

STALL_SECONDS = 30.0
_IDLE_SECONDS = 1.0  # a connection that has been quiet for less may be about to send
_SWEEP_SECONDS = 1.0
_KEPT_DESCRIPTORS = 256  # for stubs, the arena and model files; at most a quarter of all
_CLOSED_AT_ONCE = 16  # one in this many connections, so that looking through them is rare
# From Linux's `struct tcp_info`: last_data_sent and last_data_recv in ms, and notsent_bytes.
_TCP_INFO = struct.Struct("44xI4xI88xI")


class Client(Protocol):
    """A connection."""

    transport: asyncio.Transport

    @property
    def is_idle(self) -> bool: ...

    def awaits_body(self) -> bool: ...

    def has_only_waited(self, seconds: float) -> bool:
        """Whether its open calls have had no work for that long, and wait for their client."""

    def held_bytes(self) -> int:
        """Of requests that are not complete, and of replies that the transport has not got."""

    def drop_stalled_calls(self, seconds: float) -> int:
        """End those of its calls that can end without it, and say how many there were."""

    def abort(self) -> None: ...


class Traffic(NamedTuple):
    quiet_seconds: float
    is_stalled: bool  # in sending its request or in reading its reply
    has_unsent: bool


class Crowd:
    """The connections of all ports, which draw on one process's descriptors and one arena."""

    def __init__(self, arena: BlockSource, dropped: Counter[str]) -> None:
        self.clients: set[Client] = set()
        self.handshakes: dict[socket.socket, float] = {}  # of TLS, with the loop's time, in order
        self._arena = arena
        self._dropped = dropped
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._kept = min(_KEPT_DESCRIPTORS, self._limit // 4)

    def is_in_reserve(self, newcomer: socket.socket) -> bool:
        """A socket gets the lowest free descriptor, so its number says how many are in use."""
        return self._limit - newcomer.fileno() <= self._kept // 2

    def admit(self, newcomer: socket.socket) -> str:
        """Make room if need be. Returns why there is none, or ""."""
        is_short = self._limit - newcomer.fileno() <= self._kept
        if not is_short or self._close_idlest() or not self.is_in_reserve(newcomer):
            return ""
        self._dropped["descriptors"] += 1
        return (
            f"the server has too many busy connections for its {self._limit} file"
            " descriptors; raise its hard limit, as with `ulimit -n`"
        )

    def hang_up(self, handshake: socket.socket) -> None:
        self.handshakes.pop(handshake, None)
        with suppress(OSError):
            handshake.shutdown(socket.SHUT_RDWR)

    async def drop_stalled(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            held = sum(c.transport.get_write_buffer_size() + c.held_bytes() for c in self.clients)
            held += expanded_bytes()
            if 2 * max(self._arena.usage()["used"], held) <= self._arena.limit:
                continue
            why = f"made no progress for {STALL_SECONDS:g} s, and hold memory that is short"
            why += "; see --arena-limit"
            self._drop([c for c in self.clients if traffic_of(c).is_stalled], "stalled", why)
            if calls := sum(client.drop_stalled_calls(STALL_SECONDS) for client in self.clients):
                self._dropped["stalled"] += calls
                log.warning("ending %d gRPC calls that %s", calls, why)

    def _close_idlest(self) -> bool:
        """Say whether there was any that could be closed."""
        most = (len(self.clients) + len(self.handshakes)) // _CLOSED_AT_ONCE + 1
        since = asyncio.get_running_loop().time() - _IDLE_SECONDS
        if slow := [each for each, at in islice(self.handshakes.items(), most) if at <= since]:
            self._dropped["descriptors"] += len(slow)
            for handshake in slow:
                self.hang_up(handshake)
            return True
        quiet = {}
        for client in self.clients:
            seconds, is_stalled, has_unsent = traffic_of(client)
            is_stalled = is_stalled or (not has_unsent and client.has_only_waited(STALL_SECONDS))
            if is_stalled or (client.is_idle and not has_unsent and seconds >= _IDLE_SECONDS):
                quiet[client] = seconds
        idlest = sorted(quiet, key=quiet.__getitem__, reverse=True)
        why = f"were idle while few of the {self._limit} file descriptors were left"
        self._drop(idlest[:most], "descriptors", why)
        return bool(idlest)

    def _drop(self, clients: list[Client], reason: str, why: str) -> None:
        if clients:
            self._dropped[reason] += len(clients)
            log.warning("closing %d connections that %s", len(clients), why)
        for client in clients:
            self.clients.discard(client)
            client.abort()


def raise_descriptor_limit() -> None:
    """The usual soft limit is 1,024, for the sake of programs that use `select`."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def traffic_of(client: Client) -> Traffic:
    try:
        connection = client.transport.get_extra_info("socket")
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except (OSError, ValueError, AttributeError):  # it has closed in this turn of the loop
        return Traffic(0, False, True)
    sent_ms, received_ms, unsent = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
    waited_ms = sent_ms if unsent else received_ms if client.awaits_body() else 0
    return Traffic(min(sent_ms, received_ms) / 1000, waited_ms > STALL_SECONDS * 1000, unsent > 0)
