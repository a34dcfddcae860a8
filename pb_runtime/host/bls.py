"""The inference calls of one stub or connected process. Each is a request whose sink is there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Protocol

from pb_runtime.arena.block import Block
from pb_runtime.errors import InferenceError, restate
from pb_runtime.gpu import driver
from pb_runtime.host.batch import Batch
from pb_runtime.host.messenger import Messenger
from pb_runtime.loop.workers import Line
from pb_runtime.request import Request
from pb_runtime.tensors import any_on_device, move_to_cpu, move_to_device
from pb_runtime.window import Window
from pb_runtime.wire import codec, doorbell
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import CALLERS_OWN, MEMORY_ANY, MEMORY_CPU, WireError
from pb_runtime.wire.tensor import WireTensor


class Submitter(Protocol):
    """Whoever makes the calls."""

    model_name: str  # "" for a connected process

    def infer(self, request: Request) -> None:
        """Submit a BLS request, or raise InferenceError."""


@dataclass(slots=True)
class _OpenCall:
    request: Request
    parent: Batch | None
    thread: int  # the stub's, which made it, or 0
    window: Window | None = None
    moves: Line | None = None  # of its outputs, to the memory that the caller prefers


class BlsCalls:
    """Calls are known by the stub's own tokens."""

    def __init__(self, messenger: Messenger, caller: Submitter) -> None:
        self.blocking: set[Request] = set()
        self._messenger = messenger
        self._caller = caller
        self._open: dict[int, _OpenCall] = {}
        self._streams: dict[int, _OpenCall] = {}

    def requests(self) -> list[Request]:
        return [call.request for call in self._open.values()]

    def start(self, request: Request, parent: Batch | None, thread: int) -> None:
        token = request.token
        if token in self._open:
            raise WireError(f"BLS call {token} is already open")
        call = self._open[token] = _OpenCall(request, parent, thread)
        if request.is_decoupled:
            call.window = Window(request, self._messenger.arena.limit)
            self._streams[token] = call
        if request.preferred_memory != MEMORY_ANY:
            call.moves = Line(self._messenger.offload)
        if self._streams and thread:
            self._untangle(call)
        if request.is_blocking:
            self.blocking.add(request)
        for tensor in request.inputs:
            if tensor.shared == CALLERS_OWN and type(tensor.data) is Block:
                tensor.data.may_alias = True
        request.caller = self._caller.model_name
        request.sink = partial(self._receive, token, call)
        if parent is not None:
            parent.calls.add(request)
            if parent.is_abandoned():
                return request.fail_cancelled()
        try:
            self._caller.infer(request)
        except InferenceError as error:
            request.fail(restate(error))

    def cancel(self, token: int) -> None:
        if token in self._open:
            self._open[token].request.cancel()

    def consumed(self, token: int, count: int) -> None:
        call = self._streams.get(token)
        if call is not None and call.window is not None:
            call.window.take(count)

    def abandon(self) -> None:
        """The caller is gone."""
        for request in self.requests():
            request.cancel()

    def _untangle(self, call: _OpenCall) -> None:
        """Stop pausing the calls to one model that have one reader.

        It may read the later one first, while the callee is held back on the earlier. Each thread
        of a decoupled model reads its own calls, and may be relaying them to a slow client.
        """
        is_plain = call.parent is not None and not call.parent.requests[0].is_decoupled
        for other in self._streams.values():
            same_model = other.request.model_name == call.request.model_name
            same_reader = other.parent is call.parent and (is_plain or other.thread == call.thread)
            if other is not call and same_model and same_reader:
                for window in (other.window, call.window):
                    if window is not None:
                        window.lift()

    def _receive(self, token: int, call: _OpenCall, response: Response) -> None:
        response.token = token
        if call.window is not None and not response.last:
            call.window.add(response)
        if call.moves is None:
            return self._forward(token, call, response, None)
        stays = call.request.preferred_memory == MEMORY_CPU and not any_on_device(response.outputs)
        move = None if stays else partial(self._move, call.request, response.outputs)
        call.moves.add(partial(self._forward, token, call, response), move)

    def _move(self, request: Request, outputs: list[WireTensor]) -> None:
        """On a worker: put the outputs where the caller wants them, if there is such a GPU."""
        arena, device = self._messenger.arena, request.preferred_device_id
        if request.preferred_memory == MEMORY_CPU:
            move_to_cpu(arena, outputs)
        elif device < driver.current().count():
            move_to_device(arena, outputs, device)

    def _forward(
        self, token: int, call: _OpenCall, response: Response, failure: InferenceError | None
    ) -> None:
        if self._open.get(token) is not call:
            return
        if failure is not None:
            response.outputs, response.error = [], failure
        message = codec.encode_response(response, self._messenger.lend)
        self._messenger.send(doorbell.RESPONSES, token, message, self._sent_late)
        if response.last:
            self._close(token, call)

    def _sent_late(self, token: int, room: Block | InferenceError) -> None:
        """A response that finds no room ends its call."""
        if isinstance(room, InferenceError) and (call := self._open.get(token)) is not None:
            self._close(token, call)
            call.request.cancel()

    def _close(self, token: int, call: _OpenCall) -> None:
        del self._open[token]
        self._streams.pop(token, None)
        self.blocking.discard(call.request)
        if call.parent is not None:
            call.parent.calls.discard(call.request)
