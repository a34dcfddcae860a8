"""The generate extension: inputs and outputs as the members of one flat JSON object."""

from __future__ import annotations

import asyncio
import json
import math
from functools import partial

import orjson

from pb_runtime.errors import InferenceError, MissingInput, restate
from pb_runtime.server.http.characters import Characters
from pb_runtime.server.http.documents import Document
from pb_runtime.server.http.exchange import JSON, HttpExchange, error_json, status_of
from pb_runtime.server.http.generate_plans import plan_for, plan_of_small
from pb_runtime.server.http.replies import Omitted, filled, mark, values_of
from pb_runtime.server.inference import Inference, at_hand, fetch, make_request
from pb_runtime.server.plan import parse_version
from pb_runtime.server.refusals import expected, shown
from pb_runtime.server.steps import MANY, SMALL, SMALL_COPY, joined, pause
from pb_runtime.wire.codec import Response
from pb_runtime.wire.tensor import WireTensor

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
    text, omitted = _encode(inference, answers[0], Characters(is_last=True))
    if omitted:
        size = sum(tensor.nbytes for tensor, _ in omitted)
        text = await exchange.unless_gone(size, filled(text, omitted))
    await exchange.reply(200, [JSON], [text])


async def generate_stream(exchange: HttpExchange, model: str, version: str) -> None:
    """The status is that of the first response. Each error, the first too, is an event."""
    inference = await _start(exchange, model, version)
    call, send, wait = inference.call, exchange.requester.send, exchange.core.engine.wait_async
    try:
        await wait(call)
        response = await inference.take()
        status = 200
        if response.error is not None:
            status = status_of(response.error)
            exchange.core.count_refusal(response.error)
        headers = list(_EVENT_STREAM)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        characters = Characters()
        while True:
            events = [await _events(inference, response, characters)]
            size = len(events[0])
            while call.ready and len(events) < _MOST_EVENTS_AT_ONCE and size < _MOST_BYTES_AT_ONCE:
                response = await inference.take()
                events.append(await _events(inference, response, characters))
                size += len(events[-1])
            more = not response.last
            if size > SMALL_COPY:
                await exchange.send_slices(events, more)
            else:
                body = b"".join(events)
                await send({"type": "http.response.body", "body": body, "more_body": more})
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
    if (document := exchange.small_document()) is not None:
        plan, model, keys = plan_of_small(core, name, version, document)
    else:
        plan, model, keys = await exchange.interpret(partial(plan_for, core, name, version))
    tensors: list[WireTensor] = []
    for spec in plan.inputs:
        if len(tensors) > MANY:
            await pause()
        tensors.append(at_hand(spec) or await fetch(core, spec))
    number = parse_version(version) if version else -1
    request = make_request(plan, name, number, tensors, plan.request_id)
    del tensors  # the request is their one owner
    request.is_decoupled = True
    try:
        return exchange.start(plan, request)
    except MissingInput as error:
        # A misspelt input is a parameter by now, so the refusal does not show it.
        hint = f" The model's inputs are {list(model.inputs)}"
        if keys:
            hint += f", so {shown(list(keys))} were taken as parameters"
        raise restate(error, f"{error.message}{hint}.") from None


async def _events(inference: Inference, response: Response, characters: Characters) -> bytes:
    """Nothing for an empty response, and one more event if the stream ends inside a character."""
    event = await _event(inference, response, characters)
    if not response.last or not (unfinished := characters.unfinished()):
        return event
    marks = b"data: %b\n\n" % orjson.dumps(_heading(inference) | unfinished)
    return await joined([event, marks] if response.error is None else [marks, event])


async def _event(inference: Inference, response: Response, characters: Characters) -> bytes:
    """JSON escapes line ends, so no text can end an event early."""
    if response.error is not None:
        return b"data: %b\n\n" % error_json(response.error)
    if response.empty:
        return b""
    try:
        characters.is_last = response.last
        text, omitted = _encode(inference, response, characters)
        event = b"data: %b\n\n" % text
        return await filled(event, omitted) if omitted else event
    except Exception as error:  # the status has gone out already
        return b"data: %b\n\n" % error_json(expected(error))


def _heading(inference: Inference) -> Document:
    request = inference.request
    document: Document = {"id": request.request_id} if request.request_id else {}
    document["model_name"] = request.model_name
    document["model_version"] = str(request.model_version)
    return document


def _encode(
    inference: Inference, response: Response, characters: Characters
) -> tuple[bytes, Omitted]:
    document = _heading(inference)
    if response.parameters:
        document |= _PARAMETERS.decode(response.parameters)
    omitted: Omitted = []
    size = 0
    for tensor in response.outputs:
        if (size := size + tensor.nbytes) <= SMALL:
            values = values_of(tensor, characters)
        else:
            values = mark(len(omitted))
            omitted.append((tensor, characters))
        single = math.prod(tensor.shape) == 1
        document[tensor.name] = orjson.Fragment(values[1:-1] if single else values)
    return orjson.dumps(document), omitted
