"""Where a long JSON text can be cut into pieces that parse alone.

An array, object or string that is longer than a piece becomes a list of parts, and no value is
made until a part is loaded. Each byte is either checked here, or lies in exactly one piece.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from pb_runtime.server import steps
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import joined_text, pause

_SPACE = re.compile(rb"[ \t\r\n]*")
_WORD = re.compile(rb"[-+.0-9A-Za-z]*")
_HIGH_SURROGATE = re.compile(rb"\\u[dD][89abAB]..")
_LONGEST_ESCAPE = 6
_LEVELS = np.zeros(256, np.int8)  # what each character adds to the depth
_LEVELS[list(b"[{")], _LEVELS[list(b"]}")] = 1, -1


@dataclass(slots=True, repr=False, eq=False)
class Long:
    """A part is a `Piece`, or else a list or a dict that holds one element."""

    parts: list[Any]


class LongArray(Long):
    def __repr__(self) -> str:
        return "[...]"


class LongObject(Long):
    def __repr__(self) -> str:
        return "{...}"


class LongString(Long):
    def __repr__(self) -> str:
        return "'...'"


@dataclass(slots=True, repr=False, eq=False)
class Piece:
    """Some whole elements of an array, members of an object, or characters of a string."""

    text: bytes
    start: int
    end: int
    form: bytes  # puts them between brackets or quotes
    is_checked: bool = False

    def load(self) -> Any:
        value = loads(self.form % self.text[self.start : self.end], self.start - 1)
        if not value:
            raise _malformed("expected a value", self.end)
        self.is_checked = True
        return value


def parts_of(value: Any) -> list[Any]:
    """An ordinary list, dict or string is its own one part."""
    return value.parts if isinstance(value, Long) else [value]


async def load(part: Any) -> Any:
    """The list, dict or string of a part."""
    if type(part) is not Piece:
        return part
    await pause()
    return part.load()


async def text_in(string: LongString) -> str:
    return await joined_text(map(Piece.load, string.parts))


def loads(text: bytes, offset: int | None = None) -> Any:
    """With NaN and Infinity. `offset` says where a piece lies in its document."""
    try:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError as error:
            if not error.doc.startswith(("NaN", "Infinity", "-Infinity"), error.pos):
                raise
        value = json.loads(text)
        if b"\\u" in text:  # unlike orjson, it lets half a surrogate in
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except ValueError as error:
        if "depth" in str(error) or "recursion" in str(error):
            raise RecursionError from None
        if offset is not None and isinstance(error, json.JSONDecodeError):
            raise _malformed(error.msg, offset + len(error.doc[: error.pos].encode())) from None
        raise invalid(f"failed to parse the request JSON buffer: {error}") from None


def _malformed(problem: str, at: int) -> Exception:
    return invalid(f"failed to parse the request JSON buffer: {problem}, at byte {at}")


class Outline:
    """Its methods raise RecursionError for a text that is nested too deeply."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._at = 0
        self._pieces: list[Piece] = []

    async def scan(self, most_depth: int) -> Any:
        document = await self._value(most_depth)
        if await self._next():
            raise _malformed("unexpected content after document", self._at)
        return document

    async def check(self) -> None:
        """Parse the pieces that nobody has loaded, since they must be JSON too."""
        for piece in self._pieces:
            if not piece.is_checked:
                await load(piece)

    async def _value(self, levels: int) -> Any:
        first = await self._next()
        if first == b'"':
            string = await self._string()
            return string if len(string.parts) > 1 else await text_in(string)
        if first == b"[":
            return LongArray(await self._elements(b"[%b]", levels - 1))
        if first == b"{":
            return LongObject(await self._elements(b"{%b}", levels - 1))
        start = self._at
        await self._skip(_WORD)
        return loads(self._text[start : self._at], start)

    async def _elements(self, form: bytes, levels: int) -> list[Any]:
        if levels < 0:
            raise RecursionError
        parts: list[Any] = []
        self._at += 1
        closer = form[-1:]
        if await self._next() != closer:
            while True:
                await pause()
                size = whole_elements(self._text[self._at : self._at + steps.PIECE], levels)
                if size:
                    parts.append(self._piece(size, form))
                elif closer == b"]":
                    parts.append([await self._value(levels)])
                else:
                    key = await self._key()
                    parts.append({key: await self._value(levels)})
                if await self._next() != b",":
                    break
                self._at += 1
        await self._expect(closer)
        return parts

    async def _key(self) -> str:
        if await self._next() != b'"':
            raise _malformed("expected a string for an object's key", self._at)
        key = await text_in(await self._string())
        await self._expect(b":")
        return key

    async def _string(self) -> LongString:
        parts = []
        self._at += 1
        while True:
            await pause()
            window = _without_escaped_marks(self._text[self._at : self._at + steps.PIECE])
            if (end := window.find(b'"')) >= 0:
                if end:
                    parts.append(self._piece(end, b'"%b"'))
                self._at += 1
                return LongString(parts)
            if len(window) < steps.PIECE:
                raise _malformed("unexpected end of data", len(self._text))
            parts.append(self._piece(_whole_characters(window), b'"%b"'))

    def _piece(self, size: int, form: bytes) -> Piece:
        self._pieces.append(piece := Piece(self._text, self._at, self._at + size, form))
        self._at += size
        return piece

    async def _expect(self, mark: bytes) -> None:
        if await self._next() != mark:
            raise _malformed(f"expected '{mark.decode()}'", self._at)
        self._at += 1

    async def _next(self) -> bytes:
        """The next character that is not a space. It is empty at the end of the text."""
        await self._skip(_SPACE)
        return self._text[self._at : self._at + 1]

    async def _skip(self, run: re.Pattern[bytes]) -> None:
        while found := run.match(self._text, self._at, limit := self._at + steps.PIECE):
            self._at = found.end()
            if self._at < limit:
                return
            await pause()


