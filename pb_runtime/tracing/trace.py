"""What happened to one sampled request: at one model, or in the face that it came in by."""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import dataclass, field, replace
from time import monotonic_ns
from typing import NamedTuple, Protocol

from pb_runtime.errors import InferenceError
from pb_runtime.tracing import writer
from pb_runtime.wire.codec import RequestData
from pb_runtime.wire.parameters import encode_parameters
from pb_runtime.wire.tensor import WireTensor

_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-(\S{2})\S*"
).fullmatch
_TRACE_ID = re.compile(r'\{"traceparent":"..-([0-9a-f]{32})').match
_LONGEST_TEXT = 1024
_numbers = itertools.count(1)


class Parent(NamedTuple):
    """A W3C trace context. The ids are hexadecimal."""

    trace_id: str
    span_id: str  # "" for none
    state: str = ""
    is_sampled: bool = True

    @classmethod
    def new(cls) -> Parent:
        return cls(os.urandom(16).hex(), "")

    @classmethod
    def parse(cls, traceparent: str, state: str) -> Parent | None:
        if (found := _TRACEPARENT(traceparent)) is None:
            return None
        return cls(found[1], found[2], state, found[3][1] in "13579bdf")

    def as_context(self) -> str:
        flags = "01" if self.is_sampled else "00"
        return context_of(f"00-{self.trace_id}-{self.span_id}-{flags}", self.state)


def context_of(traceparent: str, state: str) -> str:
    """As a model gets it from `request.trace().get_context()`."""
    return encode_parameters(
        {"traceparent": traceparent} | ({"tracestate": state} if state else {})
    )


def trace_id_in(context: str) -> str:
    return found[1] if (found := _TRACE_ID(context)) else ""


def shortened(text: str) -> str:
    """A user's text, as any log or exporter can take it."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


class Destination(Protocol):
    has_spans: bool  # to which a model can add its own

    def write(self, trace: Trace) -> None:
        """Runs on the writer's thread."""


class Outcome(NamedTuple):
    """Times are on the monotonic clock."""

    received_ns: int
    started_ns: int
    ended_ns: int
    queue_ns: int
    batch_size: int  # 0 if no instance has run it


@dataclass(eq=False, slots=True)
class Trace:
    destination: Destination
    parent: Parent
    has_times: bool = True
    has_tensors: bool = False
    face: str = ""  # HTTP or GRPC, or "" at a model
    number: int = field(default_factory=_numbers.__next__)  # a face shares it with its model
    parent_number: int = 0
    span_id: str = field(default_factory=lambda: os.urandom(8).hex())
    model: str = ""
    version: int = 0
    request_id: str = ""
    error: str = ""
    outcome: Outcome | None = None
    times: list[tuple[str, int]] = field(default_factory=list)
    tensors: list[tuple[str, WireTensor]] = field(default_factory=list)  # each with its activity
    tensor_bytes: int = 0

    def child(self, request: RequestData) -> Trace:
        child = Trace(self.destination, self.as_parent(), self.has_times, self.has_tensors)
        if self.face:
            child.number = self.number
        else:
            child.parent_number = self.number
        child.begin(request)
        return child

    def as_parent(self) -> Parent:
        return self.parent._replace(span_id=self.span_id)

    def begin(self, request: RequestData) -> None:
        if self.destination.has_spans:
            request.trace_context = self.as_parent().as_context()
        self.add_tensors("TENSOR_QUEUE_INPUT", request.inputs)

    def add_tensors(self, activity: str, tensors: list[WireTensor]) -> None:
        """A second holder keeps a block as it is, so nothing is copied here."""
        for tensor in tensors if self.has_tensors else ():
            if writer.has_room(size := self.tensor_bytes + writer.OBJECT_BYTES + tensor.nbytes):
                self.tensors.append((activity, replace(tensor)))
                self.tensor_bytes = size

    def mark(self, name: str, ns: int = 0) -> None:
        self.times.append((name, ns or monotonic_ns()))

    def end_at_model(
        self, request: RequestData, outcome: Outcome, error: InferenceError | None
    ) -> None:
        self.model, self.version, self.outcome = request.model_name, request.model_version, outcome
        self.request_id = shortened(request.request_id)
        self.mark("REQUEST_START", outcome.received_ns)
        self.mark("QUEUE_START", outcome.received_ns)
        if outcome.batch_size:  # tensors go by handle, so input and output take no time
            self.mark("COMPUTE_START", outcome.started_ns)
            self.mark("COMPUTE_INPUT_END", outcome.started_ns)
            self.mark("COMPUTE_OUTPUT_START", outcome.ended_ns)
            self.mark("COMPUTE_END", outcome.ended_ns)
        self.mark("INFER_RESPONSE_COMPLETE", outcome.ended_ns)
        self.mark("REQUEST_END", outcome.ended_ns)
        self.end(error)

    def end(self, error: InferenceError | None) -> None:
        if error is not None:
            self.error = shortened(f"{error.code.value}: {error.message}")
        writer.add(self._write, self.tensor_bytes)

    def _write(self) -> None:
        try:
            self.destination.write(self)
        finally:
            self.tensors.clear()
