"""A face's part in a trace: the caller's context, and the times of reading and replying."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from pb_runtime.errors import InferenceError
from pb_runtime.request import Request
from pb_runtime.server.tracer import Tracer
from pb_runtime.tracing.application import API, join_current_span
from pb_runtime.tracing.trace import Parent, Trace, context_of

_READING = {"HTTP": "HTTP_RECV", "GRPC": "GRPC_WAITREAD"}


class Traced:
    """Whoever has one must `end` it, once the reply has gone."""

    def __init__(self, tracer: Tracer, trace: Trace) -> None:
        self._tracer = tracer
        self._trace = trace
        self._error: InferenceError | None = None
        self._is_replying = False

    def reply(self, error: InferenceError | None) -> None:
        """Call it for each response."""
        if not self._is_replying:
            self._is_replying = True
            self._trace.mark(f"{self._trace.face}_SEND_START")
        if error is not None:
            self._error = InferenceError(error.message, error.code)  # with no frames to pin

    def end(self) -> None:
        self.reply(None)
        self._trace.mark(f"{self._trace.face}_SEND_END")
        self._tracer.end(self._trace, self._error)


def trace_request(
    tracer: Tracer | None,
    request: Request,
    face: str,
    headers: Mapping[bytes, bytes],
    since_ns: int,
) -> Traced | None:
    """Give it its caller's context, and a trace if it is sampled. Reading began at `since_ns`."""
    parent = None
    if b"traceparent" in headers:
        texts = [headers.get(key, b"").decode("latin-1") for key in (b"traceparent", b"tracestate")]
        if parent := Parent.parse(*texts):  # as the W3C says, a malformed one is ignored
            request.trace_context = context_of(*texts)
    if tracer is None:
        request.trace = join_current_span(request) if API in sys.modules else None
    elif tracer.is_on and (trace := tracer.sample(request.model_name, face, parent)):
        trace.mark(f"{_READING[face]}_START", since_ns)
        trace.mark(f"{_READING[face]}_END")
        request.follow(trace)
        return Traced(tracer, trace)
    return None
