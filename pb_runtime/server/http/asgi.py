"""Our handlers as an ASGI app, for a server that is someone else's.

ASGI tells of a disconnect only to a task that waits for one. So one timer sweeps the open calls,
and a call gets such a task once it has been open for two sweeps. A quick request pays for none.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache

from pb_runtime.calls import Call
from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.core import Core
from pb_runtime.server.http.body import Message, Receive
from pb_runtime.server.http.exchange import GRACE_SECONDS, Headers, HttpExchange, Serve
from pb_runtime.server.http.heads import Heading
from pb_runtime.server.http.routes import Routes

Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class HttpApp:
    def __init__(self, core: Core, serve: Serve | None = None) -> None:
        """By default it serves the KServe routes."""
        self.core = core
        self._serve = serve or Routes(core).serve

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await _decline(scope, receive, send)
        path, headers = scope["path"], list(scope["headers"])
        root = scope.get("root_path")  # where it is mounted
        if root and path.startswith((f"{root}/v2", f"{root}/metrics")):
            path = path.removeprefix(root)
        heading = Heading(scope["method"], path, dict(headers), headers)
        await self._serve(HttpExchange(self.core, heading, _AsgiRequester(receive, send), None))


class _AsgiRequester:
    takes_views = False

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._has_failed = False

    def receive(self) -> Awaitable[Message]:
        return self._receive()

    async def send(self, message: Message) -> None:
        """Once a send has failed, the reply that would tell of it has nowhere to go."""
        if not self._has_failed:
            try:
                await self._send(message)
            except Exception as error:
                self._has_failed = True
                if isinstance(error, OSError):  # how ASGI says that the client has gone
                    raise InferenceError("the client disconnected", Code.CANCELLED) from None
                raise

    def reply_at_once(self, status: int, headers: Headers, body: bytes) -> bool:
        return False

    def watch(self, call: Call) -> None:
        self._sweeper = _sweeper_of(asyncio.get_running_loop())
        self._sweeper.add(call, self._receive)

    def unwatch(self, call: Call) -> None:
        self._sweeper.remove(call)


class _Sweeper:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._unwatched: dict[Call, Receive] = {}
        self._seen: set[Call] = set()  # at the last sweep
        self._tasks: dict[Call, asyncio.Future[None]] = {}
        self._is_due = False

    def add(self, call: Call, receive: Receive) -> None:
        self._unwatched[call] = receive
        if not self._is_due:
            self._is_due = True
            self._loop.call_later(GRACE_SECONDS, self._sweep)

    def remove(self, call: Call) -> None:
        self._seen.discard(call)
        if self._unwatched.pop(call, None) is None:
            self._tasks.pop(call).cancel()

    def _sweep(self) -> None:
        for call in self._seen:
            watching = _cancel_on_disconnect(call, self._unwatched.pop(call))
            self._tasks[call] = asyncio.ensure_future(watching)
        self._seen = set(self._unwatched)
        self._is_due = bool(self._seen)
        if self._is_due:
            self._loop.call_later(GRACE_SECONDS, self._sweep)


# An app may be served by several loops, as test clients do.
_sweeper_of = lru_cache(8)(_Sweeper)


async def _cancel_on_disconnect(call: Call, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    call.cancel("the client disconnected")


async def _decline(scope: Message, receive: Receive, send: Send) -> None:
    """There is nothing to start or stop, and no WebSocket."""
    if scope["type"] != "lifespan":
        return await send({"type": "websocket.close"})
    for _ in ("startup", "shutdown"):
        await send({"type": f"{(await receive())['type']}.complete"})
