"""A model's calls to other models. Every failure comes back as a response, never as a raise."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pb_runtime.arena.block import Block
from pb_runtime.errors import CODES, InferenceError, no_room, restate
from pb_runtime.wire import codec, doorbell
from pb_runtime.wire.codec import RequestData, Response
from pb_stub import outgoing
from pb_stub.execution import Execution
from pb_stub.link import Link
from pb_stub.open_request import OpenRequest
from triton_python_backend_utils import InferenceRequest, InferenceResponse, Tensor, TritonError


class BlsCall:
    """One call. If it is dropped before its last response, the callee is cancelled."""

    def __init__(self, link: Link, parent: OpenRequest | None) -> None:
        self.token = next(link.tokens)
        self.lent: set[int] = set()  # the blocks of the model's own arrays among its inputs
        self._link = link
        self._parent = None if parent is None else weakref.ref(parent)
        self._responses: deque[Response] = deque()
        self._complete = False
        self._wake: Callable[[], object] | None = None
        self._taken = self._taken_bytes = 0

    def __del__(self) -> None:
        if not self._complete:
            with suppress(OSError):  # in a forked child
                self.cancel()

    def file(self, response: Response) -> None:
        self._responses.append(response)
        self._complete = response.last
        if wake := self._wake:  # read once, because the loop's thread may clear it meanwhile
            with suppress(RuntimeError):  # the loop is closed
                wake()

    def wait(self) -> None:
        self._link.wait(self._is_ready, self.token)

    async def wait_async(self) -> None:
        import asyncio

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(arrived.set)
        self._link.keep_reading()
        try:
            if not self._is_ready():
                await arrived.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            self._wake = None

    def next(self) -> InferenceResponse | None:
        if not self._responses:
            self.wait()
            if not self._responses:
                return None
        response = self._responses.popleft()
        if not self._complete:
            self._report(response)
        return self._to_model(response)

    def cancel(self) -> None:
        if not self._complete:
            self._link.ring(doorbell.CANCEL, self.token)

    def _is_ready(self) -> bool:
        return self._complete or bool(self._responses)

    def _report(self, response: Response) -> None:
        self._taken += 1
        self._taken_bytes += sum(tensor.nbytes for tensor in response.outputs)
        if doorbell.is_worth_reporting(self._taken, self._taken_bytes):
            self._link.post(doorbell.CONSUMED, b"", self.token, self._taken)
            self._taken = self._taken_bytes = 0

    def _to_model(self, response: Response) -> InferenceResponse:
        tensors = []
        for received in response.outputs:
            tensors.append(Tensor._received(received))
            if type(received.data) is Block and received.data.handle in self.lent:
                tensors[-1]._keep()  # the model is free to write to its array again
            elif received.shared:  # it may be the caller's caller's array, passed through
                outgoing.note_owner(received)
                if self._parent and (parent := self._parent()):
                    parent.borrowed.append(weakref.ref(tensors[-1]))
        result = InferenceResponse(tensors)
        result._parameters = response.parameters
        if response.error is not None:
            result._error = TritonError(response.error.message, CODES.index(response.error.code))
            result._error._cause = response.error
        return result


class OpenCalls:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._open: dict[int, weakref.ref[BlsCall]] = {}
        link.handlers[doorbell.RESPONSES] = self._file

    def start(
        self,
        request: InferenceRequest,
        decoupled: bool,
        blocking: bool,
        stalls_loop: bool,
        execution: Execution | None,
    ) -> BlsCall:
        link, parent = self._link, execution.parent_of_calls() if execution else None
        call = BlsCall(link, parent)
        given = request._data  # the model may run one request from several threads
        data = RequestData(
            given.model_name, [], given.outputs, call.token, parent.token if parent else 0,
            given.model_version, given.timeout, given.flags, bool(decoupled), stalls_loop,
            given.preferred_memory, given.preferred_device_id, 0, given.request_id,
            given.correlation_id, given.parameters, given.trace_context,
        )  # fmt: skip
        if request._traced_token:
            data.trace_context = f"{request._traced_token}{data.trace_context}"
        self._open[call.token] = weakref.ref(call)
        try:
            unplaced: outgoing.Unplaced = []
            lent = call.lent if blocking and not decoupled else None
            holds = execution.waits_for_this_thread if execution and lent is not None else None
            data.inputs = outgoing.stage(link, request._inputs, unplaced, lent, holds)
            if unplaced:
                outgoing.place(link, unplaced)
            message = codec.encode_request(data, outgoing.own_if_lent)
            link.post(doorbell.INFER, message, 0, threading.get_ident(), data.inputs)
        except InferenceError as error:
            del self._open[call.token]
            call.file(Response([], error=restate(error)))
        return call

    def _file(self, message: bytes | None, token: int, handle: int) -> None:
        if message:
            (response,) = codec.decode_responses(message, self._link.resolve)
        else:
            response = Response([], error=no_room())
        # Once a response has found no room, the call is over, though more may be on their way.
        reference = self._open.pop(token, None) if response.last else self._open.get(token)
        if reference is not None and (call := reference()) is not None:
            call.file(response)
