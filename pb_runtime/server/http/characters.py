"""The bytes of `generate`'s outputs as JSON strings, with each character kept whole.

A byte-level tokenizer may end a response in the middle of a character. Its first bytes wait for
the same element of the next response. Bytes that are not text are escaped, so none is lost.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import NamedTuple

from pb_runtime.server.http.replies import Strings, escaped, slices

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class _Cut(NamedTuple):
    """An element that ended in the middle of a character."""

    element: bytes
    tail: bytes  # as much of that character as has come


class Characters(Strings):
    """One request's. It is given the responses in order."""

    __slots__ = ("_cuts", "_sizes", "is_last")

    def __init__(self, is_last: bool = False) -> None:
        self.is_last = is_last  # after the last response, no character can be finished
        self._cuts: dict[tuple[str, int], _Cut] = {}  # by output and index
        self._sizes: dict[str, int] = {}

    def array(self, name: str, first: int, elements: list[bytes]) -> bytes:
        self._sizes[name] = first + len(elements)
        last = self.is_last
        return escaped(
            [self._text((name, i), each, last) for i, each in enumerate(elements, first)]
        )

    def pieces(self, name: str, index: int, element: memoryview) -> Iterator[str]:
        self._sizes[name] = index + 1
        start = tail = self._carried((name, index), element)
        for piece in slices(element):
            whole, tail = _decode(tail + piece)
            yield whole
        if tail and self.is_last:
            yield _UNFINISHED
        elif tail:
            self._cuts[name, index] = _Cut(start + element, tail)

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
        if self._cuts:
            element = self._carried(key, element) + element
        whole, tail = _decode(element)
        if not tail:
            return whole
        if last:
            return whole + _UNFINISHED
        self._cuts[key] = _Cut(element, tail)
        return whole

    def _carried(self, key: tuple[str, int], element: bytes | memoryview) -> bytes:
        """The start of a character that `element` finishes."""
        cut = self._cuts.pop(key, None)
        # Some models send the whole text so far each time, and that has the tail in it already.
        if cut is None or bytes(element[: len(cut.element)]) == cut.element:
            return b""
        return cut.tail


def _decode(data: bytes) -> tuple[str, bytes]:
    whole, length = codecs.utf_8_decode(data, "surrogateescape", False)
    return whole, data[length:]
