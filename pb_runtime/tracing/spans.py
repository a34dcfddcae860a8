"""Traces as OpenTelemetry spans, in Triton's tree: InferRequest > the model > compute.

A span is made once it has ended, but a model needs its id before that, to hang its own spans under
it. So the ids are ours, and the tracer is given them through its id generator.
"""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from opentelemetry import trace as api

from pb_runtime.tracing.trace import Parent, Trace

_SCOPE = "triton-server"


class _GivenIds:
    trace_id = span_id = ""

    def generate_trace_id(self) -> int:
        return int(self.trace_id, 16)

    def generate_span_id(self) -> int:
        return int(self.span_id, 16)

    def is_trace_id_random(self) -> bool:
        return False


class Spans:
    has_spans = True

    def __init__(self, provider: api.TracerProvider) -> None:
        self._ids = _GivenIds()
        tracer: Any = provider.get_tracer(_SCOPE)
        self._tracer = copy.copy(tracer)  # a provider may give the same one to others
        self._tracer.id_generator = self._ids

    def write(self, trace: Trace) -> None:
        if (outcome := trace.outcome) is None:
            return self._add(
                "InferRequest", trace.parent, trace.span_id, trace.times, {}, trace.error
            )
        attributes: dict[str, str | int] = {
            "triton.model_name": trace.model,
            "triton.model_version": trace.version,
            "triton.trace_id": trace.number,
            "triton.trace_parent_id": trace.parent_number,
            "pb.queue_us": outcome.queue_ns // 1000,
        }
        if trace.request_id:
            attributes["triton.request_id"] = trace.request_id
        computing = [each for each in trace.times if each[0].startswith("COMPUTE_")]
        others = [each for each in trace.times if each not in computing]
        if computing:
            batch = {"pb.batch_size": outcome.batch_size}
            self._add("compute", trace.as_parent(), os.urandom(8).hex(), computing, batch, "")
        self._add(trace.model, trace.parent, trace.span_id, others, attributes, trace.error)

    def _add(
        self,
        name: str,
        parent: Parent,
        span_id: str,
        times: Sequence[tuple[str, int]],
        attributes: Mapping[str, str | int],
        error: str,
    ) -> None:
        to_wall = _wall_clock_offset()
        self._ids.trace_id, self._ids.span_id = parent.trace_id, span_id
        context = api.set_span_in_context(_span_of(parent))
        span = self._tracer.start_span(
            name, context, api.SpanKind.SERVER, attributes, start_time=times[0][1] + to_wall
        )
        for event, ns in times:
            span.add_event(event, timestamp=ns + to_wall)
        if error:
            span.set_status(api.StatusCode.ERROR, error)
        span.end(times[-1][1] + to_wall)


def _wall_clock_offset() -> int:
    """The least of a few readings, since another thread may get the GIL in the middle of one."""
    return min(-time.monotonic_ns() + time.time_ns() for _ in range(3))


def _span_of(parent: Parent) -> api.Span:
    if not parent.span_id:
        return api.INVALID_SPAN
    ids = int(parent.trace_id, 16), int(parent.span_id, 16)
    state = _parse_state(parent.state)
    return api.NonRecordingSpan(api.SpanContext(*ids, False, api.TraceFlags(1), state))


@lru_cache(64)
def _parse_state(header: str) -> api.TraceState:
    """The library logs a warning each time that it parses a malformed one."""
    return api.TraceState.from_header([header])
