"""The plan of a `generate` request: members that name an input are inputs, and others are not."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from pb_runtime.server.core import Core
from pb_runtime.server.http.documents import Document, member, picked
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
from pb_runtime.server.plan import (
    CACHED_PLANS,
    Input,
    RequestPlan,
    Shape,
    brief,
    make_plan,
    parse_version,
)
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import pause
from pb_runtime.server.values import listed_input
from pb_runtime.snapshots import Declared, ModelInfo

_OURS = ("id", "parameters")
_GUESSES = {str: "BYTES", LongString: "BYTES", float: "FP64", int: "INT64", bool: "BOOL"}


# A plan, its model, and the first keys that were taken as parameters.
Planned = tuple[RequestPlan, ModelInfo, Collection[str]]


def plan_of_small(core: Core, name: str, version: str, document: Document) -> Planned:
    """For a document that has been parsed whole."""
    model = core.model(name, parse_version(version) if version else -1)
    declared, request_id, nested = model.inputs, "", {}
    if "id" in document and "id" not in declared:
        request_id = member(document, "id", str, "")
    if "parameters" in document and "parameters" not in declared:
        nested = member(document, "parameters", dict, {})
    names = declared or document.keys() - nested.keys() - set(_OURS)
    inputs, parameters = [], {}
    for source in (document, nested) if nested else (document,):
        for key, value in source.items():
            if key in names:
                inputs.append(_listed(key, declared.get(key), value))
            elif key != "parameters" and value is not None:
                parameters[key] = value
    return make_plan(inputs, (), parameters, request_id), model, parameters


async def plan_for(core: Core, name: str, version: str, document: Document | LongObject) -> Planned:
    if not isinstance(document, LongObject):
        return plan_of_small(core, name, version, document)
    model = core.model(name, parse_version(version))
    declared = model.inputs
    ours = await picked([key for key in _OURS if key not in declared], document)
    request_id = "" if "id" in declared else member(ours, "id", str, "")
    nested = {} if "parameters" in declared else member(ours, "parameters", dict, {})
    names = declared or await _undeclared_names(document, nested)
    inputs: list[Input] = []
    gathered = Gathered()
    for source in (document, nested) if nested else (document,):
        found = {}  # by name, since of two equal keys the last counts
        for part in parts_of(source):
            parameters = {}
            for key, value in (await load(part)).items():
                if key in names:
                    await pause()
                    found[key] = await _input(key, declared.get(key), value)
                elif key != "parameters" and value is not None:
                    parameters[key] = await text_in(value) if type(value) is LongString else value
            await gathered.add(parameters)
        inputs += found.values()
    written = await gathered.text()
    plan = make_plan(inputs, [], gathered.fields, request_id, written)
    return plan, model, gathered.first_keys or gathered.fields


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
    if not isinstance(value, Long):
        return _listed(name, declared, value)
    if type(value) is LongObject:
        raise _an_object(name)
    values: Any = value if type(value) is LongArray else [value]
    types: set[type] = set()
    for part in () if declared else parts_of(values):
        types.update(map(type, await load(part)))
    packed = Packed(name, declared.dtype if declared else _guess_type(types))
    nesting = await packed.add(values)
    return packed.as_input(_shape(declared and declared.outer, *nesting), nesting)


def _listed(name: str, declared: Declared | None, value: Any) -> Input:
    if type(value) is dict:
        raise _an_object(name)
    row = values = value if type(value) is list else [value]
    nesting = [len(values)]
    while row and type(row := row[0]) is list:
        nesting.append(len(row))
    dtype = declared.dtype if declared else _guess_type(set(map(type, values)))
    return listed_input(name, dtype, _shape(declared and declared.outer, *nesting), values)


def _an_object(name: str) -> Exception:
    return invalid(f"input '{brief(name)}' must be a value or an array of values, not an object")


@lru_cache(CACHED_PLANS)
def _shape(outer: Shape | None, *nesting: int) -> Shape:
    """Flat values go in the last variable dimension, and the other variable ones are 1."""
    if outer is None:
        return nesting[:1]
    if len(nesting) > 1:
        return (1,) * (len(outer) - len(nesting)) + nesting[: len(outer)]
    shape = [1 if dim == -1 else dim for dim in outer]
    if variable := [index for index, dim in enumerate(outer) if dim == -1]:
        shape[variable[-1]] = nesting[0] // (math.prod(shape) or 1)
    return tuple(shape)


def _guess_type(types: set[type]) -> str:
    return next((name for kind, name in _GUESSES.items() if kind in types), "FP64")
