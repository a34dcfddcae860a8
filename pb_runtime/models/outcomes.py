import logging

from pb_runtime.errors import InferenceError
from pb_runtime.request import Request

logs_requests = logging.getLogger("pb_runtime.requests").isEnabledFor


def note_outcome(request: Request, error: InferenceError | None, now_ns: int) -> None:
    return None
