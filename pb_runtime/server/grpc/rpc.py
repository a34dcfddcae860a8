"""One gRPC call, as its handler sees it: metadata and messages in, messages and a status out."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain

import ngh2

from pb_runtime.errors import InferenceError
from pb_runtime.server.compression import WINDOW_BITS, compress
from pb_runtime.server.grpc import limits
from pb_runtime.server.grpc.inbox import CallInbox, Message
from pb_runtime.server.grpc.link import GrpcLink
from pb_runtime.server.grpc.outbox import CallOutbox, Headers, Parts
from pb_runtime.server.grpc.statuses import DEADLINE_EXCEEDED, OK, status_of
from pb_runtime.server.refusals import invalid, shown

_TIMEOUT = re.compile(rb"(\d{1,20})([HMSmun])").fullmatch
_UNIT_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_HEADERS: Headers = (
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
)
_OWN_HEADERS = (b"te", b"content-type", b"grpc-timeout", b"grpc-encoding", b"grpc-accept-encoding")
_LARGEST_MESSAGE = 2**32 - 1
_UNSENT_BYTES_OF_A_STREAM = 64 << 10  # beyond these, the next response waits


class Rpc:
    """Whoever serves it must `finish` or `fail` it, unless that task is cancelled."""

    __slots__ = (
        *("_encoding", "_fields", "_stream_id", "_timer"),
        *("headers", "inbox", "link", "outbox", "task"),
    )

    task: asyncio.Task[None] | None

    def __init__(self, link: GrpcLink, stream_id: int, fields: Headers) -> None:
        self.headers = dict(fields)
        self._fields = fields
        self.link = link
        self._stream_id = stream_id
        self._timer: asyncio.TimerHandle | None = None
        self._encoding, headers = b"", _HEADERS  # of our messages
        if link.core.settings.grpc_compression_level:
            self._encoding, headers = _choose(self.headers.get(b"grpc-accept-encoding", b""))
        self.inbox = CallInbox(link, stream_id)
        self.outbox = CallOutbox(link, stream_id, self.inbox, headers)

    def begin(self) -> None:
        """Check its headers, and start the clock if it has a deadline."""
        if (size := len(b"".join(chain.from_iterable(self._fields)))) > limits.HEADER_BYTES:
            raise limits.headers_too_large(size)
        if (timeout := self.headers.get(b"grpc-timeout")) is not None:
            if not (found := _TIMEOUT(timeout)):
                raise invalid(f"the grpc-timeout {shown(timeout)} is not a number and a unit")
            seconds = int(found[1]) * _UNIT_SECONDS[found[2]]
            self._timer = self.link.loop.call_later(seconds, self.abort, DEADLINE_EXCEEDED)

    def metadata(self) -> Iterator[tuple[str, bytes]]:
        """The headers that are the application's, and are text."""
        for name, value in self._fields:
            if not (name.startswith(b":") or name.endswith(b"-bin") or name in _OWN_HEADERS):
                yield name.decode("latin-1"), value

    # Reading.

    def read(self) -> Awaitable[Message | None]:
        """As `CallInbox.next_message`."""
        return self.inbox.next_message(self.headers.get(b"grpc-encoding", b"identity"))

    async def read_one(self) -> Message:
        if (message := await self.read()) is None:
            raise invalid("the call ended without a request")
        return message

    def is_short_of_room(self) -> bool:
        """Whether so much is open or unsent that no more inferences should start.

        One stream has a part of its connection's share, so that it holds up no other call.
        """
        link = self.link
        return link.is_short_of_room() or self.outbox.unsent > link.share // 4

    async def wait_for_room(self) -> None:
        await self.outbox.wait_until_below(self.link.share // 4)
        await self.link.wait_for_room()

    # Writing.

    async def send(self, parts: Parts, after: Awaitable[object] | None = None) -> None:
        """Queue a message, once `after` is done. It counts as unsent from now."""
        link, outbox = self.link, self.outbox
        size, is_compressed = sum(map(len, parts)), False
        if size > _LARGEST_MESSAGE:
            raise invalid(f"the reply has {size} bytes, which is more than gRPC can carry")
        if link.unsent > link.share and size > _UNSENT_BYTES_OF_A_STREAM:
            most = link.core.engine.arena.limit // 2
            if link.unsent > most:
                raise limits.too_much_unsent(most)
        if self._encoding or after is not None:
            outbox.count(waiting := size)
            try:
                if self._encoding:
                    level = link.core.settings.grpc_compression_level
                    packed = await compress(self._encoding, parts, level)
                    if (packed_size := sum(map(len, packed))) < size:
                        parts, size, is_compressed = packed, packed_size, True
                if after is not None:
                    await after
            finally:
                outbox.count(-waiting)
        outbox.add(parts, size, is_compressed)

    async def stream(self, parts: Parts, after: Awaitable[object] | None = None) -> None:
        """As `send`, for a call that goes on. It returns once the client has nearly caught up."""
        await self.send(parts, after)
        del parts  # or a slow client would keep what it has read already
        self.link.flush(True)
        await self.outbox.wait_until_below(_UNSENT_BYTES_OF_A_STREAM, or_sent=True)

    def finish(self, status: Headers = OK) -> None:
        """The status follows the messages that are queued."""
        self.task = None
        self.inbox.close()
        self.outbox.end(status)
        self.link.flush(False)

    def fail(self, error: InferenceError) -> None:
        self.link.core.count_refusal(error)
        self.finish(status_of(error))

    # Ending early.

    def abort(self, status: Headers) -> None:
        """A status cannot overtake a message that is queued, so then the stream is reset."""
        if self.task is not None:
            self.task.cancel()
        if not self.outbox.is_waiting():
            return self.finish(status)
        is_late = status is DEADLINE_EXCEEDED
        code = ngh2.ErrorCode.CANCEL if is_late else ngh2.ErrorCode.ENHANCE_YOUR_CALM
        self.close()
        with suppress(ngh2.NGH2Error):
            self.link.h2.reset_stream(self._stream_id, code)
        self.link.flush(True)

    def has_stalled_for(self, seconds: float) -> bool:
        since = self.link.loop.time() - seconds
        if self.outbox.is_waiting():
            has_turn_coming = self.outbox in self.link.senders and self.link.sent_at >= since
            return self.outbox.moved_at < since and not has_turn_coming
        return self.inbox.is_awaited and self.inbox.moved_at < since

    def close(self) -> None:
        """Its stream is gone."""
        if self.task is not None:
            self.task.cancel()
            self.task = None
        if self._timer is not None:
            self._timer.cancel()
        self.inbox.close()
        self.outbox.close()


@lru_cache(64)
def _choose(accepted: bytes) -> tuple[bytes, Headers]:
    """The compression that a client gets, and the headers that tell it so."""
    offers = [offer.strip() for offer in accepted.split(b",")]
    for encoding in WINDOW_BITS:
        if encoding in offers:
            return encoding, (*_HEADERS, (b"grpc-encoding", encoding))
    return b"", _HEADERS
