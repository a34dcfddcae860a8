"""POST /v2/models/NAME/infer: a JSON head, and then the bytes of the binary tensors."""

from __future__ import annotations

import math
import re
from typing import Any

import orjson

from pb_runtime.server.http import encodings
from pb_runtime.server.http.documents import Document
from pb_runtime.server.http.exchange import JSON, HttpExchange, size_in
from pb_runtime.server.http.infer_plans import parse_cached, parse_head, parse_small
from pb_runtime.server.http.replies import Omitted, Strings, filled, mark, values_of
from pb_runtime.server.inference import Inference, at_hand, check_all_strings, fetch, make_request
from pb_runtime.server.plan import (
    LONGEST_CACHED,
    Input,
    RequestPlan,
    make_plan,
    parse_version,
    sized_input,
)
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import MANY, SMALL, pause
from pb_runtime.server.tensors import held
from pb_runtime.server.uploads import receive
from pb_runtime.server.values import LENGTH
from pb_runtime.snapshots import ModelInfo
from pb_runtime.wire import dtypes
from pb_runtime.wire.codec import Response
from pb_runtime.wire.tensor import INLINE_LIMIT, WireTensor

_HEAD_SIZE = b"inference-header-content-length"
_STRICT = Strings("strict")
# A label that is not UTF-8 does not cost the class its score and index.
_LENIENT = Strings("replace")
_BINARY = (b"content-type", b"application/octet-stream")
# Stock clients write the id first, and it is all that differs from one request to the next.
_LEADING_ID = re.compile(rb'\{"id":"([ !#-\[\]-~]*)",(?=")').match


async def infer(exchange: HttpExchange, model: str, version: str) -> None:
    core, body = exchange.core, exchange.body
    head_size = size_in(_HEAD_SIZE, exchange.headers.get(_HEAD_SIZE))
    size = body.size or await exchange.open_body(head_size)
    number = parse_version(version) if version else -1
    request_id = own_id = ""
    if head_size == 0:
        plan, tensors = await _read_raw(exchange, core.model(model, number), size)
    else:
        head_size = head_size or size
        if head_size > size:
            raise invalid(
                f"inference header size should be in range (0, {size}), got: {head_size};"
                " Inference-Header-Content-Length is larger than the body"
            )
        body.admit_json(head_size)
        head = body.take(head_size) or await body.read(head_size)
        if head_size <= SMALL:
            if found := _LEADING_ID(head):
                request_id, head = found[1].decode(), b"{" + head[found.end() :]
            parse = parse_cached if head_size <= LONGEST_CACHED else parse_small
            plan, binary_size, specs, own_id = parse(model, head, core.settings.max_json_depth)
        else:
            parsed = exchange.unless_gone(head_size, parse_head(core, model, number, head))
            plan, binary_size, specs, own_id = await parsed
            del head, parsed
        if binary_size != size - head_size:
            raise _wrong_size(model, binary_size, size - head_size)
        tensors = []
        for spec in specs:
            if len(tensors) > MANY:
                await pause()
            tensors.append(_take_input(exchange, spec) or await _read_input(exchange, spec))
    if plan.has_strings:
        await check_all_strings(tensors)
    request = make_request(plan, model, number, tensors, own_id or request_id)
    del tensors  # the request is their one owner
    inference = exchange.start(plan, request)
    try:
        await core.engine.wait_async(inference.call)
        response = await inference.take()
        if response.error is not None:
            return await exchange.fail(response.error)
        parts, long = _encode(inference, response)
        if long:
            work = filled(parts[0], long)
            parts[0] = await exchange.unless_gone(sum(each.nbytes for each, _ in long), work)
        headers = [JSON] if len(parts) == 1 else [_BINARY, (_HEAD_SIZE, b"%d" % len(parts[0]))]
        # No other reply is compressed: tritonclient.http.aio accepts gzip on every request,
        # but expands it only here.
        if b"accept-encoding" in exchange.headers:
            accepted = exchange.headers[b"accept-encoding"]
            parts[:] = await encodings.encode(accepted, headers, parts)
        await exchange.reply(200, headers, parts)
    finally:
        exchange.finish(inference.call)


