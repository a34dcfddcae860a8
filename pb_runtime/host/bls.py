"""The inference calls that one stub makes: each is an ordinary request whose sink is the stub."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from pb_runtime import tensors
from pb_runtime.errors import InferenceError, restate
from pb_runtime.gpu import driver
from pb_runtime.host.batch import Batch
from pb_runtime.request import Request
from pb_runtime.window import Window
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import MEMORY_ANY, MEMORY_CPU, WireError

if TYPE_CHECKING:
    from pb_runtime.host.session import Session


@dataclass(slots=True)
class _Call:
    request: Request
    parent: Batch | None
    window: Window | None


class BlsCalls:
    """Calls are known by the stub's own tokens."""

    def __init__(self, session: Session) -> None:
        self.blocking: set[Request] = set()
        self._session = session
        self._open: dict[int, _Call] = {}
        self._streams: dict[int, _Call] = {}

    def requests(self) -> list[Request]:
        return [call.request for call in self._open.values()]

    def start(self, request: Request, parent: Batch | None) -> None:
        session, token = self._session, request.token
        if token in self._open:
            raise WireError(f"BLS call {token} is already open")
        call = self._open[token] = _Call(request, parent, None)
        if request.is_decoupled:
            call.window = Window(request, session.arena.limit)
            self._streams[token] = call
        if self._streams:
            self._untangle(call)
        if request.is_blocking:
            self.blocking.add(request)
        request.caller = session.owner.model_name
        request.sink = partial(self._forward, token, call)
        if parent is not None:
            parent.calls.add(request)
            if parent.is_abandoned():
                return request.fail_cancelled()
        try:
            session.owner.infer(request)
        except InferenceError as error:
            prefix = f"Model {request.model_name} - Error when running inference: "
            request.fail(restate(error, prefix + error.message))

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

    def _untangle(self, call: _Call) -> None:
        """Stop throttling calls of one execute() to one model.

        The caller may read the later one first, while the callee is held back on the earlier.
        """
        for other in self._streams.values():
            same_model = other.request.model_name == call.request.model_name
            if other is not call and other.parent is call.parent and same_model:
                for window in (other.window, call.window):
                    if window is not None:
                        window.lift()

    def _prefer(self, request: Request, response: Response) -> None:
        """Move the outputs to where the caller wants them, unless there is no such GPU."""
        arena, device = self._session.arena, request.preferred_device_id
        try:
            if request.preferred_memory == MEMORY_CPU:
                tensors.move_to_cpu(arena, response.outputs)
            elif device < driver.current().count():
                tensors.move_to_device(arena, response.outputs, device)
        except InferenceError as error:
            response.outputs, response.error = [], restate(error)

    def _forward(self, token: int, call: _Call, response: Response) -> None:
        if self._open.get(token) is not call:
            return
        if call.request.preferred_memory != MEMORY_ANY:
            self._prefer(call.request, response)
        response.token = token
        if call.window is not None:
            call.window.add(response)
        if self._session.send_response(response) and not response.last:
            return
        request = call.request
        del self._open[token]
        self._streams.pop(token, None)
        self.blocking.discard(request)
        if call.parent is not None:
            call.parent.calls.discard(request)
        if not response.last:
            request.cancel()
