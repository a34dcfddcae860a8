"""One inference, from a plan and its tensors to responses that are ready to encode."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial

from pb_runtime.arena.source import BlockSource
from pb_runtime.errors import Code, InferenceError, NeedsStream, restate
from pb_runtime.request import Request
from pb_runtime.server.classification import classify
from pb_runtime.server.core import Core
from pb_runtime.server.labels import labels_of
from pb_runtime.server.plan import Input, RequestPlan
from pb_runtime.server.refusals import invalid, shown
from pb_runtime.server.regions import Region
from pb_runtime.server.steps import MANY, PIECE, SMALL_COPY, copied, pause
from pb_runtime.server.tensors import blank, reserve
from pb_runtime.server.traced import Traced
from pb_runtime.server.values import check_strings
from pb_runtime.tensors import from_bytes, move_to_cpu
from pb_runtime.wire.codec import Response
from pb_runtime.wire.parameters import encode_parameters
from pb_runtime.wire.tensor import INLINE_LIMIT, WireTensor


def at_hand(spec: Input) -> WireTensor | None:
    """The tensor of a small input that the request's head holds. It spares that one a `fetch`."""
    name, dtype, shape, nbytes, data, _ = spec
    if type(data) is bytes and nbytes <= INLINE_LIMIT:
        return WireTensor(name, dtype, shape, nbytes, data)
    return None


async def fetch(core: Core, spec: Input) -> WireTensor:
    """The tensor of an input that the request's head holds, or that lies in a region."""
    name, dtype, shape, nbytes, data, place = spec
    arena = core.engine.arena
    if place is not None:
        region = core.regions.find(place, name)
        if nbytes <= SMALL_COPY:
            return region.read(arena, spec, place.offset)
        return await copied(nbytes, partial(region.read, arena, spec, place.offset))
    assert data is not None
    if isinstance(data, bytes):
        return await copied(nbytes, partial(from_bytes, arena, name, dtype, shape, data))
    return await _from_pieces(arena, spec, data)


async def _from_pieces(arena: BlockSource, spec: Input, pieces: Iterator[bytes]) -> WireTensor:
    if spec.nbytes <= INLINE_LIMIT:
        tensor, room = None, memoryview(bytearray(spec.nbytes))
    else:
        tensor, room = blank(await reserve(arena, spec.nbytes), spec)
    at = 0
    for piece in pieces:
        room[at : at + len(piece)] = piece
        at += len(piece)
        await pause()
    return tensor or WireTensor(spec.name, spec.dtype, spec.shape, spec.nbytes, bytes(room))


def forwarded(
    plan: RequestPlan, pattern: re.Pattern[str], headers: Iterable[tuple[str, bytes]]
) -> str:
    """The model's parameters. A header wins, since a gateway may vouch for it."""
    parameters = {}
    for name, value in headers:
        if pattern.search(name):
            try:
                parameters[name] = value.decode()
            except UnicodeDecodeError:
                raise invalid(
                    f"the header {name} becomes a parameter, so it must be UTF-8: {shown(value)}"
                ) from None
    if not parameters:
        return plan.parameters
    if len(plan.parameters) > PIECE:  # too long to parse here; of two equal keys, the last counts
        return f"{plan.parameters[:-1]},{encode_parameters(parameters)[1:]}"
    return encode_parameters(json.loads(plan.parameters or "{}") | parameters)


async def check_all_strings(tensors: list[WireTensor]) -> None:
    """For the tensors of a plan that `has_strings`."""
    for tensor in tensors:
        if tensor.dtype == "BYTES":
            if len(tensors) > MANY:
                await pause()
            await check_strings(tensor)


def make_request(
    plan: RequestPlan, model: str, version: int, tensors: list[WireTensor], request_id: str
) -> Request:
    request = Request(model, tensors, plan.output_names, 0, 0, version, plan.timeout, plan.flags)
    request.request_id = request_id
    request.correlation_id = plan.correlation_id
    request.priority = plan.priority
    request.parameters = plan.parameters
    return request


class Inference:
    """Wait for `call`, then `take`, until a response is the last; or else close `call`."""

    __slots__ = ("_core", "_face", "_model", "_regions", "call", "plan", "request", "traced")

    def __init__(
        self, core: Core, plan: RequestPlan, request: Request, face: str, traced: Traced | None
    ) -> None:
        self.traced = traced
        self._core = core
        self._face = face
        self.plan = plan
        self.request = request
        if core.settings.no_sequences:
            _refuse_sequences(core, request)
        if plan.reworked:
            self._model = core.model(request.model_name, request.model_version)
            self._regions: dict[str, Region] = {
                output.name: core.regions.find(output.place, output.name)
                for output in plan.reworked
                if output.place is not None
            }
        try:
            self.call = core.engine.start(request, gathers=True)
        except NeedsStream as error:
            raise self._needs_stream(error) from None

    async def take(self) -> Response:
        """An output that has a place is in its region by now, and here only to be described."""
        response = self.call.take()
        if type(response.error) is NeedsStream:  # a connection's refusals come as responses
            response.error = self._needs_stream(response.error)
        try:
            if self.plan.reworked:
                response.outputs = [await self._rework(tensor) for tensor in response.outputs]
            else:
                for tensor in response.outputs:
                    if tensor.nbytes > SMALL_COPY:
                        await self._leave_gpu(tensor)
        except InferenceError as error:
            response.outputs, response.error = [], restate(error)
        if self.traced is not None:
            self.traced.reply(response.error)
        return response

    def _needs_stream(self, error: NeedsStream) -> InferenceError:
        return restate(error, _NEEDS_STREAM.format(self._face, self.request.model_name))

    async def _leave_gpu(self, tensor: WireTensor) -> None:
        """Or else whoever encodes it would make the copy, all in one step."""
        if tensor.nbytes > SMALL_COPY and tensor.slab() is not None:
            await copied(tensor.nbytes, partial(move_to_cpu, self._core.engine.arena, [tensor]))

    async def _rework(self, tensor: WireTensor) -> WireTensor:
        output = self.plan.outputs[tensor.name]
        if output.place is None:
            await self._leave_gpu(tensor)
        if output.classes:
            labels = labels_of(self._core, self._model, tensor.name)
            return await classify(self._model, tensor, output.classes, labels)
        if output.place is not None:
            if tensor.nbytes > output.place.nbytes:
                raise invalid(
                    f"shared memory size specified with the request for output '{tensor.name}'"
                    f" ({output.place.nbytes} bytes) should be at least {tensor.nbytes} bytes"
                    " to hold the results"
                )
            write = self._regions[tensor.name].write
            await copied(tensor.nbytes, partial(write, tensor, output.place.offset))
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
