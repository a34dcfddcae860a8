"""The host's side of the protocol with one stub, or with one connected process.

It does no I/O: datagrams come in and go out as bytes.

Rules:
- Whatever a stub sends is copied, then checked. Nonsense raises WireError, which ends
  that stub. No other exception is held against it.
- A message is decoded before its doorbell's releases are applied, and acted on
  after them: a block that the stub passes on and lets go of has one holder again.
- `end` gives every open request and call its outcome, and takes back every loan.

    stub says    the host
    DONE         delivers the responses, and frees the batch's place
    RESPONSES    delivers them
    DROPPED      fails the request
    ALLOCATE     answers with BUFFERS
    INFER        submits the request, and forwards its RESPONSES
    CANCEL       cancels that call
    CONSUMED     opens that call's window
    CALL         serves it, and sends a REPLY if one is wanted
    REPLY        completes its own CALL
    SYNC         answers with WAKE
"""

from __future__ import annotations

import re
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic_ns
from typing import Any, Protocol

from pb_runtime.arena.block import Block
from pb_runtime.errors import InferenceError, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.bls import BlsCalls, Submitter
from pb_runtime.host.messenger import Messenger
from pb_runtime.host.overruns import Overruns
from pb_runtime.request import NEW, RUNNING, Request
from pb_runtime.wire import buffers, codec, doorbell
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import Doorbell, WireError
from pb_runtime.wire.tables import ON_CPU

Reply = Callable[[Any], None]

_DOORBELL_SIZE = Doorbell.size
_TOKEN = re.compile("[0-9]{1,20}").match


class Owner(Submitter, Protocol):
    """What a session needs from the model that its stub runs."""

    def batch_done(self, batch: Batch) -> None: ...

    def serve(self, method: str, arguments: dict[str, Any], reply: Reply) -> None:
        """Call `reply`, now or later, with a result or an InferenceError. Or raise WireError."""


