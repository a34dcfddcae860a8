"""The plan of an `infer` request, from its JSON head.

A small head goes through two caches. The first knows it by its bytes, which repeat where tensors
are binary. The second knows it without its id and values, and that part repeats in JSON too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import orjson

from pb_runtime.server.core import Core
from pb_runtime.server.http import documents
from pb_runtime.server.http.documents import Document, member, objects, picked
from pb_runtime.server.http.long_values import Packed
from pb_runtime.server.http.outline import LongArray, LongObject, LongString, load, text_in
from pb_runtime.server.parameters import Gathered
from pb_runtime.server.plan import (
    CACHED_PLANS,
    LONGEST_CACHED,
    TENSOR_PARAMETERS,
    Input,
    Output,
    RequestPlan,
    brief,
    check_layout,
    make_output,
    make_plan,
    place_of,
    sized_input,
    switch,
    whole,
)
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import MANY, at_once, pause
from pb_runtime.server.values import listed_input
from pb_runtime.snapshots import ModelInfo
from pb_runtime.wire.tensor import MAX_RANK

_OF_A_REQUEST = frozenset({"id", "parameters", "inputs", "outputs"})
_OF_A_TENSOR = frozenset({"name", "datatype", "shape", "parameters", "data"})


# A plan, how many bytes must follow its head, and this request's own inputs and id.
Parsed = tuple[RequestPlan, int, Sequence[Input], str]


async def parse_head(core: Core, model: str, version: int, head: bytes) -> Parsed:
    read = partial(_plan, model, partial(core.model, model, version), False)
    plan, binary_size = await documents.read(head, core.settings.max_json_depth, read)
    return plan, binary_size, plan.inputs, plan.request_id


def parse_small(model: str, head: bytes, most_depth: int) -> Parsed:
    document = documents.parse(head, most_depth)
    # orjson writes neither NaN nor Infinity, and nothing that is nested very deeply.
    is_writable = b"NaN" not in head and b"Infinity" not in head and most_depth < 250
    if not (is_writable and _is_well_formed(document)):
        plan, binary_size = at_once(_plan(model, None, False, document))
        return plan, binary_size, plan.inputs, plan.request_id
    request_id, listed = document.pop("id", ""), []
    for entry in document["inputs"]:
        listed.append(values := entry.get("data"))
        if values is not None:
            entry["data"] = ()
    layout = orjson.dumps(document)
    plan, binary_size = (_lay_out if len(layout) > LONGEST_CACHED else _laid_out)(model, layout)
    inputs = []
    for spec, values in zip(plan.inputs, listed, strict=True):
        inputs.append(
            spec if values is None else listed_input(spec.name, spec.dtype, spec.shape, values)
        )
    return plan, binary_size, inputs, request_id


parse_cached = lru_cache(CACHED_PLANS)(parse_small)


def _is_well_formed(document: Document) -> bool:
    """Whether its id and values are where they belong, and can be taken out."""
    if type(entries := document.get("inputs")) is not list:
        return False
    for entry in entries:
        if type(entry) is not dict or ("data" in entry and type(entry["data"]) is not list):
            return False
    return type(document.get("id", "")) is str


def _lay_out(model: str, layout: bytes) -> tuple[RequestPlan, int]:
    return at_once(_plan(model, None, True, orjson.loads(layout)))


_laid_out = lru_cache(CACHED_PLANS)(_lay_out)


async def _plan(
    model: str, find: Callable[[], ModelInfo] | None, lacks_values: bool, document: Any
) -> tuple[RequestPlan, int]:
    """An ordinary value is used as it is, which spares a small request the coroutines.

    A long request may name millions of tensors. Those that its model must refuse are not kept.
    """
    if is_long := type(document) is not dict:
        document = await picked(_OF_A_REQUEST, document)
    parameters, written = member(document, "parameters", dict, {}), ""
    if type(parameters) is not dict:
        parameters, written = await _gather(parameters)
    binary = switch(parameters, "binary_data_output")
    inputs: list[Input] = []
    binary_size = 0
    entries = member(document, "inputs", list)
    for part in (entries,) if type(entries) is list else entries.parts:
        for entry in objects("inputs", await load(part) if is_long else part):
            if is_long:
                await pause()
            inputs.append(spec := await _input(model, entry, lacks_values))
            if spec.data is None and spec.place is None:
                binary_size += spec.nbytes
        if (
            find
            and is_long
            and len(inputs) > MANY
            and 0 < (most := len(find().inputs)) < len(inputs)
        ):
            raise invalid(
                f"expected {most} inputs but got {len(inputs)} inputs or more for model '{model}'"
            )
    outputs: dict[str, Output] = {}
    entries = member(document, "outputs", list, ())
    for part in entries.parts if type(entries) is LongArray else (entries,):
        for entry in objects("outputs", await load(part) if is_long else part):
            if is_long:
                await pause()
                entry = await _shortened(entry)
            output = make_output(entry.get("name"), member(entry, "parameters", dict, {}), binary)
            outputs[output.name] = output
        if find and len(outputs) > MANY and 0 < len(find().outputs) < len(outputs):
            break
    request_id = member(document, "id", str, "")
    return make_plan(inputs, [*outputs.values()], parameters, request_id, written), binary_size


async def _gather(parameters: LongObject) -> tuple[dict[str, Any], str]:
    gathered = Gathered()
    for part in parameters.parts:
        fields = await load(part)
        await gathered.add(
            {k: await text_in(v) if type(v) is LongString else v for k, v in fields.items()}
        )
    written = await gathered.text()
    return gathered.fields, written


async def _shortened(entry: Any) -> Any:
    """An input or an output, with no more of its members and parameters than are read."""
    entry = await picked(_OF_A_TENSOR, entry)
    if type(parameters := entry.get("parameters")) is LongObject:
        entry["parameters"] = await picked(TENSOR_PARAMETERS, parameters)
    return entry


async def _input(model: str, entry: Any, lacks_values: bool) -> Input:
    if type(entry) is not dict:
        entry = await _shortened(entry)
    name, dtype, shape, rank = entry.get("name"), entry.get("datatype"), entry.get("shape"), 0
    if type(shape) is LongArray:
        shape, rank = await _first_dimensions(shape)
    shape = check_layout(name, dtype, shape, rank)
    parameters = member(entry, "parameters", dict, {})
    place = place_of(name, parameters)
    if ("data" in entry) + ("binary_data_size" in parameters) + (place is not None) != 1:
        raise invalid(
            "Input must set only one of the following fields: 'data', 'binary_data_size' in"
            f" 'parameters', 'shared_memory_region' in 'parameters'. But '{brief(name)}' does not"
        )
    if "data" not in entry:
        nbytes = place.nbytes if place else whole(parameters, "binary_data_size")
        return sized_input(model, name, dtype, shape, nbytes, place)
    if lacks_values:
        return Input(name, dtype, shape, 0, b"")
    if type(values := member(entry, "data", list)) is list:
        return listed_input(name, dtype, shape, values)
    packed = Packed(name, dtype)
    return packed.as_input(shape, await packed.add(values))


async def _first_dimensions(shape: LongArray) -> tuple[list[Any], int]:
    first: list[Any] = []
    rank = 0
    for part in shape.parts:
        dimensions = await load(part)
        first += dimensions[: MAX_RANK + 1 - len(first)]
        rank += len(dimensions)
    return first, rank
