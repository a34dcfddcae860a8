"""One HTTP request and its reply, over ASGI."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import lru_cache, partial
from time import monotonic_ns
from typing import Any, TypeVar

import orjson

from pb_runtime.calls import Call
from pb_runtime.errors import Code, InferenceError
from pb_runtime.request import Request
from pb_runtime.server.core import Core
from pb_runtime.server.http import documents
from pb_runtime.server.http.body import Body, Message, Receive
from pb_runtime.server.http.disconnects import sweeper_of
from pb_runtime.server.inference import Inference, forwarded
from pb_runtime.server.plan import RequestPlan, brief
from pb_runtime.server.refusals import TooLarge, invalid, shown, text_of
from pb_runtime.server.steps import pause
from pb_runtime.server.traced import Traced, trace_request

T = TypeVar("T")
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")

_LARGEST_JOINED = 64 * 1024
_LARGEST_SLICE = 1 << 20
_LONGEST_UNWATCHED = 1 << 20  # bytes of JSON
_LONGEST_ERROR = 256 << 10  # characters
_STATUS = {
    Code.INTERNAL: 500,
    Code.NOT_FOUND: 404,
    Code.UNAVAILABLE: 503,
    Code.UNSUPPORTED: 501,
}


class HttpExchange:
    __slots__ = (
        *("_came_ns", "_receive", "_scope", "_sweeper"),
        *("body", "core", "headers", "send", "traced"),
    )

    def __init__(self, core: Core, scope: Message, receive: Receive, send: Send) -> None:
        self.core = core
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.body = Body(core, receive)
        self.send = send
        self.traced: Traced | None = None
        self._came_ns = monotonic_ns()
        self._scope = scope
        self._receive = receive

    # The request.

    def open_body(self, binary_from: int | None = None) -> Awaitable[int]:
        """As `Body.open`."""
        size = size_in(b"content-length", self.headers.get(b"content-length"))
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        return self.body.open(size, encoding, binary_from)

    async def document(self, *keys: str) -> documents.Document:
        """The body as a JSON object, of which the caller reads only these members."""
        return await self.interpret(partial(documents.picked, keys))

    async def interpret(self, reader: Callable[[Any], Awaitable[T]]) -> T:
        """As `documents.read`, for the whole body. An empty one counts as {}."""
        self.body.admit_json(size := await self.open_body())
        text = self.body.take(size) or await self.body.read(size)
        work = documents.read(text or b"{}", self.core.settings.max_json_depth, reader)
        return await self.unless_gone(size, work)

    def unless_gone(self, size: int, work: Awaitable[T]) -> Awaitable[T]:
        """Work on `size` bytes. If that is long, it stops when the client disconnects."""
        return self._watched(work) if size > _LONGEST_UNWATCHED and self.body.has_come else work

    async def _watched(self, work: Awaitable[T]) -> T:
        task, gone = asyncio.ensure_future(work), asyncio.ensure_future(self._disconnect())
        try:
            await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise InferenceError("the client disconnected", Code.CANCELLED)
            return task.result()
        finally:
            task.cancel()
            gone.cancel()
            del task, work  # its error refers to this frame, and that cycle would pin the body

    async def _disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    # The inference.

    def start(self, plan: RequestPlan, request: Request) -> Inference:
        """From now until `finish`, a disconnect cancels the request."""
        self.traced = trace_request(self.core.tracer, request, "HTTP", self.headers, self._came_ns)
        if pattern := self.core.settings.http.forward:
            request.parameters = forwarded(plan, pattern, self._named_headers(pattern))
        inference = Inference(self.core, plan, request, "HTTP end point", self.traced)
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
        await self._disconnect()
        call.cancel("the client disconnected")

    # The reply.

    async def reply(
        self, status: int, headers: Headers, parts: Sequence[bytes | memoryview]
    ) -> None:
        size = sum(map(len, parts))
        headers.append((b"content-length", b"%d" % size))
        send = self.send
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if size <= _LARGEST_JOINED:
            return await send({"type": "http.response.body", "body": b"".join(parts)})
        if not self.core.settings.sends_views:
            return await self.send_slices(parts, False)
        for part in parts[:-1]:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": parts[-1]})

    async def send_slices(self, parts: Sequence[bytes | memoryview], more: bool) -> None:
        """For a server that copies what it is given, as each does to frame a stream."""
        for view in [memoryview(part) for part in parts]:
            for at in range(0, len(view), _LARGEST_SLICE):
                await pause()
                body = bytes(view[at : at + _LARGEST_SLICE])
                await self.send({"type": "http.response.body", "body": body, "more_body": True})
        if not more:
            await self.send({"type": "http.response.body", "body": b""})

    async def reply_json(self, document: object) -> None:
        await self.reply(200, [JSON], [b"" if document is None else orjson.dumps(document)])

    async def fail(self, error: InferenceError, status: int = 0) -> None:
        self.core.count_refusal(error)
        if self.traced is not None:
            self.traced.reply(error)
        await self.reply(status or status_of(error), [JSON], [error_json(error)])

    async def refuse_method(self, allowed: str) -> None:
        error = InferenceError(f"Method Not Allowed: this endpoint takes {allowed}")
        await self.reply(405, [JSON, (b"allow", allowed.encode())], [error_json(error)])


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
    text = brief(text_of(error), _LONGEST_ERROR)
    return json.dumps({"error": text}, separators=(",", ":")).encode()
