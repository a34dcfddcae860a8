"""The bytes of `generate`'s outputs as JSON strings, with each character kept whole.

A byte-level tokenizer may end a response in the middle of a character. Its first bytes wait for
the same element of the next response. Bytes that are not text are escaped, so none is lost.
"""

from __future__ import annotations

import codecs
import json
from typing import NamedTuple

import orjson

from pb_runtime.wire.tensor import WireTensor

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class _Cut(NamedTuple):
    """An element that ended in the middle of a character."""

    element: bytes
    tail: bytes  # as much of that character as has come


class Characters:
    """One request's. It is given the responses in order."""

    __slots__ = ("_cuts", "_sizes")

    def __init__(self) -> None:
        self._cuts: dict[tuple[str, int], _Cut] = {}  # by output and index
        self._sizes: dict[str, int] = {}

    def values_of(self, tensor: WireTensor, last: bool) -> bytes:
        """A flat JSON array. After the `last` response, no character can be finished."""
        elements = tensor.to_array().ravel().tolist()
        self._sizes[tensor.name] = len(elements)
        texts = [self._text((tensor.name, i), each, last) for i, each in enumerate(elements)]
        try:
            return orjson.dumps(texts)
        except orjson.JSONEncodeError:  # only the standard library writes an escaped byte
            return json.dumps(texts, separators=(",", ":")).encode()

    def unfinished(self) -> dict[str, str | list[str]]:
        """At the end of a stream: by output, a mark for each character that is still waiting."""
        outputs: dict[str, list[str]] = {}
        for name, index in self._cuts:
            texts = outputs.setdefault(name, [""] * self._sizes[name])
            texts += [""] * (index + 1 - len(texts))
            texts[index] = _UNFINISHED
        return {name: texts[0] if len(texts) == 1 else texts for name, texts in outputs.items()}

    def _text(self, key: tuple[str, int], element: bytes, last: bool) -> str:
        if not element and not last:
            return ""
        cut = self._cuts.pop(key, None)
        # Some models send the whole text so far each time, and that has the tail in it already.
        if cut is not None and not element.startswith(cut.element):
            element = cut.tail + element
        whole, length = codecs.utf_8_decode(element, "surrogateescape", False)
        if not (tail := element[length:]):
            return whole
        if last:
            return whole + _UNFINISHED
        self._cuts[key] = _Cut(element, tail)
        return whole
