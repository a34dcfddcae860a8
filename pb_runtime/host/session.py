"""The host's side of the protocol with one stub. No I/O: datagrams come in and go out as bytes.

Rules:
- Whatever a stub sends is copied, then checked. Nonsense raises, and ends that stub.
- A message is decoded before its doorbell's releases are applied, and acted on
  after them: a block that the stub passes on and lets go of has one holder again.
- `end` gives every open request and call its outcome, and takes back every loan.

    stub says    the host
    DONE         delivers the responses, and frees the batch's place
    RESPONSES    delivers them
    DROPPED      fails the request
    ALLOCATE     answers with BUFFERS
    ORDER        does too, with none unless the arena can spare them
    INFER        submits the request, and forwards its RESPONSES
    CANCEL       cancels that call
    CONSUMED     opens that call's window
    CALL         serves it, and sends a REPLY if one is wanted
    REPLY        completes its own CALL
    SYNC         answers with WAKE
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic_ns
from typing import Any, Protocol

from pb_runtime import tensors
from pb_runtime.arena.arena import Arena
from pb_runtime.arena.block import Block
from pb_runtime.errors import InferenceError, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.bls import BlsCalls
from pb_runtime.host.messenger import Messenger, Send
from pb_runtime.request import Request
from pb_runtime.wire import buffers, codec, doorbell
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import Doorbell, WireError

Reply = Callable[[Any], None]

_DOORBELL_SIZE = Doorbell.size
# Responses after a pause. An outbox holds fewer, so these cannot all have been on their way.
_MOST_OVERRUN = 4096


class Owner(Protocol):
    """What a session needs from the model that its stub runs."""

    model_name: str

    def batch_done(self, batch: Batch) -> None: ...

    def infer(self, request: Request) -> None:
        """Submit a BLS request, or raise InferenceError."""

    def serve(self, method: str, arguments: dict[str, Any], reply: Reply) -> None:
        """Call `reply`, now or later, with a result or an InferenceError."""


class Session:
    def __init__(self, arena: Arena, send: Send, owner: Owner, main: Session | None = None) -> None:
        """`main` is the stub's own session, when this one is with a child that it forked."""
        self.arena = arena
        self.owner = owner
        self.bls = BlsCalls(self)
        self.running: dict[int, Batch] = {}  # by the token of the first request
        self.open: dict[int, tuple[Request, Batch]] = {}
        self._main = main or self
        self.messenger = Messenger(arena, send)
        self._calls: dict[int, Future[Any]] = {}
        self._last_token = 0

    # Sending.

    def execute(self, requests: list[Request]) -> Batch:
        """Send a batch, or raise ArenaFull and leave the requests as they were."""
        records = []
        size = 0
        for request in requests:
            if not request.started_ns or request.token not in self.open:  # unless rescheduled
                request.token = self._last_token = self._last_token + 1
            request.offset = size
            records.append(record := codec.encode_request(request, self.messenger.lend))
            size += len(record)
        now = monotonic_ns()
        block = self.messenger.send_batch(b"".join(records))

        # The rest is done while the stub works. Its answer has to wait for the lock.
        batch = self.running[requests[0].token] = Batch(self, requests, block)
        for request in requests:
            if request.token in self.open:
                batch.previous.append(self.open[request.token][1].block)
            self.open[request.token] = (request, batch)
            request.holder = batch
            request.started_ns = now
            if request.paused or request.cancelled:
                batch.write_flags(request)
        return batch

    def call(self, method: str, arguments: dict[str, Any]) -> Future[Any]:
        """The future's result is the stub's answer or an InferenceError."""
        token = self._last_token = self._last_token + 1
        self.messenger.send(doorbell.CALL, token, doorbell.pack_call(method, arguments))
        future = self._calls[token] = Future()
        return future

    def send_response(self, response: Response) -> bool:
        message = codec.encode_response(response, self.messenger.lend)
        return self.messenger.answer(doorbell.RESPONSES, response.token, message)

    def _reply(self, token: int, result: Any) -> None:
        if token:
            self.messenger.answer(doorbell.REPLY, token, doorbell.pack_reply(result))

    # Receiving.

    def receive(self, datagram: bytes) -> bool:
        """Handle one doorbell, and say whether the stub may have sent more without waiting."""
        kind, size, handle, token, value = Doorbell.unpack_from(datagram)
        messenger = self.messenger
        message = messenger.read(handle, size) if handle else b""
        if kind == doorbell.DONE or kind == doorbell.RESPONSES:
            responses = codec.decode_responses(message, messenger.ledger.resolve)
            if len(datagram) > _DOORBELL_SIZE:
                messenger.apply_releases(datagram)
            for response in responses:
                entry = self.open.get(response.token)
                if entry is None:
                    raise WireError(f"request {response.token} is not open")
                if response.last:
                    del self.open[response.token]
                entry[0].respond(response)
            if kind == doorbell.RESPONSES:
                if responses and entry is not None and entry[0].paused:
                    _count_overrun(entry[0], len(responses))
                return True
            batch = self.running.pop(token, None)
            if batch is None:
                raise WireError(f"batch {token} is not running")
            batch.running = False
            batch.compute_ns = value
            self.owner.batch_done(batch)
        elif kind == doorbell.INFER:
            (request,) = codec.decode_requests(message, messenger.ledger.resolve, Request)
            messenger.apply_releases(datagram)
            self.bls.start(request, self._parent_of(request))
        else:
            messenger.apply_releases(datagram)
            self._control(kind, token, value, message)
        return False

    def _parent_of(self, call: Request) -> Batch | None:
        main, token = self._main, call.parent_token
        batch = main.open[token][1] if token in main.open else main.running.get(token)
        if batch is None and main is not self and len(main.running) == 1:
            # A child knows only the batch that it was forked in, but a pool serves later ones.
            (only,) = main.running.values()
            return None if only.requests[0].is_decoupled else only
        return batch

    def _control(self, kind: int, token: int, value: int, message: bytes) -> None:
        if kind == doorbell.ALLOCATE:
            self._allocate(token, buffers.decode_wanted(message))
        elif kind == doorbell.ORDER:
            wanted = buffers.decode_wanted(message)
            self._allocate(token, wanted if self.arena.can_spare(sum(n for n, _ in wanted)) else [])
        elif kind == doorbell.CALL:
            self.owner.serve(*doorbell.unpack_call(message), partial(self._reply, token))
        elif kind == doorbell.REPLY:
            result = doorbell.unpack_reply(message)
            self._calls.pop(token).set_result(result)
        elif kind == doorbell.SYNC:
            self.messenger.ring(doorbell.WAKE)
        elif kind == doorbell.CONSUMED:
            self.bls.consumed(token, value)
        elif kind == doorbell.CANCEL:
            self.bls.cancel(token)
        elif kind == doorbell.DROPPED:
            self._dropped(token)
        elif kind != doorbell.RELEASE:
            raise WireError(f"no doorbell is of kind {kind}")

    def _allocate(self, token: int, wanted: list[buffers.Wanted]) -> None:
        if len(self.running) == 1:
            next(iter(self.running.values())).drop_inputs()
        builder = buffers.BuffersBuilder()
        try:
            for size, memory in wanted:
                builder.add(tensors.allocate(self.arena, size, memory))
        except InferenceError as error:
            builder.fail(restate(error))
        self.messenger.answer(doorbell.BUFFERS, token, builder.complete(self.messenger.lent.append))

    def _dropped(self, token: int) -> None:
        if token not in self.open:
            return
        request, _ = self.open.pop(token)
        if request.cancelled:
            return request.fail_cancelled()
        request.fail(
            InferenceError(
                f"model '{self.owner.model_name}' dropped a request's response sender without"
                " sending TRITONSERVER_RESPONSE_COMPLETE_FINAL, so no more responses can come"
            )
        )

    # Ending.

    def lent(self) -> list[Block]:
        """Every block that the stub may still read or write."""
        return [*self.messenger.ledger.blocks(), *(batch.block for _, batch in self.open.values())]

    def end(self, error: InferenceError) -> list[Request]:
        """The stub has exited: fail what it had received, and return what it had not."""
        self.messenger.close()
        self.bls.abandon()
        open_requests, self.open = self.open, {}
        self.running.clear()
        undelivered = []
        for request, batch in open_requests.values():
            if request.holder is batch and not batch.previous and not batch.was_received(request):
                request.holder, request.started_ns = None, 0
                undelivered.append(request)
            else:
                request.fail(restate(error))
        while self._calls:
            self._calls.popitem()[1].set_result(restate(error))
        return undelivered


def _count_overrun(request: Request, responses: int) -> None:
    request.overrun += responses
    if request.overrun > _MOST_OVERRUN:
        raise WireError(f"it goes on answering request {request.token}, which is paused")
