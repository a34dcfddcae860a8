"""One request on its way through the host, whichever face it came in by.

A request has one *holder* at a time (a queue, a running batch, an ensemble)
and one *sink*, which gets its responses. The last response is the only final
outcome: whatever follows it is dropped here.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from pb_runtime.errors import Code, InferenceError
from pb_runtime.wire.codec import RequestData, Response

Sink = Callable[[Response], None]


def discard(response: Response) -> None:
    """The sink of a request that nobody listens to."""


class Holder(Protocol):
    def cancel(self, request: Request) -> None:
        """End `request` now if it has not started, or else ask that it be ended."""

    def throttle(self, request: Request) -> None:
        """Pass on a change of `request.paused`."""

    def obstacles(self, request: Request) -> list[Collection[Request]]:
        """The ways in which `request` can move on; each needs all of its requests answered."""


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
    sink: Sink = discard
    holder: Holder | None = None
    priority: int = 0
    batch_size: int = 1
    shapes: object = None  # equal for requests that may share a batch
    caller: str = ""  # the model that waits for this request, if one does
    done: bool = False
    cancelled: bool = False
    cancel_reason: InferenceError | None = None
    paused: bool = False
    overrun: int = 0  # responses that have come since it was paused
    received_ns: int = 0
    started_ns: int = 0
    step_times: StepTimes | None = None  # if it is an ensemble's

    def respond(self, response: Response) -> None:
        sink = self.sink
        if response.last:
            self.done = True
            self.sink = discard
            self.holder = None
            self.inputs = []  # an input that comes back as an output now has no other holder
        sink(response)

    def fail(self, error: InferenceError) -> None:
        self.respond(Response([], error=error))

    def fail_cancelled(self) -> None:
        self.fail(self.cancellation())

    def cancellation(self) -> InferenceError:
        return self.cancel_reason or InferenceError("the request was cancelled", Code.CANCELLED)

    def cancel(self, reason: InferenceError | None = None) -> None:
        if not self.cancelled:
            self.cancelled, self.cancel_reason = True, reason
            self.paused = False
            if self.holder is not None:
                self.holder.cancel(self)

    def pause(self, paused: bool) -> None:
        """Hold back, or let go, whoever sends this request's responses."""
        if paused != self.paused and not self.cancelled:
            self.paused, self.overrun = paused, 0
            if self.holder is not None:
                self.holder.throttle(self)

    @property
    def label(self) -> str:
        """The start of an error message about this request, as Triton's clients know it."""
        return f"[request id: {self.request_id or '<id_unknown>'}] "
