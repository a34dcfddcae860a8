"""What is noted of a request that has ended, beyond the counts: its trace, and a verbose line."""

from __future__ import annotations

import logging

from pb_runtime.errors import InferenceError
from pb_runtime.log import get_log
from pb_runtime.request import Request
from pb_runtime.tracing.trace import Outcome, shortened

_log = get_log("pb_runtime.requests")
logs_requests = _log.logger.isEnabledFor


def note_outcome(request: Request, error: InferenceError | None, now_ns: int) -> None:
    if error is None and request.cancelled:  # the model has answered, but nobody was listening
        error = request.cancellation()
    started_ns = request.started_ns or now_ns
    queue_ns, compute_ns = started_ns - request.received_ns, now_ns - started_ns
    if (steps := request.step_times) is not None:
        queue_ns, compute_ns = steps.queue_ns, steps.compute_ns
    if (trace := request.trace) is not None:
        times = request.received_ns, started_ns, now_ns
        trace.end_at_model(request, Outcome(*times, queue_ns, request.batched_with), error)
    if logs_requests(logging.DEBUG):
        _log.add(
            logging.DEBUG,
            "model '%s' version %d: status=%s batch_size=%d queue_ms=%.3f compute_ms=%.3f",
            *(request.model_name, request.model_version, error.code.value if error else "OK"),
            *(request.batched_with or request.batch_size, queue_ns / 1e6, compute_ns / 1e6),
            about={"model": request.model_name, "version": str(request.model_version)}
            | request.ids(),
        )


def note_refusal(request: Request, error: InferenceError) -> None:
    """For one that no model has taken."""
    if not request.received_ns and logs_requests(logging.DEBUG):
        name, message = shortened(request.model_name), shortened(error.message)
        about = {"model": name} | request.ids()
        line = "model '%s': status=%s before its queue: %s"
        _log.add(logging.DEBUG, line, name, error.code.value, message, about=about)
