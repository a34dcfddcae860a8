"""Calls on an event loop, straight from the completion queue of grpcio's core.

`grpc.aio` takes more CPU for an empty call than Triton takes for a whole request, and
the layer under it takes a third of that. That layer is private, so this is the one file
that imports it, and the `server` extra allows only the releases that it is tested with.
HTTP/2, TLS, compression and limits all remain the core's.

One thread reads the queue. Each operation's tag is what that thread calls with its event;
apart from noting that a call has begun or ended, all that a tag does is pass work to the loop.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Container, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from grpc._cython import cygrpc

from pb_runtime.server.refusals import log

_OFFERS = 64  # calls that the core can hand over before the thread has asked for more
# A call that ends sooner than this is spared the operation that tells of a cancellation.
_SWEEP_SECONDS = 0.05
# After the last call, clients have this long to read what is in their sockets and hang up.
_LINGER_SECONDS = 2.0
# By default the core cancels calls at random once 1,000 wait for an offer, as in any burst.
_BACKLOG = {
    "grpc.server.max_pending_requests": 1_000_000,
    "grpc.server.max_pending_requests_hard_limit": 1_000_000,
}


class Rpc:
    """One call. Whoever serves it must `finish` it, unless that task is cancelled."""

    __slots__ = ("_call", "_has_begun", "_is_watched", "_server", "headers", "message", "method")

    def __init__(self, server: Server, event: Any) -> None:
        self.method: bytes = event.call_details.method
        self.headers: dict[str, Any] = dict(event.invocation_metadata)
        self.message: bytes | None = None  # a unary call's request, if it sent one
        self._server = server
        self._call = event.call
        self._has_begun = self._is_watched = False

    async def read(self) -> bytes | None:
        """None once the client has finished, or gone. One read at a time."""
        return _message_of(await self._perform([cygrpc.ReceiveMessageOperation(0)]))

    async def write(self, message: bytes) -> bool:
        """False if the client has gone. One write at a time."""
        operations = self._begin()
        operations.append(cygrpc.SendMessageOperation(message, 0))
        return bool((await self._perform(operations)).success)

    def finish(self, message: bytes | None, code: int = 0, details: bytes = b"") -> None:
        operations = self._begin()
        if message is not None:
            operations.append(cygrpc.SendMessageOperation(message, 0))
        operations.append(cygrpc.SendStatusFromServerOperation(None, code, details, 0))
        if not self._is_watched:
            self._is_watched = True
            operations.append(cygrpc.ReceiveCloseOnServerOperation(0))
        self._call.start_server_batch(operations, self._end)

    def _end(self, event: Any = None) -> None:
        self._server.unended.discard(self)

    def _begin(self) -> list[Any]:
        has_begun, self._has_begun = self._has_begun, True
        return [] if has_begun else [cygrpc.SendInitialMetadataOperation(None, 0)]

    def _perform(self, operations: list[Any]) -> asyncio.Future[Any]:
        future = self._server.loop.create_future()
        self._call.start_server_batch(operations, partial(self._server.relay, _resolve, future))
        return future

    def _watch(self, task: asyncio.Task[None]) -> None:
        if not self._is_watched:
            self._is_watched = True
            closed = self._perform([cygrpc.ReceiveCloseOnServerOperation(0)])
            closed.add_done_callback(partial(_cancel_if_abandoned, task))


class Server:
    def __init__(
        self,
        serve: Callable[[Rpc], Coroutine[Any, Any, None]],
        unary: Container[bytes],
        options: Mapping[str, int],
    ) -> None:
        """A call to one of the `unary` methods is served once its request has come."""
        self.loop = asyncio.get_running_loop()
        self.unended: set[Rpc] = set()  # from a call's headers until its status has been sent
        self._serve = serve
        self._unary = unary
        self._queue = cygrpc.CompletionQueue()
        self._core = cygrpc.Server(tuple({**_BACKLOG, **options}.items()), False)
        self._core.register_completion_queue(self._queue)
        self._relayed: deque[tuple[Any, ...]] = deque()
        self._is_called = self._is_sweep_due = self._is_shut = False
        self._open: dict[Rpc, asyncio.Task[None]] = {}
        self._unswept: set[Rpc] = set()

    def start(self, where: str, credentials: Any) -> int:
        """Returns the port, or 0 if it cannot listen. `credentials` are grpc's, or None."""
        port: int = self._core.add_http2_port(
            where.encode(), credentials and credentials._credentials
        )
        if port:
            self._core.start()
            for _ in range(_OFFERS):
                self._offer()
            threading.Thread(target=self._read_queue, name="pb-grpc", daemon=True).start()
        return port

    async def stop(self, seconds: float) -> None:
        """Take no new call, and cancel those that are still open after `seconds`."""
        stopped = self.loop.create_future()
        self._core.shutdown(self._queue, partial(self._shut, stopped))
        deadline = self.loop.time() + seconds
        while self.unended and not stopped.done() and self.loop.time() < deadline:
            await asyncio.wait([stopped], timeout=_SWEEP_SECONDS)
        # The core also waits for each idle client to answer its goodbye, which some never do.
        await asyncio.wait([stopped], timeout=min(_LINGER_SECONDS, deadline - self.loop.time()))
        self._core.cancel_all_calls()
        for task in self._open.values():
            self.loop.call_soon(task.cancel)  # once it has begun, so that it cleans up
        await stopped

    # On the thread.

    def relay(self, *job: Any) -> None:
        """Have the loop call a function with arguments. Jobs that pile up share one wake-up."""
        self._relayed.append(job)
        if not self._is_called:
            self._is_called = True
            with suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(self._run_relayed)

    def _read_queue(self) -> None:
        while not self._is_shut:
            try:
                event = self._queue.poll()  # it copies each message, so memory can run out
                event.tag(event)
            except Exception as error:
                log.exception("internal error while reading a gRPC call", error)
            event = None  # or an idle server would keep its last call

    def _offer(self) -> None:
        with suppress(ValueError):  # it is shutting down
            self._core.request_call(self._queue, self._queue, self._take_in)

    def _take_in(self, event: Any) -> None:
        self._offer()
        if event.success:
            self.unended.add(rpc := Rpc(self, event))
            if rpc.method in self._unary:
                arrived = partial(self.relay, self._open_call, rpc)
                event.call.start_server_batch([cygrpc.ReceiveMessageOperation(0)], arrived)
            else:
                self.relay(self._open_call, rpc, None)

    def _shut(self, stopped: asyncio.Future[Any], event: Any) -> None:
        self._is_shut = True
        self.relay(_resolve, stopped, None)

    # On the loop.

    def _run_relayed(self) -> None:
        self._is_called = False
        for _ in range(len(self._relayed)):
            function, *arguments = self._relayed.popleft()
            function(*arguments)

    def _open_call(self, rpc: Rpc, arrival: Any) -> None:
        rpc.message = arrival and _message_of(arrival)
        self._open[rpc] = self.loop.create_task(self._run(rpc))
        self._unswept.add(rpc)
        if not self._is_sweep_due:
            self._is_sweep_due = True
            self.loop.call_later(_SWEEP_SECONDS, self._sweep)

    async def _run(self, rpc: Rpc) -> None:
        try:
            await self._serve(rpc)
        except BaseException:
            rpc._end()
            raise
        finally:
            del self._open[rpc]
            self._unswept.discard(rpc)
            rpc._call = None  # the core stops only once every call is freed

    def _sweep(self) -> None:
        self._is_sweep_due = False
        while self._unswept:
            rpc = self._unswept.pop()
            rpc._watch(self._open[rpc])


def _message_of(event: Any) -> bytes | None:
    message: bytes | None = event.batch_operations[0].message()
    return message


def _resolve(future: asyncio.Future[Any], event: Any) -> None:
    if not future.done():
        future.set_result(event)


def _cancel_if_abandoned(task: asyncio.Task[None], closed: asyncio.Future[Any]) -> None:
    if closed.result().batch_operations[0].cancelled():
        task.cancel()
