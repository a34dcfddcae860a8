"""One inference, from a plan and its tensors to responses that are ready to encode."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from pb_runtime.errors import Code, InferenceError, NeedsStream, restate
from pb_runtime.request import Request
from pb_runtime.server.classification import classify
from pb_runtime.server.core import Core
from pb_runtime.server.labels import labels_of
from pb_runtime.server.plan import Input, RequestPlan
from pb_runtime.server.refusals import invalid, shown
from pb_runtime.server.regions import Region
from pb_runtime.server.values import check_strings
from pb_runtime.tensors import from_bytes
from pb_runtime.wire.codec import Response
from pb_runtime.wire.parameters import encode_parameters
from pb_runtime.wire.tensor import WireTensor

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-\S{2,}")


async def fetch(core: Core, spec: Input) -> WireTensor:
    """The tensor of an input that the request's head holds, or that lies in a region."""
    if spec.place is not None:
        region = core.regions.find(spec.place, spec.name)
        return region.read(core.engine.arena, spec, spec.place.offset)
    assert spec.data is not None
    return from_bytes(core.engine.arena, spec.name, spec.dtype, spec.shape, spec.data)


def add_trace_context(request: Request, parent: str, state: str) -> None:
    """As the W3C says, a malformed `traceparent` is ignored."""
    if _TRACEPARENT.fullmatch(parent):
        context = {"traceparent": parent} | ({"tracestate": state} if state else {})
        request.trace_context = encode_parameters(context)


def forwarded(
    plan: RequestPlan, pattern: re.Pattern[str], headers: Iterable[tuple[str, bytes]]
) -> str:
    """The model's parameters. A header wins, since a gateway may vouch for it."""
    parameters = json.loads(plan.parameters or "{}")
    for name, value in headers:
        if pattern.search(name):
            try:
                parameters[name] = value.decode()
            except UnicodeDecodeError:
                raise invalid(
                    f"the header {name} becomes a parameter, so it must be UTF-8: {shown(value)}"
                ) from None
    return encode_parameters(parameters)


async def make_request(
    plan: RequestPlan, model: str, version: int, tensors: list[WireTensor]
) -> Request:
    for tensor in tensors:
        if tensor.dtype == "BYTES":
            check_strings(tensor)
    request = Request(model, tensors, plan.output_names, 0, 0, version, plan.timeout, plan.flags)
    request.request_id = plan.request_id
    request.correlation_id = plan.correlation_id
    request.priority = plan.priority
    request.parameters = plan.parameters
    return request


class Inference:
    """Wait for `call`, then `take`, until a response is the last; or else close `call`."""

    __slots__ = ("_core", "_model", "_regions", "call", "plan", "request")

    def __init__(self, core: Core, plan: RequestPlan, request: Request, face: str) -> None:
        self.plan = plan
        self.request = request
        if core.settings.no_sequences:
            _refuse_sequences(core, request)
        if plan.reworked:
            self._core = core
            self._model = core.model(request.model_name, request.model_version)
            self._regions: dict[str, Region] = {
                output.name: core.regions.find(output.place, output.name)
                for output in plan.reworked
                if output.place is not None
            }
        try:
            self.call = core.engine.start(request)
        except NeedsStream as error:
            raise restate(error, _NEEDS_STREAM.format(face, request.model_name)) from None

    async def take(self) -> Response:
        """An output that has a place is in its region by now, and here only to be described."""
        response = self.call.take()
        if self.plan.reworked:
            try:
                response.outputs = [self._rework(tensor) for tensor in response.outputs]
            except InferenceError as error:
                response.outputs, response.error = [], restate(error)
        return response

    def _rework(self, tensor: WireTensor) -> WireTensor:
        output = self.plan.outputs[tensor.name]
        if output.classes:
            labels = labels_of(self._core, self._model, tensor.name)
            return classify(self._model, tensor, output.classes, labels)
        if output.place is not None:
            if tensor.nbytes > output.place.nbytes:
                raise invalid(
                    f"shared memory size specified with the request for output '{tensor.name}'"
                    f" ({output.place.nbytes} bytes) should be at least {tensor.nbytes} bytes"
                    " to hold the results"
                )
            self._regions[tensor.name].write(tensor, output.place.offset)
        return tensor


_NEEDS_STREAM = (
    "{} doesn't support models with decoupled transaction policy: '{}' sends any"
    " number of responses, so use generate_stream or a gRPC stream"
)


def _refuse_sequences(core: Core, request: Request) -> None:
    batching = core.model(request.model_name, request.model_version).config.get("sequence_batching")
    # An iterative sequence that has no id begins and ends within one request.
    if request.correlation_id or (batching is not None and not batching["iterative_sequence"]):
        message = f"sequences are not supported here: {core.settings.no_sequences}"
        raise InferenceError(message, Code.UNSUPPORTED)
