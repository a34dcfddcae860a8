"""What a call's client has sent, and the messages in it, read as their handler asks for them.

A message is never gathered whole unless its handler does so, and a size that is only declared
costs the server nothing.
"""

from __future__ import annotations

import asyncio
import struct
from collections import deque

from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.server.compression import WINDOW_BITS, Expander
from pb_runtime.server.grpc import limits
from pb_runtime.server.grpc.link import GrpcLink
from pb_runtime.server.refusals import invalid, shown
from pb_runtime.server.steps import pause

PREFIX = struct.Struct(">BI")  # of a message: whether it is compressed, and its size

_SMALLEST_KEPT_APART = 1024  # a chunk's object would outweigh fewer bytes


class CallInbox:
    __slots__ = (
        *("_arrival", "_at", "_chunks", "_is_paused", "_link", "_stream_id", "_unread"),
        *("has_ended", "is_awaited", "moved_at", "taken"),
    )

    def __init__(self, link: GrpcLink, stream_id: int) -> None:
        self._link = link
        self._stream_id = stream_id
        self._chunks: deque[bytes] | None = deque()  # None once the call wants no more
        self._at = 0  # within the first chunk
        self._unread = 0
        self._arrival: asyncio.Future[None] | None = None
        self._is_paused = self.has_ended = False
        self.is_awaited = False  # whether a handler waits for the rest of a message
        self.moved_at = link.now
        self.taken = 0  # bytes of the latest message

    def feed(self, data: bytes, is_last: bool) -> None:
        link, chunks = self._link, self._chunks
        self.has_ended = is_last
        if data and chunks is not None:
            if chunks and len(chunks[-1]) < _SMALLEST_KEPT_APART:
                chunks[-1] += data
            else:
                chunks.append(data)
            self.moved_at = link.now
            link.moved += len(data)
            link.count_unread(len(data))
            self._unread += len(data)
            if self._unread > limits.CALL_WINDOW and not self._is_paused:
                self._is_paused = True
                link.set_window(self._stream_id, 0)
        if (arrival := self._arrival) is not None and not arrival.done():
            arrival.set_result(None)

    def has_waited_since(self, moment: float) -> bool:
        return self._arrival is not None and not self._arrival.done() and self.moved_at < moment

    def close(self) -> None:
        if self._unread:
            self._link.count_unread(-self._unread)
        self._chunks, self._unread, self.is_awaited = None, 0, False

    async def next_message(self, encoding: bytes) -> Message | None:
        """None once the client has sent its last. The one before must have been read to its end."""
        prefix = self.take(PREFIX.size)
        while len(prefix) < PREFIX.size:
            if not (prefix or self._unread) and self.has_ended:
                return None
            await self.wait(is_inside_message=bool(prefix))
            prefix += self.take(PREFIX.size - len(prefix))
        is_compressed, size = PREFIX.unpack(prefix)
        self.taken = 0
        if is_compressed > 1 or (is_compressed and encoding == b"identity"):
            raise InferenceError(f"a message has the flags {is_compressed}, but no grpc-encoding")
        if size > (most := self._link.core.settings.max_input_size):
            raise limits.message_too_large(most, size)
        if not is_compressed:
            return Message(self, size, None)
        if encoding not in WINDOW_BITS:
            problem = f"unsupported grpc-encoding {shown(encoding.decode('latin-1'))}"
            raise InferenceError(f"{problem}; use gzip or deflate", Code.UNSUPPORTED)
        return Message(self, size, Expander(encoding, most, limits.message_too_large))

    def take(self, most: int) -> bytes:
        """Up to that many of the bytes that have come."""
        if not (chunks := self._chunks):
            return b""
        data = chunks[0][self._at : self._at + most]
        self._at += (size := len(data))
        if self._at == len(chunks[0]):
            self._at = 0
            chunks.popleft()
        self.taken += size
        self._unread -= size
        self._link.count_unread(-size)
        return data

    async def wait(self, is_inside_message: bool = True) -> None:
        """Until there is something to take, or the client has finished."""
        if self._unread:
            return
        if self.has_ended:
            raise invalid("the call ended in the middle of a message")
        if self._is_paused:
            self._is_paused = False
            self._link.set_window(self._stream_id, limits.CALL_WINDOW)
        self._arrival = self._link.loop.create_future()
        self.is_awaited, self.moved_at = is_inside_message, self._link.loop.time()
        await self._arrival
        self.is_awaited = False


