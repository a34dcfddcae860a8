"""The generate extension: inputs and outputs as the members of one flat JSON object."""

from __future__ import annotations

import asyncio
import json
import math
from typing import Any

import orjson

from pb_runtime.errors import InferenceError, MissingInput, restate
from pb_runtime.server.http.characters import Characters
from pb_runtime.server.http.documents import Document, member, values_of
from pb_runtime.server.http.exchange import JSON, HttpExchange, error_json, status_of
from pb_runtime.server.inference import Inference, fetch, make_request
from pb_runtime.server.plan import Input, make_plan, parse_version
from pb_runtime.server.refusals import expected, invalid, shown
from pb_runtime.server.values import listed_input
from pb_runtime.snapshots import ModelInfo
from pb_runtime.wire.codec import Response

_EVENT_STREAM = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or else nginx holds the tokens back
)
_MOST_EVENTS_AT_ONCE = 64
_MOST_BYTES_AT_ONCE = 64 << 10
# A parameter's number passes through as it was written, since orjson has no NaN or long integer.
_PARAMETERS = json.JSONDecoder(
    parse_int=orjson.Fragment, parse_float=orjson.Fragment, parse_constant=orjson.Fragment
)


async def generate(exchange: HttpExchange, model: str, version: str) -> None:
    """A decoupled model may answer too, as long as it does so once."""
    inference = await _start(exchange, model, version)
    answers: list[Response] = []
    try:
        while len(answers) < 2:
            await exchange.core.engine.wait_async(inference.call)
            response = await inference.take()
            if response.error is not None:
                return await exchange.fail(response.error)
            if not response.empty:
                answers.append(response)
            if response.last:
                break
    finally:
        exchange.finish(inference.call)
    if len(answers) != 1:
        raise InferenceError(
            "generate expects model to produce exactly 1 response, use generate stream for model"
            f" that generates various number of responses: '{model}' sent"
            f" {'more' if answers else 'none'}"
        )
    await exchange.reply(200, [JSON], [_encode(inference, answers[0], Characters(), True)])


async def generate_stream(exchange: HttpExchange, model: str, version: str) -> None:
    """The status is that of the first response. Each error, the first too, is an event."""
    inference = await _start(exchange, model, version)
    call, send, wait = inference.call, exchange.send, exchange.core.engine.wait_async
    try:
        await wait(call)
        response = await inference.take()
        status = 200 if response.error is None else status_of(response.error)
        headers = list(_EVENT_STREAM)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        characters = Characters()
        while True:
            events = [_events(inference, response, characters)]
            size = len(events[0])
            while call.ready and len(events) < _MOST_EVENTS_AT_ONCE and size < _MOST_BYTES_AT_ONCE:
                response = await inference.take()
                events.append(_events(inference, response, characters))
                size += len(events[-1])
            body = b"".join(events)
            await send({"type": "http.response.body", "body": body, "more_body": not response.last})
            if response.last:
                return
            # A model that is always ahead must not keep the loop to itself.
            await (asyncio.sleep(0) if call.ready else wait(call))
            response = await inference.take()
    except OSError:
        return  # how some ASGI servers say that the client has gone
    finally:
        exchange.finish(call)


async def _start(exchange: HttpExchange, name: str, version: str) -> Inference:
    core = exchange.core
    document = await exchange.document()
    model = core.model(name, number := parse_version(version))
    declared = model.inputs
    request_id = "" if "id" in declared else member(document, "id", str, "")
    inputs: list[Input] = []
    parameters: Document = {}
    nested = {} if "parameters" in declared else member(document, "parameters", dict, {})
    for key, value in [*document.items(), *nested.items()]:
        if key in declared or (not declared and key not in (*nested, "id", "parameters")):
            inputs.append(_input(model, key, value))
        elif key != "parameters" and value is not None:
            parameters[key] = value
    plan = make_plan(inputs, [], parameters, request_id)
    request = await make_request(plan, name, number, [await fetch(core, spec) for spec in inputs])
    request.is_decoupled = True
    try:
        return exchange.start(plan, request)
    except MissingInput as error:
        # A misspelt input is a parameter by now, so the refusal does not show it.
        hint = f" The model's inputs are {list(declared)}"
        if parameters:
            hint += f", so {shown(list(parameters))} were taken as parameters"
        raise restate(error, f"{error.message}{hint}.") from None


def _input(model: ModelInfo, name: str, value: Any) -> Input:
    """The values go in the last variable dimension, and the other variable ones are 1."""
    if isinstance(value, dict):
        raise invalid(f"input '{name}' must be a value or an array of values, not an object")
    values = value if isinstance(value, list) else [value]
    declared = model.inputs.get(name)
    if declared is None:
        return listed_input(name, _guess_type(values), (len(values),), values)
    if values and isinstance(values[0], list):
        return listed_input(name, declared.dtype, _nested_shape(values, declared.outer), values)
    shape = [1 if dim == -1 else dim for dim in declared.outer]
    if variable := [index for index, dim in enumerate(declared.outer) if dim == -1]:
        shape[variable[-1]] = len(values) // (math.prod(shape) or 1)
    return listed_input(name, declared.dtype, tuple(shape), values)


def _nested_shape(values: Any, declared: tuple[int, ...]) -> tuple[int, ...]:
    shape: list[int] = []
    while isinstance(values, list) and len(shape) < len(declared):
        shape.append(len(values))
        values = values[0] if values else None
    return (1,) * (len(declared) - len(shape)) + tuple(shape)


def _guess_type(values: list[Any]) -> str:
    """For a model that declares no inputs."""
    types = set(map(type, values))
    names = {str: "BYTES", float: "FP64", int: "INT64", bool: "BOOL"}
    return next((name for kind, name in names.items() if kind in types), "FP64")


def _events(inference: Inference, response: Response, characters: Characters) -> bytes:
    """Nothing for an empty response, and one more event if the stream ends inside a character."""
    event = _event(inference, response, characters)
    if not response.last or not (unfinished := characters.unfinished()):
        return event
    marks = b"data: %b\n\n" % orjson.dumps(_heading(inference) | unfinished)
    return event + marks if response.error is None else marks + event


def _event(inference: Inference, response: Response, characters: Characters) -> bytes:
    """JSON escapes line ends, so no text can end an event early."""
    if response.error is not None:
        return b"data: %b\n\n" % error_json(response.error)
    if response.empty:
        return b""
    try:
        return b"data: %b\n\n" % _encode(inference, response, characters, response.last)
    except Exception as error:  # the status has gone out already
        return b"data: %b\n\n" % error_json(expected(error))


def _heading(inference: Inference) -> Document:
    request = inference.request
    document: Document = {"id": request.request_id} if request.request_id else {}
    document["model_name"] = request.model_name
    document["model_version"] = str(request.model_version)
    return document


def _encode(inference: Inference, response: Response, characters: Characters, last: bool) -> bytes:
    document = _heading(inference)
    if response.parameters:
        document |= _PARAMETERS.decode(response.parameters)
    for tensor in response.outputs:
        is_text = tensor.dtype == "BYTES"
        values = characters.values_of(tensor, last) if is_text else values_of(tensor)
        single = math.prod(tensor.shape) == 1
        document[tensor.name] = orjson.Fragment(values[1:-1] if single else values)
    return orjson.dumps(document)