def whole_elements(window: bytes, levels: int) -> int:
    """The bytes before the bracket that ends a container, or else before its last comma here.

    `window` starts between two elements, which may be nested `levels` deep.
    """
    if not any(mark in window for mark in b'"[]{}'):
        return max(window.rfind(b","), 0)
    codes = np.frombuffer(_without_escaped_marks(window), np.uint8)
    folded = codes | 0x20  # which turns square brackets into curly ones
    places = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (codes == ord('"')))
    marks = codes[places]
    is_quoted = np.logical_xor.accumulate(marks == ord('"'))
    depths = np.cumsum(_LEVELS.take(marks) * ~is_quoted, dtype=np.int32)
    ends = np.flatnonzero(depths < 0)
    if depths[: ends[0] if len(ends) else None].max(initial=0) > levels:
        raise RecursionError
    if len(ends):
        return int(places[ends[0]])
    # The container's own commas follow a mark that leaves no bracket or string open.
    for index in np.flatnonzero((depths == 0) & ~is_quoted)[::-1]:
        until = places[index + 1] if index + 1 < len(places) else None
        if (comma := window.rfind(b",", places[index], until)) >= 0:
            return comma
    return max(window.rfind(b",", 0, places[0] if len(places) else None), 0)


def _without_escaped_marks(window: bytes) -> bytes:
    """Each quote that is left starts or ends a string, and each backslash starts an escape."""
    if b"\\" not in window:
        return window
    return window.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_")


def _whole_characters(window: bytes) -> int:
    """Where to cut a string: not within an escape, a surrogate pair or a UTF-8 character."""
    if (cut := window.rfind(b"\\", -_LONGEST_ESCAPE)) >= 0:
        before = cut - _LONGEST_ESCAPE
        return before if _HIGH_SURROGATE.match(window, before) else cut
    cut = len(window) - 1
    while window[cut] & 0xC0 == 0x80 and cut > len(window) - 4:
        cut -= 1
    # A low surrogate would start with a backslash, so no pair is cut here.
    return cut
