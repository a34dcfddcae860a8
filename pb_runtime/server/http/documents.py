"""JSON in and out, with NaN and Infinity as Triton's clients write and read them."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import orjson

from pb_runtime.server.refusals import invalid, shown
from pb_runtime.server.values import numbers_of
from pb_runtime.wire.tensor import WireTensor

Document = dict[str, Any]

_KINDS: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


def parse(text: bytes, most_depth: int) -> Document:
    try:
        document = _loads(text)
    except RecursionError:
        raise _too_deep(most_depth) from None
    except ValueError as error:
        if "depth" in str(error) or "recursion" in str(error):
            raise _too_deep(most_depth) from None
        raise invalid(f"failed to parse the request JSON buffer: {error}") from None
    if not isinstance(document, dict):
        raise invalid(f"the request's JSON must be an object, not {shown(document)}")
    if text.count(b"[") + text.count(b"{") > most_depth:
        _check_depth(document, most_depth)
    return document


def _loads(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if not error.doc.startswith(("NaN", "Infinity", "-Infinity"), error.pos):
            raise
    document = json.loads(text)
    json.dumps(document, ensure_ascii=False).encode()  # unlike orjson, it lets half a surrogate in
    return document


def _check_depth(document: Document, most: int) -> None:
    level: list[Any] = [document]
    for _ in range(most):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is list or type(child) is dict
        ]
        if not level:
            return
    raise _too_deep(most)


def _too_deep(most: int) -> Exception:
    return invalid(f"the request's JSON is nested more than {most} levels deep (--max-json-depth)")


def member(document: Document, key: str, kind: type, default: Any = None) -> Any:
    """Without a default, it is required."""
    value = document.get(key)
    if value is None:
        if default is None:
            raise invalid(f"the request lacks '{key}', in {shown(document)}")
        return default
    if not isinstance(value, kind):
        raise invalid(f"'{key}' must be {_KINDS[kind]}, not {shown(value)}")
    return value


def objects(document: Document, key: str, default: list[Document] | None = None) -> list[Document]:
    items: list[Document] = member(document, key, list, default)
    if not all(type(item) is dict for item in items):
        raise invalid(f"'{key}' must be an array of objects, not {shown(items)}")
    return items


def values_of(tensor: WireTensor, errors: str = "strict") -> bytes:
    """A flat JSON array. `errors` says what becomes of strings that are not UTF-8."""
    if tensor.dtype == "BYTES":
        try:
            return orjson.dumps([item.decode("utf-8", errors) for item in tensor.to_array().flat])
        except UnicodeDecodeError:
            raise invalid(
                f"output '{tensor.name}' holds bytes that are not UTF-8, which JSON cannot carry;"
                " ask for it with the parameter binary_data"
            ) from None
    numbers = numbers_of(tensor)
    if numbers.dtype.kind == "f":
        if not np.isfinite(numbers).all():  # orjson would write null
            return json.dumps(numbers.tolist(), separators=(",", ":")).encode()
        numbers = numbers.astype(np.float64)  # so that a client's doubles are the exact values
    return orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)
