"""An embedded call as a part of the application's current OpenTelemetry span.

Nothing here imports OpenTelemetry before the application has.
"""

from __future__ import annotations

from functools import lru_cache
from sys import modules
from typing import Any

from pb_runtime.tracing import writer
from pb_runtime.tracing.trace import Destination, Parent, Trace
from pb_runtime.wire.codec import RequestData

API = "opentelemetry.trace"


def join_current_span(request: RequestData) -> Trace | None:
    """Give the request that span's context. Returns its trace, if the span is sampled."""
    api = modules[API]
    if not hasattr(api, "get_current_span"):  # another thread is importing it
        return None
    if not (context := api.get_current_span().get_span_context()).is_valid:
        return None
    ids = f"{context.trace_id:032x}", f"{context.span_id:016x}"
    parent = Parent(*ids, context.trace_state.to_header(), context.trace_flags.sampled)
    request.trace_context = parent.as_context()
    provider = api.get_tracer_provider()
    if not parent.is_sampled or isinstance(provider, api.ProxyTracerProvider):  # none is set
        return None
    writer.start()
    (trace := Trace(_spans_of(provider), parent)).begin(request)
    return trace


@lru_cache(1)
def _spans_of(provider: Any) -> Destination:
    from pb_runtime.tracing.spans import Spans

    return Spans(provider)
