"""What a call has yet to send: its headers, its messages, and last its status.

A message is queued whole, so no cancellation can cut one short. A large one stays in the arena,
and is copied out a piece at a time as the client makes room.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence

from pb_runtime.server.grpc.inbox import PREFIX, CallInbox
from pb_runtime.server.grpc.link import GrpcLink

Headers = tuple[tuple[bytes, bytes], ...]
Parts = Sequence[bytes | memoryview]

_LARGEST_JOINED = 64 << 10


class CallOutbox:
    __slots__ = (
        *("_headers", "_inbox", "_link", "_parts", "_sent", "_status", "_stream_id"),
        *("has_status", "is_closed", "moved_at", "unsent"),
    )

    def __init__(self, link: GrpcLink, stream_id: int, inbox: CallInbox, headers: Headers) -> None:
        self._link = link
        self._stream_id = stream_id
        self._inbox = inbox
        self._headers = headers  # until they are sent
        self._parts: deque[bytes | memoryview] = deque()
        self._status: Headers = ()  # until it is sent
        self._sent: asyncio.Event | None = None
        self.has_status = self.is_closed = False
        self.moved_at = 0.0
        self.unsent = 0

    def add(self, parts: Parts, size: int, is_compressed: bool) -> None:
        if self.has_status:
            return
        if not self._parts:
            self.moved_at = self._link.loop.time()
        prefix = PREFIX.pack(is_compressed, size)
        if size <= _LARGEST_JOINED:
            self._parts.append(b"".join((prefix, *parts)))
        else:
            self._parts += (prefix, *(memoryview(part) for part in parts if part))
        self.count(PREFIX.size + size)
        self._link.senders[self] = None

    def end(self, status: Headers) -> None:
        if not self.has_status:
            self.has_status, self._status = True, status
            self._link.senders[self] = None

    def offer(self) -> None:
        """The client has made room."""
        if self._parts or self._status:
            self._link.senders[self] = None

    def is_waiting(self) -> bool:
        return bool(self._parts)

    def count(self, change: int) -> None:
        """Of the bytes that are queued, or that wait for their turn to be."""
        if not self.is_closed:
            self.unsent += change
            self._link.count_unsent(change)
            if change < 0 and self._sent is not None:
                self._sent.set()

    async def wait_until_below(self, size: int, or_sent: bool = False) -> None:
        """With `or_sent`, it is enough that all that is left waits for its turn."""
        while self.unsent > size and (self._parts or not or_sent):
            self._sent = self._sent or asyncio.Event()
            self._sent.clear()
            await self._sent.wait()

    def hand_over(self, most: int) -> int:
        link, stream_id, parts = self._link, self._stream_id, self._parts
        h2 = link.h2
        if self._headers:
            headers, self._headers = self._headers, ()
            if not parts:  # gRPC's "trailers only"
                h2.send_response(stream_id, headers + self._take_status(), end_stream=True)
                return 0
            h2.send_response(stream_id, headers)
        if (window := h2.stream_remote_window_size(stream_id)) <= 0 and parts:
            return 0  # until `offer`
        most, size = min(most, window), 0
        while parts and size < most:
            if len(part := parts.popleft()) > most - size:
                parts.appendleft(part[most - size :])
                part = part[: most - size]
            h2.send_data(stream_id, part)
            size += len(part)
        link.moved += size
        self.count(-size)
        if parts:
            self.moved_at = link.loop.time()
            if size < window:
                link.senders[self] = None
        elif self._status:
            h2.send_trailers(stream_id, self._take_status())
        return size

    def close(self) -> None:
        if self.unsent:
            self.count(-self.unsent)
        self.has_status = self.is_closed = True
        self._parts.clear()
        self._status = ()
        self._link.senders.pop(self, None)

    def _take_status(self) -> Headers:
        if not self._inbox.has_ended:
            self._link.unfinished.append(self._stream_id)
        status, self._status = self._status, ()
        return status
