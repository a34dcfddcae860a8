"""What a face needs of an arena, be it the host's own or the one that it is connected to."""

from __future__ import annotations

from collections import deque
from typing import Protocol

from pb_runtime.arena.block import Block


class DeviceBlockSource(Protocol):
    @property
    def returns(self) -> deque[int] | None: ...

    def allocate(self, size: int, device: int) -> Block: ...


class BlockSource(Protocol):
    @property
    def limit(self) -> int: ...

    @property
    def returns(self) -> deque[int] | None:
        """A block is one of its own if it has the same."""

    @property
    def devices(self) -> DeviceBlockSource: ...

    def take(self, size: int) -> Block | None: ...

    def allocate(self, size: int) -> Block: ...

    def require_fit(self, size: int) -> None: ...

    def usage(self) -> dict[str, int]: ...
