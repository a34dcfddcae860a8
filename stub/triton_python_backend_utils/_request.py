"""A request: one that `execute` receives, or one that a model builds to call another (BLS)."""

from __future__ import annotations

import enum
import operator
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, SupportsIndex

from pb_runtime.wire import structs
from pb_runtime.wire.codec import RequestData, RequestHead, request_fields
from pb_runtime.wire.parameters import Parameters
from triton_python_backend_utils import _host
from triton_python_backend_utils._convert import Integer, Text, integer, text
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._response import (
    InferenceResponse,
    InferenceResponseSender,
    ResponseIterator,
    check_tensors,
    parameters_as_json,
)
from triton_python_backend_utils._tensor import Tensor

# The defaults. They are known by identity, since 0.0 and an array of zeros need checking.
_NONE, _LATEST = 0, -1
_INT64, _UINT32, _UINT64 = (-1 << 63, 1 << 63), (0, 1 << 32), (0, 1 << 64)
_NO_SUCH_DEVICE = 255  # the largest id that a request can carry


class MemoryType(enum.IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """Where the caller would like a BLS call's outputs."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: Integer = 0) -> None:
        self._type = MemoryType(preferred_memory_type)
        device_id = integer("preferred_device_id", preferred_device_id, *_INT64)
        self._device_id = device_id if 0 <= device_id < _NO_SUCH_DEVICE else _NO_SUCH_DEVICE


class InferenceTrace:
    """Pass `request.trace()` to a BLS request to keep it in the same trace."""

    def __init__(self, context: str = "") -> None:
        self._context = context
        self._token = 0  # by which the host knows the request

    def get_context(self) -> str | None:
        """The W3C trace context as a JSON object, or None if the request came with none."""
        return self._context or None


class InferenceRequest:
    """Inputs for a model. Build one to call another model, or to test your own."""

    _way_back: _host.WayBack | None = None
    _caller: _host.Host | None = None
    _decoded: RequestData | None = None
    _traced_token = 0
    _record: tuple[RequestHead, bytes]

    def __init__(
        self,
        request_id: Text = "",
        correlation_id: SupportsIndex | Text = 0,
        inputs: Sequence[Tensor] | None = None,
        requested_output_names: Iterable[Text] | None = None,
        model_name: Text | None = None,
        model_version: Integer = -1,
        flags: Integer = 0,
        timeout: Integer = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        """`timeout` is in microseconds, and applies in the callee's queue."""
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs inputs, requested_output_names and model_name")
        if type(request_id) is not str or type(model_name) is not str:
            request_id, model_name = text("request_id", request_id), text("model_name", model_name)
        about = f"for request with id '{request_id}' and model name '{model_name}'"
        self._inputs = check_tensors(inputs, f"Input tensor {about}")
        outputs = _check_names(requested_output_names, about)
        self._caller = _host.current()  # it may be run by a thread with no code of the model's
        self._decoded = data = RequestData(model_name, [], outputs)
        data.request_id = request_id
        if not (correlation_id is flags is timeout is _NONE and model_version is _LATEST):
            data.correlation_id = _check_correlation_id(correlation_id)
            data.model_version = integer("model_version", model_version, *_INT64)
            data.flags = integer("flags", flags, *_UINT32)
            data.timeout = integer("timeout", timeout, *_UINT64)
        if parameters is not None:
            data.parameters = parameters_as_json(parameters)
        if trace is not None:
            data.trace_context, self._traced_token = trace._context, trace._token
        if preferred_memory is not None:
            on_cpu = preferred_memory._type is MemoryType.TRITONSERVER_MEMORY_CPU
            data.preferred_memory = structs.MEMORY_CPU if on_cpu else structs.MEMORY_GPU
            data.preferred_device_id = preferred_memory._device_id

    @staticmethod
    def _received(
        head: RequestHead, record: bytes, inputs: list[Tensor], way_back: _host.WayBack
    ) -> InferenceRequest:
        self = object.__new__(InferenceRequest)
        self._inputs = inputs
        self._way_back = way_back
        self._record = (head, record)
        return self

    @property
    def _data(self) -> RequestData:
        """Most models ask for nothing but the inputs, so the rest is decoded on demand."""
        if self._decoded is None:
            self._decoded = request_fields(RequestData, *self._record)
        return self._decoded

    def __getstate__(self) -> dict[str, Any]:
        """A request may be pickled for a child process, which has a host of its own."""
        return vars(self) | {"_caller": None}

    def inputs(self) -> list[Tensor]:
        """All of them; `get_input_tensor_by_name` finds one."""
        return list(self._inputs)

    def request_id(self) -> str:
        """What the caller named this request, or an empty string."""
        return self._data.request_id

    def correlation_id(self) -> int | str:
        """The sequence's id, or 0."""
        return self._data.correlation_id

    def flags(self) -> int:
        """TRITONSERVER_REQUEST_FLAG_SEQUENCE_START and _END, as bits."""
        return self._data.flags

    def set_flags(self, flags: Integer) -> None:
        self._data.flags = integer("flags", flags, *_UINT32)

    def timeout(self) -> int:
        """Microseconds, or 0."""
        return self._data.timeout

    def parameters(self) -> str:
        """A JSON object."""
        return self._data.parameters or "{}"

    def trace(self) -> InferenceTrace:
        trace = InferenceTrace(self._data.trace_context)
        trace._token = getattr(self._way_back, "token", self._traced_token)
        return trace

    def requested_output_names(self) -> set[str]:
        """Every declared output, unless the caller chose some."""
        return set(self._data.outputs)

    def get_response_sender(self) -> InferenceResponseSender:
        """The way to send this request any number of responses, from any thread."""
        way_back = self._require_way_back("get_response_sender")
        way_back.has_sender = True
        return InferenceResponseSender(way_back)

    def is_cancelled(self) -> bool:
        """Whether the caller has given up. Costs no round trip."""
        return self._way_back is not None and self._way_back.is_cancelled()

    def set_release_flags(self, flags: Integer) -> None:
        """With TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, the request comes to `execute` again."""
        way_back = self._require_way_back("set_release_flags")
        way_back.release_flags = integer("flags", flags, *_INT64)

    def exec(self, decoupled: bool = False) -> Any:
        """Run the request. Returns its response, or with `decoupled` an iterator over them.

        A failure is not raised: it is a response whose `has_error()` is true.
        """
        call = (self._caller or _host.current()).infer(self, decoupled, blocking=True)
        call.wait()
        return _outcome(call, decoupled)

    def async_exec(self, decoupled: bool = False) -> Coroutine[Any, Any, Any]:
        """As `exec`, without blocking the event loop.

        As in Triton, the call starts at once, so calls that are awaited in turn still overlap.
        """
        call = (self._caller or _host.current()).infer(self, decoupled, blocking=False)
        return _outcome_async(call, decoupled)

    def _require_way_back(self, method: str) -> _host.WayBack:
        if self._way_back is None:
            # Two threads may ask at once, and must get the same one.
            vars(self).setdefault("_way_back", _host.current().way_back(method))
        assert self._way_back is not None
        return self._way_back


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    """The request's input called `name`, or None."""
    for tensor in inference_request.inputs():
        if tensor._name == name:
            return tensor
    return None


def _outcome(
    call: _host.PendingCall, decoupled: bool
) -> InferenceResponse | ResponseIterator | None:
    return ResponseIterator(call) if decoupled else call.next()


async def _outcome_async(call: _host.PendingCall, decoupled: bool) -> Any:
    await call.wait_async()
    return _outcome(call, decoupled)


def _check_names(names: Iterable[Text], about: str) -> tuple[str, ...]:
    if type(names) is not list and isinstance(names, Text):
        raise TypeError("requested_output_names must be a list of strings")
    checked = []
    for name in names:
        checked.append(name if type(name) is str else text("a requested output's name", name))
        if not name:
            raise TritonModelException(f"Requested output name {about} should not be empty.")
    return tuple(checked)


def _check_correlation_id(value: Any) -> int | str:
    if isinstance(value, Text):
        return text("correlation_id", value)
    if not hasattr(value, "__index__"):
        raise TritonModelException("Correlation ID must be integer or string")
    return integer("correlation_id", operator.index(value), *_UINT64)
