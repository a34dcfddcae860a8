"""One HTTP request and its reply, over ASGI.

A body is read as its handler asks for it, so a large tensor goes from the
socket's chunks into its block, and nothing over a limit is ever gathered.
"""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator, MutableMapping, Sequence
from functools import lru_cache, partial
from typing import Any

import orjson

from pb_runtime.calls import Call
from pb_runtime.errors import Code, InferenceError
from pb_runtime.request import Request
from pb_runtime.server.core import Core, in_thread
from pb_runtime.server.http import compression, documents
from pb_runtime.server.http.disconnects import sweeper_of
from pb_runtime.server.inference import Inference, add_trace_context, forwarded
from pb_runtime.server.plan import RequestPlan
from pb_runtime.server.refusals import TooLarge, invalid, shown, text_of

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")

_STALL_SECONDS = 60.0
_LARGEST_JOINED = 64 * 1024
_STATUS = {
    Code.INTERNAL: 500,
    Code.NOT_FOUND: 404,
    Code.UNAVAILABLE: 503,
    Code.UNSUPPORTED: 501,
}


class HttpExchange:
    __slots__ = (
        "_at",
        "_chunk",
        "_chunks",
        "_more",
        "_receive",
        "_scope",
        "_sweeper",
        "core",
        "headers",
        "send",
    )

    def __init__(self, core: Core, scope: Message, receive: Receive, send: Send) -> None:
        self.core = core
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.send = send
        self._scope = scope
        self._receive = receive
        self._chunk = b""
        self._chunks = 0
        self._at = 0  # within the chunk
        self._more = True

    # The request.

    async def open_body(self) -> int:
        """Returns the body's size, once any compression is undone."""
        settings = self.core.settings
        size = size_in(b"content-length", self.headers.get(b"content-length"))
        if size is not None and size > settings.max_input_size:
            raise _too_large(settings.max_input_size)
        await self._next_chunk()
        if size is None:
            await self._gather(settings.max_input_size)
        elif b"content-encoding" not in self.headers:
            return size
        if (encoding := self.headers.get(b"content-encoding", b"identity")) != b"identity":
            await self._gather(settings.max_input_size)
            most = min(settings.max_decoded_size, settings.max_input_size)
            self._chunk = await in_thread(partial(compression.expand, encoding, self._chunk, most))
        return len(self._chunk)

    def take(self, size: int) -> bytes | None:
        """The next bytes, if all of them have come. It spares a small request a coroutine."""
        start = self._at
        if (end := start + size) > len(self._chunk):
            return None
        self._at = end
        return self._chunk[start:end]

    async def read(self, size: int) -> bytes:
        parts: list[bytes] = []  # as they come, since a declared size costs a client nothing
        while True:
            parts.append(self._chunk[self._at : self._at + size])
            self._at += len(parts[-1])
            if not (size := size - len(parts[-1])):
                return b"".join(parts)
            await self._next_chunk()

    async def read_into(self, room: memoryview) -> None:
        """`room` is in the arena, which a client that has stalled must not keep from the others."""
        filling = asyncio.create_task(self._fill(room))
        try:
            while not filling.done():
                latest = self._chunks
                await asyncio.wait([filling], timeout=_STALL_SECONDS)
                if self._chunks == latest and not filling.done():
                    raise invalid(f"the request's body stopped coming for {_STALL_SECONDS:g} s")
            filling.result()
        finally:
            filling.cancel()
            del filling  # its error refers to this frame, and that cycle would pin the block

    async def _fill(self, room: memoryview) -> None:
        while True:
            part = memoryview(self._chunk)[self._at : self._at + len(room)]
            room[: len(part)] = part
            self._at += len(part)
            if not (room := room[len(part) :]):
                return
            await self._next_chunk()

    def admit_json(self, size: int) -> None:
        if size > (most := self.core.settings.max_decoded_size):
            raise TooLarge(
                f"the request's JSON has {size} bytes, and the most is {most}; send tensors as"
                " binary data, or raise --http-max-decoded-size"
            )

    async def document(self) -> documents.Document:
        """The whole body as a JSON object. An empty one counts as {}."""
        self.admit_json(size := await self.open_body())
        text = await self.read(size)
        return documents.parse(text or b"{}", self.core.settings.max_json_depth)

    async def _next_chunk(self) -> None:
        if not self._more:
            raise invalid("the request's body is shorter than its Content-Length")
        message = await self._receive()
        if message["type"] != "http.request":
            raise InferenceError("the client disconnected", Code.CANCELLED)
        self._chunk, self._at = message.get("body", b""), 0
        self._chunks += 1
        self._more = message.get("more_body", False)

    async def _gather(self, most: int) -> None:
        """Make the whole body one chunk."""
        chunks, size = [self._chunk], len(self._chunk)
        while self._more and size <= most:
            await self._next_chunk()
            chunks.append(self._chunk)
            size += len(self._chunk)
        if size > most:
            raise _too_large(most)
        self._chunk = b"".join(chunks)

    # The inference.

    def start(self, plan: RequestPlan, request: Request) -> Inference:
        """From now until `finish`, a disconnect cancels the request."""
        headers = self.headers
        if b"traceparent" in headers:
            state = headers.get(b"tracestate", b"").decode("latin-1")
            add_trace_context(request, headers[b"traceparent"].decode("latin-1"), state)
        if pattern := self.core.settings.http.forward:
            request.parameters = forwarded(plan, pattern, self._named_headers(pattern))
        inference = Inference(self.core, plan, request, "HTTP end point")
        self._sweeper = sweeper_of(asyncio.get_running_loop())
        self._sweeper.add(inference.call, self._close_on_disconnect)
        return inference

    def _named_headers(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
        """A pattern that minds case sees each name as it was sent. Any other sees lower case."""
        headers = self._scope["headers"]
        if not pattern.flags & re.IGNORECASE and (names := self._scope.get("header_names")):
            headers = zip(names, (value for _, value in headers), strict=True)
        return ((name.decode("latin-1"), value) for name, value in headers)

    def finish(self, call: Call) -> None:
        self._sweeper.remove(call)
        if not call.request.done:
            call.close()

    async def _close_on_disconnect(self, call: Call) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        call.cancel("the client disconnected")

    # The reply.

    async def reply(
        self, status: int, headers: Headers, parts: Sequence[bytes | memoryview]
    ) -> None:
        size = sum(map(len, parts))
        headers.append((b"content-length", b"%d" % size))
        send = self.send
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if size <= _LARGEST_JOINED or not self.core.settings.sends_views:
            return await send({"type": "http.response.body", "body": b"".join(parts)})
        for part in parts[:-1]:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": parts[-1]})

    async def reply_json(self, document: object) -> None:
        await self.reply(200, [JSON], [b"" if document is None else orjson.dumps(document)])

    async def fail(self, error: InferenceError, status: int = 0) -> None:
        await self.reply(status or status_of(error), [JSON], [error_json(error)])


@lru_cache(256)
def size_in(header: bytes, value: bytes | None) -> int | None:
    if value is None:
        return None
    if not value.isdigit() or len(value) > 19:
        text = shown(value.decode("latin-1"))
        raise invalid(f"the header {header.decode()} must be a number of bytes, not {text}")
    return int(value)


def status_of(error: InferenceError) -> int:
    return 413 if isinstance(error, TooLarge) else _STATUS.get(error.code, 400)


def error_json(error: InferenceError) -> bytes:
    return json.dumps({"error": text_of(error)}, separators=(",", ":")).encode()


def _too_large(most: int) -> TooLarge:
    return TooLarge(
        f"the request's body exceeds the maximum allowed value of {most} bytes;"
        " raise --http-max-input-size"
    )
