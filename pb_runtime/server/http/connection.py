"""One client's HTTP/1.1 connection, which is the `Requester` of each of its exchanges.

A general ASGI server spends more on a small request than the runtime does. Here
one task serves a connection's requests in turn, a body is passed on as the socket
gave it, and a small reply is one system call. An idle connection stays while there is room.
"""

from __future__ import annotations

import asyncio
import re
from collections import deque
from time import time
from typing import cast

from pb_runtime.calls import Call
from pb_runtime.errors import InferenceError
from pb_runtime.server.core import Core
from pb_runtime.server.crowding import traffic_of
from pb_runtime.server.http import heads
from pb_runtime.server.http.body import Message
from pb_runtime.server.http.exchange import (
    GRACE_SECONDS,
    JSON,
    Headers,
    HttpExchange,
    Serve,
    error_json,
)
from pb_runtime.server.refusals import LIMITS, HeadersTooLarge, invalid, log

_MOST_UNREAD = 4  # reads of the socket, of up to 256 KiB each
_LARGEST_JOINED = 64 * 1024
_LARGEST_ENCRYPTED = 1 << 20
_LINGER_SECONDS = 5.0
_BRIEF_LINGER_SECONDS = 0.1  # when its descriptor is needed
_PROBE = re.compile(rb"(GET|HEAD) /(v2/health/\w+|metrics) ").match
_LOOK_SECONDS = 0.1
_END_SIZE = len(heads.END)
_WHOLE_REPLY = b"%b\r\ncontent-length: %d\r\n\r\n%b"