class Message:
    """`data[at:]` is the part that is at hand. A failure to read it ends the whole call."""

    __slots__ = ("_ahead", "_expander", "_failure", "_inbox", "_left", "at", "data")

    def __init__(self, inbox: CallInbox, size: int, expander: Expander | None) -> None:
        self._inbox = inbox
        self._expander = expander
        self.data = inbox.take(size) if expander is None else b""
        self.at = 0
        self._left = size - len(self.data)  # in the inbox, or still to come
        self._ahead: deque[bytes] | None = None  # chunks after `data` that have been waited for
        self._failure: InferenceError | None = None

    def short_tail(self, most: int) -> bytes | None:
        """Take all the rest, if it is at hand and no longer than that."""
        if self._left or self._ahead or self._expander or len(self.data) - self.at > most:
            return None
        tail, self.data, self.at = self.data[self.at :], b"", 0
        return tail

    def require(self, size: int) -> None:
        """Refuse a field that is longer than its message, before any room is made for it."""
        if (
            self._expander is None
            and not self._ahead
            and size > len(self.data) - self.at + self._left
        ):
            raise _cut_short()

    async def extend(self, size: int) -> None:
        """Have at least that many bytes at hand, or else all that are left."""
        while len(self.data) - self.at < size and (chunk := await self._next()):
            self.data, self.at = self.data[self.at :] + chunk, 0

    async def wait_for(self, size: int) -> None:
        """Until that many of the next bytes have come."""
        ahead = self._ahead = self._ahead or deque()
        size -= len(self.data) - self.at + sum(map(len, ahead))
        while size > 0:
            ahead.append(_required(await self._arrival()))
            size -= len(ahead[-1])

    async def read_into(self, room: memoryview) -> None:
        part = memoryview(self.data)[self.at :]
        while len(part) < len(room):
            room[: len(part)] = part
            room = room[len(part) :]
            self.data, self.at = _required(await self._next()), 0
            part = memoryview(self.data)
        room[:] = part[: len(room)]
        self.at += len(room)

    async def append_to(self, gathered: bytearray, size: int | None = None) -> None:
        """Without a size, all the rest."""
        end = None if size is None else len(gathered) + size
        while end is None or len(gathered) + len(self.data) - self.at < end:
            gathered += memoryview(self.data)[self.at :]
            self.data, self.at = await self._next(), 0
            if end is None and not self.data:
                return
            _required(self.data)
        start, self.at = self.at, self.at + end - len(gathered)
        gathered += memoryview(self.data)[start : self.at]

    async def skip(self) -> None:
        """Leave the call at its next message."""
        self.data, self.at, self._ahead = b"", 0, None
        while await self._arrival():
            pass

    async def _next(self) -> bytes:
        if not self._ahead:
            return await self._arrival()
        await pause()
        return self._ahead.popleft()

    async def _arrival(self) -> bytes:
        """Empty at the end of the message."""
        if self._failure is not None:
            raise restate(self._failure)
        try:
            if (expander := self._expander) is None:
                return await self._take()
            while not (chunk := await expander.expand()):
                if not self._left:
                    expander.require_end()
                    self._expander = None
                    break
                expander.feed(await self._take())
            return chunk
        except InferenceError as error:
            self._failure = restate(error)  # a copy, whose traceback keeps no frame's block
            raise

    async def _take(self) -> bytes:
        while self._left:
            if data := self._inbox.take(self._left):
                self._left -= len(data)
                return data
            await self._inbox.wait()
        return b""


def _required(chunk: bytes) -> bytes:
    if not chunk:
        raise _cut_short()
    return chunk


def _cut_short() -> InferenceError:
    return invalid("the request is not a ModelInferRequest: it ends in the middle of a field")
