"""A long JSON text as pieces that parse alone.

An array, object or string that is longer than a piece becomes a list of parts, and no value is
made until a part is loaded. Each byte is either checked here, or lies in exactly one piece.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import orjson

from pb_runtime.server import steps
from pb_runtime.server.http.cuts import whole_characters, whole_elements, without_escaped_marks
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import joined_text, pause

_SPACE = re.compile(rb"[ \t\r\n]*")
_WORD = re.compile(rb"[-+.0-9A-Za-z]*")
_DIGITS = re.compile(rb"[0-9]*")
_ZEROS = re.compile(rb"0*")
_MOST_DIGITS = 1024  # more than a double can tell apart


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
        start, end = await self._skip(_WORD)
        if end - start <= _MOST_DIGITS:
            return loads(self._text[start:end], start)
        self._at = start
        return loads(await self._shortened_number(), start)

    async def _shortened_number(self) -> bytes:
        """The same number, without the digits that cannot matter."""
        text, sign = self._text, self._take(b"-")
        whole = await self._digits()
        fraction = await self._digits() if self._take(b".") else (self._at, self._at)
        exponent = 0
        if self._take(b"eE"):
            is_negative = self._take(b"+-") == b"-"
            first, end = await self._without_zeros(*await self._digits())
            exponent = int(text[first : min(end, first + 18)] or 0) * (-1 if is_negative else 1)
        if text[whole[0]] != ord("0"):
            runs, exponent = [whole, fraction], exponent + whole[1] - whole[0]
        elif whole[1] - whole[0] == 1:
            runs = [await self._without_zeros(*fraction)]
            exponent -= runs[0][0] - fraction[0]
        else:
            raise _malformed("a number starts with a zero", whole[0])
        digits = b"".join(text[first : min(end, first + _MOST_DIGITS)] for first, end in runs)
        return b"%b0.%b0e%d" % (sign, digits, exponent)

    async def _digits(self) -> tuple[int, int]:
        start, end = await self._skip(_DIGITS)
        if start == end:
            raise _malformed("expected a digit", start)
        return start, end

    async def _without_zeros(self, start: int, end: int) -> tuple[int, int]:
        at, self._at = self._at, start
        _, first = await self._skip(_ZEROS)
        self._at = at
        return first, end

    def _take(self, choices: bytes) -> bytes:
        """The next character, if it is one of these."""
        if (character := self._text[self._at : self._at + 1]) not in choices:
            return b""
        self._at += len(character)
        return character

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
            window = without_escaped_marks(self._text[self._at : self._at + steps.PIECE])
            if (end := window.find(b'"')) >= 0:
                if end:
                    parts.append(self._piece(end, b'"%b"'))
                self._at += 1
                return LongString(parts)
            if len(window) < steps.PIECE:
                raise _malformed("unexpected end of data", len(self._text))
            parts.append(self._piece(whole_characters(window), b'"%b"'))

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

    async def _skip(self, run: re.Pattern[bytes]) -> tuple[int, int]:
        """Returns where the run starts and ends."""
        start = self._at
        while found := run.match(self._text, self._at, limit := self._at + steps.PIECE):
            self._at = found.end()
            if self._at < limit:
                break
            await pause()
        return start, self._at
