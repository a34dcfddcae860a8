"""A tensor's raw bytes, from a client's connection straight into the arena.

It gets its block only once a quarter of it has come, so a size that is only declared costs nothing.
"""

from __future__ import annotations

from typing import Protocol

from pb_runtime.arena.source import BlockSource
from pb_runtime.server.tensors import reserve
from pb_runtime.wire.tensor import INLINE_LIMIT, WireTensor


class Source(Protocol):
    async def wait_for(self, size: int) -> None: ...

    async def read_into(self, room: memoryview) -> None: ...


async def receive(arena: BlockSource, source: Source, size: int, start: bytes = b"") -> WireTensor:
    """The caller gives it its name, type and shape. `start` has the bytes that `source` lacks."""
    if size <= INLINE_LIMIT:
        await source.read_into(room := memoryview(bytearray(size - len(start))))
        return WireTensor("", "", (), size, start + room)
    arena.require_fit(size)
    await source.wait_for(size // 4)
    block = await reserve(arena, size)
    room = memoryview((tensor := WireTensor("", "", (), size, block)).buffer())
    room[: len(start)] = start
    await source.read_into(room[len(start) :])
    return tensor
