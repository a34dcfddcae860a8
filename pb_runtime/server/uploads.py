"""A tensor's raw bytes, from a client's connection straight into the arena."""

from __future__ import annotations

from functools import partial
from typing import Protocol

from pb_runtime.arena.arena import Arena
from pb_runtime.server.core import in_thread
from pb_runtime.wire.tensor import INLINE_LIMIT, WireTensor

# A larger tensor gets its block only once a quarter of it has come.
_LARGEST_ON_TRUST = 1 << 20


class Source(Protocol):
    async def wait_for(self, size: int) -> None: ...

    async def read_into(self, room: memoryview) -> None: ...


async def receive(arena: Arena, source: Source, size: int) -> WireTensor:
    """The caller gives it its name, type and shape."""
    if size <= INLINE_LIMIT:
        await source.read_into(room := memoryview(bytearray(size)))
        return WireTensor("", "", (), size, room.tobytes())
    if size <= _LARGEST_ON_TRUST:
        block = arena.allocate(size)
    else:
        arena.require_fit(size)
        await source.wait_for(size // 4)
        block = arena.take(size) or await in_thread(partial(arena.allocate, size))
    tensor = WireTensor("", "", (), size, block)
    await source.read_into(memoryview(tensor.buffer()))
    return tensor
