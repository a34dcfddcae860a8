"""Responses: one, the sender of many, and the iterator over a callee's."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator, Sequence

from pb_runtime.wire.parameters import Parameters, encode_parameters
from triton_python_backend_utils._convert import Integer, integer
from triton_python_backend_utils._errors import TritonError, TritonModelException
from triton_python_backend_utils._host import PendingCall, WayBack
from triton_python_backend_utils._tensor import Tensor

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


def parameters_as_json(parameters: Parameters | str | None) -> str:
    """Also takes what another request's or response's `parameters()` returned."""
    try:
        checked = encode_parameters(
            json.loads(parameters) if isinstance(parameters, str) else parameters
        )
    except (TypeError, ValueError) as error:
        raise TritonModelException(str(error)) from None
    return checked


def check_tensors(tensors: Sequence[Tensor], role: str) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{role} must be in a list: write [tensor]")
    checked = list(tensors)
    for tensor in checked:
        if not isinstance(tensor, Tensor):
            if tensor is None:
                raise TritonModelException(f"{role} should not be empty.")
            raise TypeError(f"{role} must be a pb_utils.Tensor, not {type(tensor).__name__}")
    return checked


class InferenceResponse:
    """The outputs of a request, or its error."""

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        self._outputs = check_tensors(output_tensors, "Output tensor for inference response")
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"error must be a pb_utils.TritonError, not {type(error).__name__}")
        self._error = error
        self._parameters = "" if parameters is None else parameters_as_json(parameters)

    def output_tensors(self) -> list[Tensor]:
        """All of them; `get_output_tensor_by_name` finds one."""
        return list(self._outputs)

    def has_error(self) -> bool:
        """A BLS call fails in this way, and never by raising."""
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """A JSON object."""
        return self._parameters or "{}"


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    """The response's output called `name`, or None."""
    for tensor in inference_response.output_tensors():
        if tensor._name == name:
            return tensor
    return None


class InferenceResponseSender:
    """Answers one request, from any thread, until it has sent the FINAL flag."""

    def __init__(self, exchange: WayBack) -> None:
        self._way_back = exchange

    def send(self, response: InferenceResponse | None = None, flags: Integer = 0) -> None:
        """Send a response, the FINAL flag, or both. Blocks while the reader is far behind."""
        if response is not None and not isinstance(response, InferenceResponse):
            raise TypeError(f"send() takes an InferenceResponse, not {type(response).__name__}")
        if type(flags) is not int and not isinstance(flags, float):
            flags = integer("flags", flags, 0, 1 << 32)
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException("Unable to send response. Unsupported flag provided.")
        if response is None and not flags:
            raise TritonModelException(
                "Inference Response object must be provided when the response flags is set to zero."
            )
        self._way_back.send(response, bool(flags))

    def is_cancelled(self) -> bool:
        """Whether the caller has given up. The FINAL flag is still due."""
        return self._way_back.is_cancelled()


class ResponseIterator:
    """The responses of a decoupled BLS call.

    A new loop goes on where the last one stopped. If that one took the last response, the new
    loop starts again from the first.
    """

    def __init__(self, call: PendingCall) -> None:
        self._call = call
        self._seen: list[InferenceResponse] = []
        self._position = 0
        self._new_loop = False

    def __iter__(self) -> Iterator[InferenceResponse]:
        if not self._seen:
            return _follow(weakref.ref(self), self._call)
        # Only asking for one more response shows whether the last has been taken.
        self._new_loop = True
        return self

    def __next__(self) -> InferenceResponse:
        new_loop, self._new_loop = self._new_loop, False
        if self._position == len(self._seen):
            if (response := self._call.next()) is not None:
                self._seen.append(response)
            elif new_loop:
                self._position = 0
            else:
                raise StopIteration
        self._position += 1
        return self._seen[self._position - 1]

    def cancel(self) -> None:
        """Tell the callee to stop. What it has already sent can still be read."""
        self._call.cancel()


def _follow(owner: weakref.ref[ResponseIterator], call: PendingCall) -> Iterator[InferenceResponse]:
    """Responses are remembered only while someone could iterate over them again."""
    while True:
        iterator = owner()
        response = call.next() if iterator is None else next(iterator, None)
        del iterator
        if response is None:
            return
        yield response
