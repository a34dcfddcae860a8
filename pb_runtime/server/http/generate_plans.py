"""The plan of a `generate` request: members that name an input are inputs, and others are not."""

from __future__ import annotations

import math
from typing import Any

from pb_runtime.server.core import Core
from pb_runtime.server.http.documents import member, picked
from pb_runtime.server.http.long_values import Packed
from pb_runtime.server.http.outline import (
    Long,
    LongArray,
    LongObject,
    LongString,
    load,
    parts_of,
    text_in,
)
from pb_runtime.server.parameters import Gathered
from pb_runtime.server.plan import Input, RequestPlan, Shape, brief, make_plan, parse_version
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import pause
from pb_runtime.server.values import listed_input
from pb_runtime.snapshots import Declared, ModelInfo

_OURS = ("id", "parameters")
_GUESSES = {str: "BYTES", LongString: "BYTES", float: "FP64", int: "INT64", bool: "BOOL"}


async def plan_for(
    core: Core, name: str, version: str, document: Any
) -> tuple[RequestPlan, ModelInfo, list[str]]:
    """With the model, and the first keys that were taken as parameters."""
    model = core.model(name, parse_version(version))
    declared, is_long = model.inputs, type(document) is not dict
    ours = await picked([k for k in _OURS if k not in declared], document) if is_long else document
    request_id = "" if "id" in declared else member(ours, "id", str, "")
    nested = {} if "parameters" in declared else member(ours, "parameters", dict, {})
    names = declared or await _undeclared_names(document, nested)
    inputs: list[Input] = []
    gathered = Gathered()
    for source in (document, nested) if nested else (document,):
        found = {}  # by name, since of two equal keys the last counts
        for part in parts_of(source):
            parameters = {}
            for key, value in (await load(part) if is_long else part).items():
                if key in names:
                    if is_long:
                        await pause()
                    found[key] = await _input(key, declared.get(key), value)
                elif key != "parameters" and value is not None:
                    parameters[key] = await text_in(value) if type(value) is LongString else value
            if is_long:
                await gathered.add(parameters)
            else:
                gathered.fields |= parameters
        inputs += found.values()
    written = await gathered.text() if is_long else ""
    plan = make_plan(inputs, [], gathered.fields, request_id, written)
    return plan, model, gathered.first_keys or list(gathered.fields)


async def _undeclared_names(document: Any, nested: Any) -> set[str]:
    """The inputs of a model that declares none."""
    names: set[str] = set()
    for part in parts_of(document):
        names.update(await load(part))
    for part in parts_of(nested):
        names.difference_update(await load(part))
    names.difference_update(_OURS)
    return names


async def _input(name: str, declared: Declared | None, value: Any) -> Input:
    if type(value) is dict or type(value) is LongObject:
        raise invalid(f"input '{brief(name)}' must be a value or an array of values, not an object")
    values: Any = value if type(value) is list or type(value) is LongArray else [value]
    dtype = declared.dtype if declared else await _guess_type(values)
    if isinstance(value, Long):
        packed = Packed(name, dtype)
        nesting = await packed.add(values)
        return packed.as_input(_shape(declared, nesting), nesting)
    nesting, row = [len(values)], values
    while row and type(row := row[0]) is list:
        nesting.append(len(row))
    return listed_input(name, dtype, _shape(declared, nesting), values)


def _shape(declared: Declared | None, nesting: list[int]) -> Shape:
    """Flat values go in the last variable dimension, and the other variable ones are 1."""
    if declared is None:
        return (nesting[0],)
    outer = declared.outer
    if len(nesting) > 1:
        return (1,) * (len(outer) - len(nesting)) + tuple(nesting[: len(outer)])
    shape = [1 if dim == -1 else dim for dim in outer]
    if variable := [index for index, dim in enumerate(outer) if dim == -1]:
        shape[variable[-1]] = nesting[0] // (math.prod(shape) or 1)
    return tuple(shape)


async def _guess_type(values: Any) -> str:
    types: set[type] = set()
    for part in parts_of(values):
        types.update(map(type, await load(part)))
    return next((name for kind, name in _GUESSES.items() if kind in types), "FP64")
