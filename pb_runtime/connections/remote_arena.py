"""A host's arena, as a connected process sees it: each block is asked for, and is a loan."""

from __future__ import annotations

import gc
from collections import deque
from typing import Any, Protocol

from pb_runtime.arena.block import Block
from pb_runtime.connections.uplink import Uplink
from pb_runtime.errors import ArenaFull
from pb_runtime.gpu import driver
from pb_runtime.wire import buffers, doorbell
from pb_runtime.wire.structs import MEMORY_GPU
from pb_runtime.wire.tables import ON_CPU, Memory


class Asker(Protocol):
    def link(self) -> Uplink: ...

    def ask(self, link: Uplink, kind: int, message: bytes) -> Any: ...

    def call(self, method: str) -> Any: ...


def borrow(asker: Asker, link: Uplink, size: int, memory: Memory) -> Block:
    """Block until the host has lent a new block, or raise its reason for refusing."""
    wanted = buffers.encode_wanted([(min(size, 1 << 63), memory)])
    try:
        blocks: list[Block] = asker.ask(link, doorbell.ALLOCATE, wanted)
    except ArenaFull:
        gc.collect(1)  # cycles and tracebacks pin leases; a full collection would stall a server
        blocks = asker.ask(link, doorbell.ALLOCATE, wanted)
    return blocks.pop()


class RemoteDevices:
    def __init__(self, asker: Asker) -> None:
        self._asker = asker

    @property
    def returns(self) -> deque[int] | None:
        return self._asker.link().releases()

    def allocate(self, size: int, device: int) -> Block:
        memory = MEMORY_GPU, driver.current().keys()[device]
        return borrow(self._asker, self._asker.link(), size, memory)


class RemoteArena:
    def __init__(self, asker: Asker) -> None:
        self.devices = RemoteDevices(asker)
        self._asker = asker

    @property
    def limit(self) -> int:
        return self._asker.link().arena_limit

    @property
    def returns(self) -> deque[int] | None:
        return self.devices.returns

    def take(self, size: int) -> None:
        """No block is at hand."""

    def allocate(self, size: int) -> Block:
        return borrow(self._asker, self._asker.link(), size, ON_CPU)

    def require_fit(self, size: int) -> None:
        if size > self.limit:
            self.allocate(size)  # for the host's refusal

    def usage(self) -> dict[str, int]:
        return dict(self._asker.call("arena_usage"))
