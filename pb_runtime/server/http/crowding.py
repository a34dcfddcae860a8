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
from typing import NamedTuple, Protocol

from pb_runtime.arena.arena import Arena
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
    is_idle: bool

    def awaits_body(self) -> bool: ...

    def turn_away(self, why: str) -> None: ...


class Traffic(NamedTuple):
    quiet_seconds: float
    is_stalled: bool  # in sending its request or in reading its reply
    has_unsent: bool


class Crowd:
    """The connections of all HTTP ports, which draw on one process's descriptors and one arena."""

    def __init__(self, arena: Arena, dropped: Counter[str]) -> None:
        self.clients: set[Client] = set()
        self._arena = arena
        self._dropped = dropped
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._kept = min(_KEPT_DESCRIPTORS, self._limit // 4)

    def admit(self, newcomer: Client) -> None:
        """A socket gets the lowest free descriptor, so its number says how many are in use."""
        free = self._limit - newcomer.transport.get_extra_info("socket").fileno()
        if free <= self._kept and not self._close_idlest() and free <= self._kept // 2:
            self._dropped["descriptors"] += 1
            newcomer.turn_away(
                f"the server has too many busy connections for its {self._limit} file"
                " descriptors; raise its hard limit, as with `ulimit -n`"
            )
        self.clients.add(newcomer)

    async def drop_stalled(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            unsent = sum(client.transport.get_write_buffer_size() for client in self.clients)
            if 2 * max(self._arena.usage()["used"], unsent) > self._arena.limit:
                stalled = [client for client in self.clients if traffic_of(client).is_stalled]
                why = f"made no progress for {STALL_SECONDS:g} s, and hold memory that is short"
                self._drop(stalled, "stalled", f"{why}; see --arena-limit")

    def _close_idlest(self) -> bool:
        """Say whether there was any that could be closed."""
        quiet = {}
        for client in self.clients:
            seconds, is_stalled, has_unsent = traffic_of(client)
            if is_stalled or (client.is_idle and not has_unsent and seconds >= _IDLE_SECONDS):
                quiet[client] = seconds
        idlest = sorted(quiet, key=quiet.__getitem__, reverse=True)
        why = f"were idle while few of the {self._limit} file descriptors were left"
        self._drop(idlest[: len(self.clients) // _CLOSED_AT_ONCE + 1], "descriptors", why)
        return bool(idlest)

    def _drop(self, clients: list[Client], reason: str, why: str) -> None:
        if clients:
            self._dropped[reason] += len(clients)
            log.warning("closing %d connections that %s", len(clients), why)
        for client in clients:
            self.clients.discard(client)
            client.transport.abort()


def raise_descriptor_limit() -> None:
    """The usual soft limit is 1,024, for the sake of programs that use `select`."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def traffic_of(client: Client) -> Traffic:
    try:
        connection = client.transport.get_extra_info("socket")
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except (OSError, AttributeError):  # it has closed in this turn of the loop
        return Traffic(0, False, True)
    sent_ms, received_ms, unsent = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
    waited_ms = sent_ms if unsent else received_ms if client.awaits_body() else 0
    return Traffic(min(sent_ms, received_ms) / 1000, waited_ms > STALL_SECONDS * 1000, unsent > 0)
