"""One HTTP request and its reply, be it on a connection of ours or in an ASGI server."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import lru_cache, partial
from time import monotonic_ns
from typing import Any, Protocol, TypeVar

import orjson

from pb_runtime.calls import Call
from pb_runtime.errors import Code, InferenceError
from pb_runtime.request import DONE, Request
from pb_runtime.server.core import Core
from pb_runtime.server.http import documents
from pb_runtime.server.http.body import Body, Message
from pb_runtime.server.http.heads import Heading
from pb_runtime.server.inference import Inference, forwarded
from pb_runtime.server.plan import RequestPlan, brief
from pb_runtime.server.refusals import TooLarge, invalid, shown, text_of
from pb_runtime.server.steps import SMALL, pause
from pb_runtime.server.traced import Traced, trace_request

T = TypeVar("T")
Serve = Callable[["HttpExchange"], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")
# A request is cancelled no sooner than this after its client has gone, so a quick one still runs.
GRACE_SECONDS = 0.025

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


class Requester(Protocol):
    """The client's side of an exchange. `receive` and `send` carry ASGI's messages."""

    takes_views: bool  # ASGI promises `bytes` to servers and middleware

    def receive(self) -> Awaitable[Message]: ...

    def send(self, message: Message) -> Awaitable[None]: ...

    def reply_at_once(self, status: int, headers: Headers, body: bytes) -> bool:
        """Send a whole small reply if that takes no waiting, and say whether it did."""

    def watch(self, call: Call) -> None:
        """Cancel `call` if the client disconnects before `unwatch`."""

    def unwatch(self, call: Call) -> None: ...


class HttpExchange:
    __slots__ = ("_came_ns", "body", "core", "headers", "heading", "requester", "traced")

    def __init__(
        self, core: Core, heading: Heading, requester: Requester, whole_body: bytes | None
    ) -> None:
        """With `whole_body`, it has come, needs no decoding, and is within the limit."""
        self.core = core
        self.heading = heading
        self.headers = heading.headers
        self.requester = requester
        self.body = Body(core, requester.receive, whole_body)
        self.traced: Traced | None = None
        self._came_ns = monotonic_ns()

    # The request.

    def open_body(self, binary_from: int | None = None) -> Awaitable[int]:
        """As `Body.open`. A caller that finds `body.size` set can do without."""
        size = size_in(b"content-length", self.headers.get(b"content-length"))
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        return self.body.open(size, encoding, binary_from)

    async def document(self, *keys: str) -> documents.Document:
        """The body as a JSON object, of which the caller reads only these members."""
        return await self.interpret(partial(documents.picked, keys))

    def small_document(self) -> documents.Document | None:
        """The body as a JSON object, if it is small and has come. That spares it the coroutines."""
        if not 0 < (size := self.body.size) <= SMALL:
            return None
        self.body.admit_json(size)
        return documents.parse(self.body.take(size) or b"", self.core.settings.max_json_depth)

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
        while (await self.requester.receive())["type"] != "http.disconnect":
            pass

    # The inference.

    def start(self, plan: RequestPlan, request: Request) -> Inference:
        """From now until `finish`, a disconnect cancels the request."""
        self.traced = trace_request(self.core.tracer, request, "HTTP", self.headers, self._came_ns)
        if pattern := self.core.settings.http.forward:
            request.parameters = forwarded(plan, pattern, self._named_headers(pattern))
        inference = Inference(self.core, plan, request, "HTTP end point", self.traced)
        self.requester.watch(inference.call)
        return inference

    def _named_headers(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
        """A pattern that minds case sees each name as it was sent. Any other sees lower case."""
        for name, value in self.heading.as_sent:
            yield (name.lower() if pattern.flags & re.IGNORECASE else name).decode("latin-1"), value

    def finish(self, call: Call) -> None:
        self.requester.unwatch(call)
        if call.request.state is not DONE:
            call.close()

    # The reply.

    async def reply(
        self, status: int, headers: Headers, parts: Sequence[bytes | memoryview]
    ) -> None:
        size, requester = sum(map(len, parts)), self.requester
        if size <= _LARGEST_JOINED and requester.reply_at_once(status, headers, b"".join(parts)):
            return
        headers.append((b"content-length", b"%d" % size))
        send = requester.send
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if size <= _LARGEST_JOINED:
            return await send({"type": "http.response.body", "body": b"".join(parts)})
        if not requester.takes_views:
            return await self.send_slices(parts, False)
        for part in parts[:-1]:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": parts[-1]})

    async def send_slices(self, parts: Sequence[bytes | memoryview], more: bool) -> None:
        """For a server that copies what it is given, as each does to frame a stream."""
        send = self.requester.send
        for view in [memoryview(part) for part in parts]:
            for at in range(0, len(view), _LARGEST_SLICE):
                await pause()
                body = bytes(view[at : at + _LARGEST_SLICE])
                await send({"type": "http.response.body", "body": body, "more_body": True})
        if not more:
            await send({"type": "http.response.body", "body": b""})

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
