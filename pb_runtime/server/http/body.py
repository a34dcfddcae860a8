"""A request's body, read as its handler asks for it.

A large tensor goes from the socket's chunks into its block. Nothing over a limit is gathered,
and a size that is only declared costs the server nothing.
"""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeVar

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.core import Core
from pb_runtime.server.http.encodings import expander_for
from pb_runtime.server.refusals import DecodedTooLarge, InputTooLarge, invalid
from pb_runtime.server.steps import joined, pause

T = TypeVar("T")
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

_STALL_SECONDS = 60.0
_MOST_AT_ONCE = 1 << 20  # of a chunk, since some ASGI servers give a whole body as one


class Body:
    __slots__ = (
        "_ahead",
        "_at",
        "_chunk",
        "_chunks",
        "_more",
        "_receive",
        "_timer",
        "core",
        "size",
    )

    _timer: asyncio.TimerHandle | None

    def __init__(self, core: Core, receive: Receive, whole: bytes | None) -> None:
        self.core = core
        self.size = 0 if whole is None else len(whole)  # if it has come with its head
        self._receive = receive
        self._chunk = whole or b""
        self._at = 0  # within the chunk
        self._ahead: deque[bytes] | None = None  # the chunks that have come after it
        self._chunks = 0
        self._more = whole is None

    async def open(self, size: int | None, encoding: bytes, binary_from: int | None) -> int:
        """Returns the size, once any compression is undone.

        `size` is the declared one. Without `binary_from`, all of the body is JSON.
        """
        if not self._more:
            return self.size
        settings = self.core.settings
        if size is not None and size > settings.max_input_size:
            raise _too_large(settings.max_input_size)
        if size is not None and encoding == b"identity":
            self._chunk = await self._arrival()
            return size
        return await self._unless_stalled(self._gather_all(encoding, binary_from))

    async def _gather_all(self, encoding: bytes, binary_from: int | None) -> int:
        settings, expander = self.core.settings, None
        if encoding != b"identity":
            expander = expander_for(
                encoding, min(settings.max_decoded_size, settings.max_input_size)
            )
        self._ahead, received, size = deque(), 0, 0
        while self._more:
            chunk = await self._arrival()
            if (received := received + len(chunk)) > settings.max_input_size:
                raise _too_large(settings.max_input_size)
            chunks = [chunk]
            if expander is not None:
                expander.feed(chunks.pop())
                while expanded := await expander.expand():
                    chunks.append(expanded)
                    self._chunks += 1  # it is not the client that takes this time
                if not self._more:
                    expander.require_end()
            self._ahead += chunks
            size += sum(map(len, chunks))
            self.admit_json(size if binary_from is None else min(size, binary_from), "at least ")
            if binary_from is not None:
                self.core.engine.arena.require_fit(size - binary_from)
        return size

    def admit_json(self, size: int, about: str = "") -> None:
        if size > (most := self.core.settings.max_decoded_size):
            raise DecodedTooLarge(
                f"the request's JSON has {about}{size} bytes, and the most is {most}; send tensors"
                " as binary data, or raise --http-max-decoded-size"
            )

    @property
    def has_come(self) -> bool:
        """Whether all of it has, so that the next message can only be a disconnect."""
        return not self._more

    def take(self, size: int) -> bytes | None:
        """The next bytes, if all of them have come. It spares a small request a coroutine."""
        start = self._at
        if (end := start + size) > len(self._chunk) or size > _MOST_AT_ONCE:
            return None
        self._at = end
        return self._chunk[start:end]

    async def read(self, size: int) -> bytes:
        parts: list[bytes] = []
        while True:
            parts.append(self._chunk[self._at : self._at + min(size, _MOST_AT_ONCE)])
            self._at += len(parts[-1])
            if not (size := size - len(parts[-1])):
                return parts[0] if len(parts) == 1 else await joined(parts)
            await self._next_chunk()

    async def wait_for(self, size: int) -> None:
        """Until that many of the next bytes have come."""
        if self._ahead is None:
            self._ahead = deque()
        if self._more:
            await self._unless_stalled(self._gather(self._ahead, size))

    async def read_into(self, room: memoryview) -> None:
        await (self._unless_stalled(self._fill(room)) if self._more else self._fill(room))

    async def _unless_stalled(self, reading: Awaitable[T]) -> T:
        """A client that has stalled must not keep memory from the others."""
        task = asyncio.current_task()
        assert task is not None
        self._watch(task, -1)
        try:
            return await reading
        except asyncio.CancelledError:
            if self._timer is not None:
                raise
            if sys.version_info >= (3, 11):
                task.uncancel()
            raise invalid(f"the request's body stopped coming for {_STALL_SECONDS:g} s") from None
        finally:
            if self._timer is not None:
                self._timer.cancel()

    def _watch(self, task: asyncio.Task[Any], chunks_before: int) -> None:
        self._timer = None
        if self._chunks == chunks_before:
            task.cancel()
        else:
            loop = task.get_loop()
            self._timer = loop.call_later(_STALL_SECONDS, self._watch, task, self._chunks)

    async def _gather(self, ahead: deque[bytes], size: int) -> None:
        size -= len(self._chunk) - self._at + sum(map(len, ahead))
        while size > 0:
            ahead.append(await self._arrival())
            size -= len(ahead[-1])

    async def _fill(self, room: memoryview) -> None:
        while True:
            part = memoryview(self._chunk)[self._at : self._at + min(len(room), _MOST_AT_ONCE)]
            room[: len(part)] = part
            self._at += len(part)
            if not (room := room[len(part) :]):
                return
            await self._next_chunk()

    async def _next_chunk(self) -> None:
        """Unless some of this one is left."""
        if self._at < len(self._chunk):
            return await pause()
        if self._ahead:
            await pause()
        self._chunk, self._at = self._ahead.popleft() if self._ahead else await self._arrival(), 0

    async def _arrival(self) -> bytes:
        if not self._more:
            raise invalid("the request's body is shorter than its Content-Length")
        message = await self._receive()
        if message["type"] != "http.request":
            raise InferenceError("the client disconnected", Code.CANCELLED)
        self._chunks += 1
        self._more = message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        return chunk


def _too_large(most: int) -> InputTooLarge:
    return InputTooLarge(
        f"the request's body exceeds the maximum allowed value of {most} bytes;"
        " raise --http-max-input-size"
    )