class HttpConnection(asyncio.Protocol):
    ended: asyncio.Task[None]  # once the socket has closed and the handler has returned
    transport: asyncio.Transport
    takes_views = True
    _head: heads.Head

    def __init__(self, handle: Serve, core: Core) -> None:
        self._handle = handle
        self._core = core
        self._turned_away = ""
        self._loop = asyncio.get_running_loop()
        self._unread: deque[bytes] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._drained: asyncio.Future[None] | None = None  # while the client is behind
        self._lost = asyncio.Event()
        self._is_paused = False
        self._watched: Call | None = None
        self.is_idle = self._keep_alive = True
        # The request's body.
        self._more = self._owes_continue = False
        self._left = self._received = 0
        self._dechunker: heads.Dechunker | None = None
        self._bad_chunk: heads.Malformed | None = None
        # The reply.
        self._unsent_head = b""
        self._in_chunks = False

    def stop(self) -> None:
        """Close, once the open request has its reply."""
        self._keep_alive = False
        if self.is_idle:
            self.transport.close()
        if self._is_encrypted:
            self._skip_goodbye(was_done=False)

    def _skip_goodbye(self, was_done: bool) -> None:
        """TLS waits for a goodbye, which an idle client does not say. So leave once all is sent."""
        traffic = traffic_of(self)
        is_quiet = not traffic.has_unsent and traffic.quiet_seconds >= _LOOK_SECONDS
        if (is_done := is_quiet and self.transport.is_closing()) and was_done:
            self.abort()
        elif not self._lost.is_set():
            self._loop.call_later(_LOOK_SECONDS, self._skip_goodbye, is_done)

    def abort(self) -> None:
        self.transport.abort()

    def turn_away(self, why: str) -> None:
        self._turned_away = why

    def awaits_body(self) -> bool:
        return self._more and self._arrival is not None

    def has_only_waited(self, seconds: float) -> bool:
        return False  # `awaits_body` says so

    def held_bytes(self) -> int:
        return self._received if self._more else 0

    def drop_stalled_calls(self, seconds: float) -> int:
        return 0  # its one request ends only with it

    # What the transport calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._is_encrypted = transport.get_extra_info("sslcontext") is not None
        self.ended = self._loop.create_task(self._serve())

    def data_received(self, data: bytes) -> None:
        self._unread.append(data)
        if self._arrival is not None:
            _resolve(self._arrival)
            self._arrival = None
        elif len(self._unread) >= _MOST_UNREAD:
            self._is_paused = True
            self.transport.pause_reading()

    def pause_writing(self) -> None:
        self._drained = self._loop.create_future()

    def resume_writing(self) -> None:
        _resolve(self._drained)
        self._drained = None

    def connection_lost(self, error: Exception | None) -> None:
        self._lost.set()
        self._unread.clear()
        _resolve(self._arrival)
        self.resume_writing()
        if self._watched is not None:
            self.watch(self._watched)

    # Requests.

    async def _serve(self) -> None:
        try:
            if self._turned_away and not await self._is_probe():
                self._keep_alive = False
                await self._refuse(503, InferenceError(self._turned_away), _BRIEF_LINGER_SECONDS)
            while self._keep_alive:
                if self._drained is not None:  # or it would hold a second reply
                    await self._drained
                # A client that is always ahead must not keep the loop to itself.
                await (asyncio.sleep(0) if self._unread else self._arrive())
                if not self._unread:
                    break
                data = self._unread.popleft().lstrip(b"\r\n")  # blank lines may come first
                if not data:
                    continue
                if (end := data.find(heads.END)) < 0:
                    end = (data := await self._gather_head(data)).index(heads.END)
                work = self._handle(self._begin(data, end + _END_SIZE))
                del data  # or an idle connection would keep it
                await work
                if self._bad_chunk:
                    raise self._bad_chunk
                # Closing on a client that is still sending would cost it the reply.
                while self._more and not self._owes_continue:
                    await self.receive()
                self.is_idle = True
            if self._more or self._bad_chunk:  # the client may be sending all the same
                await self._linger()
        except heads.Malformed as error:
            self._core.refusals[LIMITS[HeadersTooLarge]] += isinstance(error, heads.TooLong)
            await self._refuse(error.status, invalid(f"Invalid HTTP request received: {error}"))
        except ConnectionError:
            pass
        except Exception as error:
            log.exception("internal error while serving a connection", error)
        self.transport.close()
        await self._lost.wait()

    async def _is_probe(self) -> bool:
        """A probe gets its answer even with no room for its connection, since that is brief."""
        if not self._unread:
            await asyncio.wait([self._arrive()], timeout=_BRIEF_LINGER_SECONDS)
        if is_probe := bool(self._unread and _PROBE(self._unread[0])):
            self._loop.call_later(_LINGER_SECONDS, self.abort)
        return is_probe

    def _arrive(self) -> asyncio.Future[None]:
        """Done once there is something unread, or never will be."""
        arrival = self._arrival = self._loop.create_future()
        if self._lost.is_set():
            arrival.set_result(None)
        elif self._is_paused:
            self._resume()
        return arrival

    def _resume(self) -> None:
        if self._is_paused and not (self._unread or self.transport.is_closing()):
            self._is_paused = False
            self.transport.resume_reading()

    async def _gather_head(self, data: bytes) -> bytes:
        """Parses as it goes, to refuse at once what is not HTTP and may never end."""
        parser, gathered = heads.HeadParser(), bytearray(data)
        while heads.END not in gathered[-len(data) - len(heads.END) :]:
            parser.feed(data)
            if len(gathered) > heads.LONGEST:
                raise heads.TooLong
            if not self._unread:
                await self._arrive()
            if not self._unread:
                raise ConnectionError
            gathered += (data := self._unread.popleft())
        return bytes(gathered)

    def _begin(self, data: bytes, end: int) -> HttpExchange:
        parse = heads.parse_cached if end <= heads.LONGEST_CACHED else heads.parse
        heading, _, size, keep_alive, self._owes_continue, is_plain = self._head = parse(data[:end])
        self.is_idle, core = False, self._core
        if self._turned_away or not keep_alive:
            self._keep_alive = False
        if is_plain and size == len(data) - end and size <= core.settings.max_input_size:
            return HttpExchange(core, heading, self, data[end:])
        if end < len(data):
            self._unread.appendleft(data[end:])
        self._more, self._left, self._received = True, size or 0, 0
        self._dechunker = heads.Dechunker() if size is None else None
        return HttpExchange(core, heading, self, None)

    async def _refuse(
        self, status: int, error: InferenceError, linger_seconds: float = _LINGER_SECONDS
    ) -> None:
        body = error_json(error)
        head = heads.reply_head(status, False, int(time()), JSON)
        if not self.transport.is_closing():
            self.transport.write(_WHOLE_REPLY % (head, len(body), body))
        await self._linger(linger_seconds)

    async def _linger(self, seconds: float = _LINGER_SECONDS) -> None:
        """Closing on a client that is still sending would cost it the reply."""
        if not (self.transport.is_closing() or self._is_encrypted):  # TLS cannot close one way
            self.transport.write_eof()
        self.is_idle = True
        self._loop.call_later(seconds, self.abort)
        while not self._lost.is_set():
            self._unread.clear()
            await self._arrive()

    # What an exchange calls.

    def watch(self, call: Call) -> None:
        self._watched = call
        if self._lost.is_set():
            self._loop.call_later(GRACE_SECONDS, call.cancel, "the client disconnected")
        elif self._is_paused:
            self._resume()  # or its end would go unseen

    def unwatch(self, call: Call) -> None:
        self._watched = None

    async def receive(self) -> Message:
        if not self._more:
            self._resume()  # or its end would go unseen
            await self._lost.wait()
            return self._disconnect()
        if self._owes_continue and not self.transport.is_closing():
            self._owes_continue = False
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = b""
        if self._left or self._dechunker:
            if not self._unread:
                await self._arrive()
                if not self._unread:
                    return self._disconnect()
            body = self._unread.popleft()
            self._received += len(body)
        if self._dechunker:
            return self._dechunk(self._dechunker, body)
        if len(body) > self._left:
            self._unread.appendleft(body[self._left :])
            body = body[: self._left]
        self._left -= len(body)
        self._more = self._left > 0
        return {"type": "http.request", "body": body, "more_body": self._more}

    def _dechunk(self, dechunker: heads.Dechunker, data: bytes) -> Message:
        try:
            body = dechunker.decode(data)
        except heads.Malformed as error:
            self._bad_chunk = error  # a message cannot tell the handler why, so the refusal is ours
            return self._disconnect()
        self._more = not dechunker.done
        self._keep_alive &= not dechunker.overrun
        return {"type": "http.request", "body": body, "more_body": self._more}

    def _disconnect(self) -> Message:
        self._more = self._keep_alive = False
        return {"type": "http.disconnect"}

    def reply_at_once(self, status: int, headers: Headers, body: bytes) -> bool:
        if self._drained or self._more or self._bad_chunk or self._head.heading.method == "HEAD":
            return False
        if not self.transport.is_closing():
            head = heads.reply_head(status, self._keep_alive, int(time()), *headers)
            self.transport.write(_WHOLE_REPLY % (head, len(body), body))
        return True

    async def send(self, message: Message) -> None:
        if "status" in message:
            if self._owes_continue:  # nobody knows whether the body will still come
                self._keep_alive = False
            headers = message["headers"]
            self._in_chunks = self._head.version == "1.1" and b"content-length" not in dict(headers)
            if self._in_chunks:
                headers = [*headers, (b"transfer-encoding", b"chunked")]
            head = heads.reply_head(message["status"], self._keep_alive, int(time()), *headers)
            self._unsent_head = head + heads.END
            return
        if self._drained is not None:
            await self._drained
        if self._bad_chunk or self.transport.is_closing():
            return
        head, self._unsent_head, body = self._unsent_head, b"", message["body"]
        if self._head.heading.method == "HEAD":
            body = b""
        elif self._in_chunks:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            body += b"" if message.get("more_body") else b"0" + heads.END
        if len(body) <= _LARGEST_JOINED:
            self.transport.write(head + body)
        elif self._is_encrypted:
            await self._encrypt(head, memoryview(body))
        else:
            self.transport.writelines((head, body))

    async def _encrypt(self, head: bytes, body: memoryview) -> None:
        """In steps, since TLS would copy all of it at once, whether the client reads or not."""
        self.transport.write(head)
        for start in range(0, len(body), _LARGEST_ENCRYPTED):
            await (self._drained or asyncio.sleep(0))
            if self.transport.is_closing():
                return
            self.transport.write(body[start : start + _LARGEST_ENCRYPTED])


def _resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)
