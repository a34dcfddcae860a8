"""A request's parameters, of which there may be too many to hold as Python values."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pb_runtime.server import steps
from pb_runtime.server.plan import RESERVED, Fields, own_parameters

_MOST_NAMED = 16


class Gathered:
    """Takes them a piece at a time, and writes the model's own as JSON once they fill a piece.

    A key that comes again after that is written again. JSON's readers take its last value.
    """

    __slots__ = ("_size", "_texts", "fields", "first_keys")

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}  # those that are reserved, or not written yet
        self.first_keys: list[str] = []  # of those that are written
        self._texts: list[str] = []
        self._size = 0

    async def add(self, fields: Fields) -> None:
        self.fields.update(fields)
        for key, value in fields.items():
            self._size += 8 + len(key) + (len(value) if type(value) is str else 0)
        if self._size > steps.PIECE:
            await self._write()

    async def text(self) -> str:
        """The model's own as a JSON object, or "" if they are all still in `fields`."""
        if self._texts:
            await self._write()
            return await steps.joined_text(["{", *self._texts[1:], "}"])
        return ""

    async def _write(self) -> None:
        fields, self._size = self.fields, 0
        self.fields = {key: fields.pop(key) for key in RESERVED & fields.keys()}
        self.first_keys = self.first_keys or list(islice(fields, _MOST_NAMED))
        long = {k: v for k, v in fields.items() if type(v) is str and len(v) > steps.PIECE}
        for key in long:
            del fields[key]
        if fields:
            self._texts += (",", own_parameters(fields)[1:-1])
        for key, value in long.items():
            self._texts += (",", own_parameters({key: ""})[1:-2])  # up to its opening quote
            for piece in _escaped(value):
                self._texts.append(piece)
                await steps.pause()
            self._texts.append('"')


def _escaped(text: str) -> Iterator[str]:
    for at in range(0, len(text), steps.PIECE):
        yield json.dumps(text[at : at + steps.PIECE], ensure_ascii=False)[1:-1]
