"""The requests of one execute(), while a stub has them.

The batch holds the block with their InferRequestShm structs until execute() has
returned and every request is answered, because both sides use the flags there.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

from pb_runtime.arena.block import Block
from pb_runtime.request import Request
from pb_runtime.wire.structs import (
    CANCELLED_AT,
    PAUSED_AT,
    RECEIVED_AT,
    RELEASE_FLAGS_AT,
    RELEASE_RESCHEDULE,
)


class Runner(Protocol):
    """The session with the stub that runs the batch."""

    def throttle(self, request: Request) -> None: ...

    def blocking_calls(self) -> set[Request]:
        """The BLS calls that keep the stub's event loop standing still."""


class Batch:
    __slots__ = (
        "block",
        "calls",
        "compute_ns",
        "has_dropped_inputs",
        "previous",
        "requests",
        "running",
        "session",
        "size",
    )

    def __init__(self, session: Runner, requests: list[Request], block: Block | None) -> None:
        self.session = session
        self.requests = requests
        self.block = block  # None while the batch waits for room, and if it never found any
        self.running = True
        self.has_dropped_inputs = False
        self.compute_ns = self.size = 0
        for request in requests:
            self.size += request.batch_size
        self.calls: set[Request] = set()  # the BLS calls that this execute() has open
        # A rescheduled request's sender reads its old flags until the new ones reach it.
        self.previous: dict[int, Block | None] = {}

    def was_received(self, request: Request) -> bool:
        return self._flag(request, RECEIVED_AT) != 0

    def drop_inputs(self) -> None:
        """They will not be sent again, so one that the model is done with can hold an output."""
        if not self.has_dropped_inputs and self.was_received(self.requests[-1]):
            self.has_dropped_inputs = True
            for request in self.requests:
                if not request.correlation_id:  # a sequence's request may be rescheduled
                    request.inputs = []

    def wants_reschedule(self, request: Request) -> bool:
        return self._flag(request, RELEASE_FLAGS_AT) == RELEASE_RESCHEDULE

    def write_flags(self, request: Request) -> None:
        if self.block is not None:
            memory, start = self.block.segment.memory, self.block.offset + request.offset
            memory[start + CANCELLED_AT] = request.cancelled
            memory[start + PAUSED_AT] = request.paused and 1 + request.reads_in_pause % 251

    def cancel(self, request: Request) -> None:
        self.throttle(request)
        # A model does not say which request a BLS call is for, so it serves them all.
        if self.is_abandoned():
            for call in list(self.calls):
                call.cancel()

    def is_abandoned(self) -> bool:
        # A sequence batcher's fillers have no size, and nobody to cancel them.
        abandoned = False
        for request in self.requests:
            if request.batch_size and not request.done:
                if not request.cancelled:
                    return False
                abandoned = True
        return abandoned

    def throttle(self, request: Request) -> None:
        self.write_flags(request)
        self.session.throttle(request)

    def obstacles(self, request: Request | None = None) -> list[Collection[Request]]:
        return [self.calls | self.session.blocking_calls() if self.running else ()]

    def _flag(self, request: Request, at: int) -> int:
        block = self.block
        return 0 if block is None else block.segment.memory[block.offset + request.offset + at]