class Session:
    def __init__(self, messenger: Messenger, owner: Owner, main: Session | None = None) -> None:
        """`main` is the stub's own session, when this one is with a child that it forked."""
        self.messenger = messenger
        self.arena = messenger.arena
        self.owner = owner
        self.bls = BlsCalls(messenger, owner)
        self.running: dict[int, Batch] = {}  # by the token of the first request
        self.open: dict[int, tuple[Request, Batch]] = {}
        self.overruns = Overruns(self.arena.limit)
        self._main = main or self
        self._calls: dict[int, Future[Any]] = {}
        self._last_token = 0

    # Sending.

    def execute(self, requests: list[Request]) -> Batch:
        """Send a batch. If the arena has no room for it, its requests fail and it ends unsent."""
        records = []
        size = 0
        for request in requests:
            if not request.started_ns or request.token not in self.open:  # unless rescheduled
                request.token = self._last_token = self._last_token + 1
            request.offset = size
            records.append(record := codec.encode_request(request, self.messenger.lend))
            size += len(record)
        now = monotonic_ns()
        leader = requests[0].token
        block = self.messenger.send(doorbell.EXECUTE, leader, b"".join(records), self._sent_late)

        # The rest is done while the stub works. Its answer has to wait for the lock.
        batch = self.running[leader] = Batch(self, requests, block)
        for request in requests:
            if request.token in self.open:
                batch.previous[request.token] = self.open[request.token][1].block
                self.overruns.forget(request.token)  # a paused one is not rescheduled
            self.open[request.token] = (request, batch)
            request.move_to(RUNNING, batch)
            request.started_ns, request.batched_with = now, batch.size
            if request.paused or request.cancelled:
                batch.write_flags(request)
        return batch

    def call(self, method: str, arguments: dict[str, Any]) -> Future[Any]:
        """The future's result is the stub's answer or an InferenceError."""
        token = self._last_token = self._last_token + 1
        future = self._calls[token] = Future()
        message = doorbell.pack_call(method, arguments)
        self.messenger.send(doorbell.CALL, token, message, self._called_late)
        return future

    def cancel_all(self) -> None:
        for request, batch in list(self.open.values()):
            request.cancel()
            batch.throttle(request)  # also for a request that has lost its holder to a repair

    def throttle(self, request: Request) -> None:
        """The request's flags have changed."""
        if not request.paused:
            self.overruns.forget(request.token)
            self.messenger.ring(doorbell.WAKE, token=request.token)

    def blocking_calls(self) -> set[Request]:
        return self.bls.blocking

    def _sent_late(self, leader: int, room: Block | InferenceError) -> None:
        batch = self.running[leader]
        if isinstance(room, Block):
            batch.block = room
            for request in batch.requests:
                batch.write_flags(request)
            return
        for request in batch.requests:
            if request.token not in batch.previous:  # or the stub still has it open
                del self.open[request.token]
            request.fail(restate(room))
        self.running.pop(leader).running = False
        self.owner.batch_done(batch)

    def _called_late(self, token: int, room: Block | InferenceError) -> None:
        if isinstance(room, InferenceError):
            self._calls.pop(token).set_result(room)

    def reply(self, token: int, result: Any) -> None:
        if token:
            self.messenger.send(doorbell.REPLY, token, doorbell.pack_reply(result))

    # Receiving.

    def receive(self, datagram: bytes) -> bool:
        """Handle one doorbell, and say whether the stub may have sent more without waiting."""
        if len(datagram) < _DOORBELL_SIZE:
            raise WireError(f"{len(datagram)} bytes are no doorbell")
        kind, size, handle, token, value = Doorbell.unpack_from(datagram)
        messenger = self.messenger
        message = messenger.read(handle, size) if handle else b""
        if kind == doorbell.DONE or kind == doorbell.RESPONSES:
            responses = codec.decode_responses(message, messenger.ledger.resolve)
            if len(datagram) > _DOORBELL_SIZE:
                messenger.apply_releases(datagram)
            self._deliver(responses, value if kind == doorbell.RESPONSES else 0)
            if kind == doorbell.RESPONSES:
                return True
            batch = self.running.pop(token, None)
            if batch is None or batch.block is None:
                raise WireError(f"batch {token} is not running")
            batch.running, batch.compute_ns = False, value
            self.owner.batch_done(batch)
        elif kind == doorbell.INFER:
            requests = codec.decode_requests(message, messenger.ledger.resolve, Request)
            if len(requests) != 1:
                raise WireError(f"a BLS call is one request, not {len(requests)}")
            messenger.apply_releases(datagram)
            parent = self._parent_of(requests[0])
            self._join_trace(requests[0], parent)
            self.bls.start(requests[0], parent, thread=value)
        else:
            messenger.apply_releases(datagram)
            self._control(kind, token, value, message)
        return False

    def _deliver(self, responses: list[Response], past_pause: int) -> None:
        for response in responses:
            entry = self.open.get(response.token)
            if entry is None:
                raise WireError(f"request {response.token} is not open")
            request = entry[0]
            if response.last:
                del self.open[response.token]
            if request.paused:
                if response.last:
                    self.overruns.forget(response.token)
                else:
                    self.overruns.count(request, response, past_pause)
            request.respond(response)

    def _join_trace(self, call: Request, parent: Batch | None) -> None:
        """A call that names no request keeps its whole batch waiting, so any traced one will do."""
        candidates = parent.requests if parent else []
        if call.trace_context and (token := _TOKEN(call.trace_context)):
            call.trace_context = call.trace_context[token.end() :]
            named = self._main.open.get(int(token[0]))
            candidates = [named[0]] if named else []
        for request in candidates:
            if request.trace is not None:
                return call.follow(request.trace)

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
        elif kind == doorbell.CALL:
            self.owner.serve(*doorbell.unpack_call(message), partial(self.reply, token))
        elif kind == doorbell.REPLY:
            result = doorbell.unpack_reply(message)
            if token not in self._calls:
                raise WireError(f"call {token} is not open")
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
        at_hand = [self.arena.take(size) if memory == ON_CPU else None for size, memory in wanted]
        blocks = [block for block in at_hand if block is not None]
        if len(blocks) == len(wanted):
            return self._send_buffers(token, blocks)
        del at_hand, blocks  # or they would be in the worker's way
        self.messenger.offload(
            partial(self._allocate_slowly, wanted), partial(self._send_buffers, token)
        )

    def _allocate_slowly(self, wanted: list[buffers.Wanted]) -> list[Block]:
        devices = self.arena.devices
        return [
            self.arena.allocate(size)
            if memory == ON_CPU
            else devices.allocate(size, devices.device_at(memory[1]))
            for size, memory in wanted
        ]

    def _send_buffers(self, token: int, blocks: list[Block] | InferenceError) -> None:
        builder = buffers.BuffersBuilder()
        if isinstance(blocks, InferenceError):
            builder.fail(blocks)
        else:
            for block in blocks:
                builder.add(block)
        self.messenger.send(doorbell.BUFFERS, token, builder.complete(self.messenger.lent.append))

    def _dropped(self, token: int) -> None:
        if token not in self.open:
            return
        request, _ = self.open.pop(token)
        self.overruns.forget(token)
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
        of_batches = (batch.block for _, batch in self.open.values())
        return [*self.messenger.ledger.blocks(), *filter(None, of_batches)]

    def end(self, error: InferenceError) -> list[Request]:
        """The stub has exited: fail what it had received, and return what it had not."""
        self.messenger.close()
        self.bls.abandon()
        open_requests, self.open = self.open, {}
        self.running.clear()
        undelivered = []
        for request, batch in open_requests.values():
            if request.holder is batch and not batch.previous and not batch.was_received(request):
                request.move_to(NEW)
                request.started_ns = 0
                undelivered.append(request)
            else:
                request.fail(restate(error))
        while self._calls:
            self._calls.popitem()[1].set_result(restate(error))
        return undelivered
