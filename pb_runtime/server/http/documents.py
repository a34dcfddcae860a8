"""A request's JSON, with NaN and Infinity as Triton's clients write them.

In a long document, a value that is longer than a piece is a `Long`, and is read part by part.
So the values of a document never all exist at once.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Container
from typing import Any, TypeVar

from pb_runtime.errors import InferenceError
from pb_runtime.server import steps
from pb_runtime.server.http.cuts import whole_elements
from pb_runtime.server.http.outline import (
    LongArray,
    LongObject,
    LongString,
    Outline,
    load,
    loads,
    text_in,
)
from pb_runtime.server.refusals import TooDeep, invalid, shown

T = TypeVar("T")
Document = dict[str, Any]

_KINDS: dict[type, tuple[str, type]] = {
    dict: ("an object", LongObject),
    list: ("an array", LongArray),
    str: ("a string", LongString),
}
_MOST_OTHERS = 16


async def read(text: bytes, most_depth: int, interpret: Callable[[Any], Awaitable[T]]) -> T:
    """What `interpret` makes of a JSON object.

    It must not act on it, since the parts that it leaves out may still prove malformed.
    """
    try:
        if len(text) > steps.PIECE:
            return await _read_long(Outline(text), most_depth, interpret)
        if len(text) > steps.SMALL:
            await steps.pause()
        return await interpret(parse(text, most_depth))
    except RecursionError:
        raise _too_deep(most_depth) from None


def parse(text: bytes, most_depth: int) -> Document:
    """A JSON object, in one step."""
    try:
        document = loads(text)
        if type(document) is not dict:
            raise _not_an_object(document)
        if len(text) > 2 * most_depth and text.count(b"[") + text.count(b"{") > most_depth:
            whole_elements(text, most_depth)
    except RecursionError:
        raise _too_deep(most_depth) from None
    return document


def _too_deep(most: int) -> Exception:
    return TooDeep(f"the request's JSON is nested more than {most} levels deep (--max-json-depth)")


async def _read_long(
    outline: Outline, most_depth: int, interpret: Callable[[Any], Awaitable[T]]
) -> T:
    document = await outline.scan(most_depth)
    try:
        if type(document) is not LongObject:
            raise _not_an_object(document)
        result = await interpret(document)
    except InferenceError:
        await outline.check()  # a document that is malformed is refused for that
        raise
    await outline.check()
    return result


def _not_an_object(document: Any) -> Exception:
    return invalid(f"the request's JSON must be an object, not {shown(document)}")


async def picked(keys: Container[str], document: Document | LongObject) -> Document:
    """Of a long object, the members with these keys, and the first few others to be quoted."""
    if isinstance(document, dict):
        return document
    found: Document = {}
    for part in document.parts:
        for key, value in (await load(part)).items():
            if key in keys:
                found[key] = await text_in(value) if type(value) is LongString else value
            elif len(found) < _MOST_OTHERS or key in found:
                found[key] = value
    return found


def member(document: Document, key: str, kind: type, default: Any = None) -> Any:
    """Without a default, it is required. It may be the `Long` of its kind."""
    value = document.get(key)
    if value is None:
        if default is None:
            raise invalid(f"the request lacks '{key}', in {shown(document)}")
        return default
    if type(value) is not kind and type(value) is not _KINDS[kind][1]:
        raise invalid(f"'{key}' must be {_KINDS[kind][0]}, not {shown(value)}")
    return value


def objects(key: str, items: list[Any]) -> list[Any]:
    for item in items:
        if type(item) is not dict and type(item) is not LongObject:
            raise invalid(f"'{key}' must be an array of objects, not {shown(items)}")
    return items
