"""For unit tests that call a model's `execute` themselves. Triton has no such module."""

from __future__ import annotations

from triton_python_backend_utils._recording import Recording
from triton_python_backend_utils._request import InferenceRequest
from triton_python_backend_utils._response import InferenceResponse

__all__ = ["sent_responses"]


def sent_responses(request: InferenceRequest, timeout: float = 10) -> list[InferenceResponse]:
    """What a model has sent through the response sender of a request that the test built.

    It waits for the FINAL flag, which a model's thread may send after `execute` has returned,
    and raises TimeoutError if that takes more than `timeout` seconds.
    """
    recording = request._require_way_back("sent_responses")
    if not isinstance(recording, Recording):
        raise TypeError("sent_responses() is for requests that a test has built")
    if not recording.finished.wait(timeout):
        raise TimeoutError(
            f"the model sent {len(recording.responses)} response(s), but no"
            f" TRITONSERVER_RESPONSE_COMPLETE_FINAL within {timeout:g} s"
        )
    return list(recording.responses)
