"""One request in the host, whichever face it came in by: its states, and its way back.

    state     its holder                  next
    NEW       none; it is being routed    PARKED, COPYING, QUEUED, RUNNING
    PARKED    a model that is loading     NEW, once the load has ended
    COPYING   its model                   NEW, once its inputs have come from their GPU
    QUEUED    a scheduler                 RUNNING; NEW on its way there, in a sequence
    RUNNING   a batch, or an ensemble     QUEUED if it is rescheduled; NEW if its stub never saw it
    DONE      none                        nothing

From every state, the last response leads to DONE. That is the request's only final outcome:
whatever follows it is dropped here. The holder is whom a cancellation or a pause goes to.

Each response goes back through these, of which the first two are rare:

    1. `keeper`  stores the outputs that are a sequence's state
    2. `order`   holds it until earlier requests have answered, for `preserve_ordering`
    3. `gate`    is the model, which checks it against the config and counts the outcome
    4. `sink`    is whoever asked: a caller's `Call`, a stub or connected process, or an ensemble
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Final, Protocol

from pb_runtime.errors import Code, InferenceError
from pb_runtime.tracing.trace import Trace, shortened, trace_id_in
from pb_runtime.wire.codec import RequestData, Response

NEW: Final = "NEW"
PARKED: Final = "PARKED"
COPYING: Final = "COPYING"
QUEUED: Final = "QUEUED"
RUNNING: Final = "RUNNING"
DONE: Final = "DONE"

_NEXT = {
    NEW: (PARKED, COPYING, QUEUED, RUNNING),
    PARKED: (NEW,),
    COPYING: (NEW,),
    QUEUED: (RUNNING, NEW),
    RUNNING: (QUEUED, NEW),
}

Sink = Callable[[Response], None]


def discard(response: Response) -> None:
    """The sink of a request that nobody listens to."""


class Holder(Protocol):
    def cancel(self, request: Request) -> None:
        """End `request` now if it has not started, or else ask that it be ended."""

    def throttle(self, request: Request) -> None:
        """Pass on a change of `request.paused`, or of its `reads_in_pause`."""

    def obstacles(self, request: Request) -> list[Collection[Request]]:
        """The ways in which `request` can move on; each needs all of its requests answered."""


class Keeper(Protocol):
    def keep(self, request: Request, response: Response) -> None:
        """Take the state out of `response`, and then pass it to the order, or else deliver it."""


class Order(Protocol):
    def hold(self, request: Request, response: Response) -> None:
        """Call `request.deliver` once it is this response's turn."""


class Gate(Protocol):
    def release(self, request: Request, response: Response) -> None:
        """Check `response`, and change it in place."""


@dataclass(slots=True)
class StepTimes:
    """How long the steps of an ensemble's request have waited and run, in all."""

    queue_ns: int = 0
    compute_ns: int = 0

    def add(self, step: Request, now_ns: int) -> None:
        """Count a step that has just given its last response."""
        own = step.step_times or StepTimes(
            step.started_ns - step.received_ns, now_ns - step.started_ns
        )
        self.queue_ns += own.queue_ns
        self.compute_ns += own.compute_ns


@dataclass(slots=True, eq=False)
class Request(RequestData):
    state: str = NEW
    holder: Holder | None = None

    keeper: Keeper | None = None
    order: Order | None = None
    gate: Gate | None = None
    sink: Sink = discard  # set once, by whoever submits the request

    # From an event loop that may submit more in this turn: has an action run once it is over.
    after_turn: Callable[[Callable[[], None]], None] | None = None

    batch_size: int = 1
    shapes: object = None  # equal for requests that may share a batch
    caller: str = ""  # the model that waits for this request, if one does
    cancelled: bool = False
    cancel_reason: InferenceError | None = None
    paused: bool = False
    reads_in_pause: int = 0
    received_ns: int = 0
    started_ns: int = 0
    batched_with: int = 0  # the size of its batch, once it has started
    trace: Trace | None = None  # if it is sampled
    step_times: StepTimes | None = None  # if it is an ensemble's

    @property
    def done(self) -> bool:
        return self.state is DONE

    @property
    def label(self) -> str:
        """The start of an error message about this request, as Triton's clients know it."""
        return f"[request id: {self.request_id or '<id_unknown>'}] "

    def ids(self) -> dict[str, str]:
        """Those that it has, for the log."""
        ids = {
            "request_id": shortened(self.request_id),
            "trace_id": trace_id_in(self.trace_context),
        }
        return {key: value for key, value in ids.items() if value}

    def follow(self, parent: Trace) -> None:
        """Become a part of that trace."""
        self.trace = parent.child(self)

    # The way out.

    def move_to(self, state: str, holder: Holder | None = None) -> None:
        if self.state is not DONE:
            assert state in _NEXT[self.state], f"a {self.state} request cannot become {state}"
            self.state, self.holder = state, holder

    def cut_loose(self) -> None:
        """Forget the holder, whatever the state, because an interrupt has left it untrustworthy."""
        self.holder = self.keeper = self.order = None

    def cancel(self, reason: InferenceError | None = None) -> None:
        if not self.cancelled:
            self.cancelled, self.cancel_reason = True, reason
            self.paused = False
            if self.holder is not None:
                self.holder.cancel(self)

    def pause(self, paused: bool) -> None:
        """Hold back, or let go, whoever sends this request's responses."""
        if paused != self.paused and not self.cancelled:
            self.paused = paused
            if self.holder is not None:
                self.holder.throttle(self)

    def note_read(self) -> None:
        """Tell the sender of a paused stream that its reader is slow, but has not stopped."""
        if self.paused and self.holder is not None:
            self.reads_in_pause += 1
            self.holder.throttle(self)

    # The way back.

    def respond(self, response: Response) -> None:
        if self.state is DONE:
            return
        if response.last:
            self.state, self.holder = DONE, None
            self.inputs = []  # an input that comes back as an output now has no other holder
        if self.keeper is not None:
            self.keeper.keep(self, response)
        elif self.order is not None:
            self.order.hold(self, response)
        else:
            self.deliver(response)

    def deliver(self, response: Response) -> None:
        if self.trace is not None:
            self.trace.add_tensors("TENSOR_BACKEND_OUTPUT", response.outputs)
        if self.gate is not None:
            self.gate.release(self, response)
        sink = self.sink
        if response.last:
            self.sink = discard  # the sink refers to this request, and a cycle would pin blocks
        sink(response)

    def fail(self, error: InferenceError) -> None:
        self.respond(Response([], error=error))

    def fail_cancelled(self) -> None:
        self.fail(self.cancellation())

    def abort(self, error: InferenceError) -> None:
        """Fail it now, without waiting for a model that is running it to notice."""
        self.cancel(error)
        self.fail(error)

    def cancellation(self) -> InferenceError:
        return self.cancel_reason or InferenceError("the request was cancelled", Code.CANCELLED)