def _take_input(exchange: HttpExchange, spec: Input) -> WireTensor | None:
    """A small one, if all of it has come. That spares it a coroutine."""
    name, dtype, shape, nbytes, data, place = spec
    if data is not None or place is not None:
        return at_hand(spec)
    if nbytes <= INLINE_LIMIT and (data := exchange.body.take(nbytes)) is not None:
        return WireTensor(name, dtype, shape, nbytes, data)
    return None


async def _read_input(exchange: HttpExchange, spec: Input, start: bytes = b"") -> WireTensor:
    """`start` has those of its bytes that do not come from the body."""
    if spec.data is not None or spec.place is not None:
        return await fetch(exchange.core, spec)
    tensor = await receive(exchange.core.engine.arena, exchange.body, spec.nbytes, start)
    tensor.name, tensor.dtype, tensor.shape = spec.name, spec.dtype, spec.shape
    return tensor


def _wrong_size(model: str, declared: int, sent: int) -> Exception:
    phrase = "additional input data" if sent > declared else "size for input data"
    return invalid(
        f"unexpected {phrase} for model '{model}': the inputs' binary_data_size adds up to"
        f" {declared}, but {sent} bytes follow the JSON"
    )


async def _read_raw(
    exchange: HttpExchange, model: ModelInfo, size: int
) -> tuple[RequestPlan, list[WireTensor]]:
    """The raw binary request: the body is the model's one input, and its size gives the shape."""
    inputs = model.inputs
    if len(inputs) != 1:
        raise invalid(
            f"Raw request must only have 1 input (found 1) to be deduced but got {len(inputs)}"
            f" inputs in '{model.name}' model configuration"
        )
    [(name, declared)] = inputs.items()
    shape = (1, *declared.outer[1:]) if model.max_batch_size else declared.outer
    fixed = math.prod(dim for dim in shape if dim != -1)
    if shape.count(-1) > 1 or (declared.dtype == "BYTES" and fixed != 1):
        raise invalid(
            f"The shape of the raw input '{name}' can not be deduced from {list(declared.outer)}:"
            " it may have one variable dimension, or be a single BYTES element"
        )
    if declared.dtype == "BYTES":
        spec = Input(name, "BYTES", (1,) * len(shape), LENGTH.size + size)
        tensor = await _read_input(exchange, spec, LENGTH.pack(size))
    else:
        variable = size // (fixed * dtypes.ITEM_SIZE[declared.dtype] or 1)
        shape = tuple(variable if dim == -1 else dim for dim in shape)
        spec = sized_input(model.name, name, declared.dtype, shape, size)
        tensor = _take_input(exchange, spec) or await _read_input(exchange, spec)
    return make_plan([spec], [], {"binary_data_output": True}), [tensor]


def _encode(inference: Inference, response: Response) -> tuple[list[Any], Omitted]:
    """The JSON head, and then each binary output. And the outputs that the head has gaps for."""
    plan, request = inference.plan, inference.request
    document: Document = {"id": request.request_id} if request.request_id else {}
    document["model_name"] = request.model_name
    document["model_version"] = str(request.model_version)
    if response.parameters:
        document["parameters"] = orjson.Fragment(response.parameters)
    document["outputs"] = entries = []
    parts: list[bytes | memoryview] = [b""]
    long: Omitted = []
    size = 0
    for tensor in response.outputs:
        entry: Document = {"name": tensor.name, "datatype": tensor.dtype, "shape": tensor.shape}
        entries.append(entry)
        output = plan.outputs.get(tensor.name)
        if output and output.place:
            continue
        if output.binary if output else plan.binary_output:
            entry["parameters"] = {"binary_data_size": tensor.nbytes}
            parts.append(held(tensor))
        else:
            strings = _LENIENT if output and output.classes else _STRICT
            if (size := size + tensor.nbytes) <= SMALL:
                entry["data"] = orjson.Fragment(values_of(tensor, strings))
            else:
                entry["data"] = orjson.Fragment(mark(len(long)))
                long.append((tensor, strings))
    parts[0] = orjson.dumps(document)
    return parts, long
