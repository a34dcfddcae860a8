"""One connection to a host, from its greeting to its end: the calls and questions that are open.

However it ends, each of them gets an error, and the arrays that it has given out stay valid.
An exception that cuts the protocol short, such as Ctrl-C, ends it too.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection
from pathlib import Path
from time import monotonic, monotonic_ns
from typing import Any

from pb_runtime.arena.block import Block
from pb_runtime.connections.channel import ClientChannel, Letter
from pb_runtime.connections.greeting import Welcome
from pb_runtime.errors import Code, InferenceError, no_room, restate
from pb_runtime.loop.reactor import Reactor, Waiter
from pb_runtime.request import RUNNING, Request
from pb_runtime.tracing.trace import Outcome
from pb_runtime.window import Window
from pb_runtime.wire import buffers, codec, doorbell
from pb_runtime.wire.codec import Response
from pb_runtime.wire.loans import Loans
from pb_runtime.wire.structs import CALLERS_OWN, WireError
from pb_runtime.wire.tensor import WireTensor

# So that the host can tell a slow reader from one that has stopped.
_REPORT_SECONDS = 0.05


class Question(Waiter):
    __slots__ = ("answer",)

    def settle(self, answer: Any) -> None:
        if not self.ready:
            self.answer = answer
            self.set()


class Uplink:
    """Its methods run under the reactor's lock, unless they say otherwise."""

    def __init__(self, reactor: Reactor, path: Path, welcome: Welcome) -> None:
        self.arena_limit = welcome.arena_limit
        self.error: InferenceError | None = None  # why it has ended
        self.tokens = itertools.count(1)
        self._loans = loans = Loans()
        self.releases = weakref.ref(loans.releases)  # by which its own blocks are known
        self._reactor = reactor
        self._path = path
        self._tether = welcome.tether
        # Each block refers to this deque. At exit, the tether is left for the kernel to close.
        weakref.finalize(loans.releases, welcome.tether.close).atexit = False
        # With the blocks of `empty` that each has sent, by their handles.
        self._requests: dict[int, tuple[Request, dict[int, Block]]] = {}
        self._questions: dict[int, Question] = {}
        self._channel = ClientChannel(reactor, welcome, loans, self, self._file, self._lose_host)
        self.outbox_capacity = self._channel.outbox.capacity
        reactor.chores.add(self._channel.flush_releases)

    def post(self, letter: Letter) -> None:
        if self.error is None:
            try:
                self._channel.post(letter)
            except BaseException:
                self.interrupted()
                raise

    def expect(self, token: int) -> Question:
        """What the host will answer to `token`."""
        question = Question()
        if self.error is None:
            self._questions[token] = question
        else:
            question.settle(self.error)
        return question

    def encode(self, request: Request) -> bytes:
        """Needs no lock. Raises InferenceError if an input lies in an earlier host's arena."""
        request.token = next(self.tokens)
        return codec.encode_request(request, self._lend)

    def submit(self, request: Request, letter: Letter) -> None:
        if self.error is not None:
            raise restate(self.error, model=request.model_name)
        own = {
            tensor.data.handle: tensor.data
            for tensor in request.inputs
            if type(tensor.data) is Block and tensor.data.may_alias
        }
        self._requests[request.token] = request, own
        request.received_ns = monotonic_ns()
        request.move_to(RUNNING, self)
        letter.pins.append(request.inputs)
        request.inputs = []
        self.post(letter)

    def leave(self, error: InferenceError) -> None:
        """End it, but first give back what can be: the rest must wait for the last array."""
        if self.error is None:
            self._channel.flush_releases()
        self.end(error)

    def end(self, error: InferenceError) -> None:
        if self.error is None:
            self.error = error
            self._reactor.chores.discard(self._channel.flush_releases)
            self._channel.close()
            del self._loans
        while self._requests:
            request, _ = self._requests.popitem()[1]
            self._deliver(request, Response([], error=restate(error, model=request.model_name)))
        while self._questions:
            self._questions.popitem()[1].settle(error)

    def disown(self) -> None:
        """In a forked child, whose arrays are copies: this connection is the parent's."""
        self._channel.close_descriptor()
        self._tether.close()

    # The holder of its requests.

    def cancel(self, request: Request) -> None:
        self.post(Letter(doorbell.CANCEL, request.token, b"", []))

    def throttle(self, request: Request) -> None:
        """The host keeps the window, and `Receipts` tells it what has been read."""

    def obstacles(self, request: Request) -> list[Collection[Request]]:
        return [()]

    # For the channel.

    def stopped_reading(self) -> None:
        self._fail("the host has stopped reading")

    def talked_nonsense(self, error: WireError) -> None:
        self._fail(str(error))

    def interrupted(self) -> None:
        self._fail("an interrupt, such as Ctrl-C, landed in the middle of a message")

    def _lose_host(self) -> None:
        self._fail("the host has exited, or has dropped this process")

    def _fail(self, why: str) -> None:
        message = f"the connection to {self._path} was lost: {why}. The next call connects again"
        self.end(InferenceError(message, Code.UNAVAILABLE))

    def _lend(self, tensor: WireTensor) -> int:
        assert isinstance(tensor.data, Block)
        if tensor.data.returns is not self.releases():
            message = f"the connection to {self._path} was lost while the inputs were being copied"
            raise InferenceError(message, Code.UNAVAILABLE)
        return CALLERS_OWN if tensor.data.may_alias else 0

    def _file(self, kind: int, token: int, message: bytes) -> None:
        if kind == doorbell.RESPONSES:
            return self._file_response(token, message)
        answer: Any
        if not message:
            answer = no_room()
        elif kind == doorbell.BUFFERS:
            answer = buffers.decode_buffers(message, self._loans.resolve)
        else:
            answer = doorbell.unpack_reply(message)
        if (question := self._questions.pop(token, None)) is not None:
            question.settle(answer)

    def _file_response(self, token: int, message: bytes) -> None:
        if message:
            (response,) = codec.decode_responses(message, self._loans.resolve)
        else:
            response = Response([], error=no_room())
        # Once a response has found no room, the call is over, though more may be on their way.
        if (found := self._requests.get(token)) is None:
            return
        request, own = found
        for tensor in response.outputs if own else ():
            if type(tensor.data) is Block:
                tensor.data = own.get(tensor.data.handle, tensor.data)
        self._deliver(request, response)
        if response.last:
            self._requests.pop(token, None)

    def _deliver(self, request: Request, response: Response) -> None:
        if response.last and request.trace is not None:  # the steps in between are the host's
            began = request.received_ns
            outcome = Outcome(began, began, monotonic_ns(), 0, 0)
            request.trace.end_at_model(request, outcome, response.error)
        request.respond(response)


class Receipts(Window):
    """In place of a stream's window: it tells the host, in steps, how much has been read."""

    def __init__(self, request: Request, uplink: Uplink) -> None:
        super().__init__(request, uplink.arena_limit)
        self._uplink = uplink
        self._taken = self._taken_bytes = 0
        self._report_due = 0.0

    def add(self, response: Response) -> None:
        self._sizes.append(sum(tensor.nbytes for tensor in response.outputs))
        self._sizes[-1] += len(response.parameters)

    def take(self, count: int = 1) -> None:
        if not self._sizes or self._request.done:
            return
        self._taken += 1
        self._taken_bytes += self._sizes.popleft()
        if doorbell.is_worth_reporting(self._taken, self._taken_bytes) or (
            monotonic() > self._report_due
        ):
            self._uplink.post(Letter(doorbell.CONSUMED, self._request.token, b"", [], self._taken))
            self._taken = self._taken_bytes = 0
            self._report_due = monotonic() + _REPORT_SECONDS
