"""The input that a long JSON array or string holds, packed part by part."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from pb_runtime.server.http.outline import Long, LongArray, LongString, load, parts_of
from pb_runtime.server.plan import Input, Shape
from pb_runtime.server.values import LENGTH, cannot_hold, check_nesting, flatten, pack, ragged


class Packed:
    """The bytes of an input's values, whose shape may be known only once they are counted."""

    def __init__(self, name: str, dtype: str) -> None:
        self._name, self._dtype = name, dtype
        self._pieces: deque[bytes] = deque()

    async def add(self, values: list[Any] | LongArray) -> list[int]:
        """Returns the length of the lists at each level."""
        count, rows = 0, None
        for part in parts_of(values):
            nesting = await self._add_part(await load(part))
            count += nesting[0]
            if rows is not None and rows != nesting[1:]:
                raise self._uneven(rows, nesting[1:])
            rows = nesting[1:]
        return [count, *(rows or ())]

    def as_input(self, shape: Shape, nesting: list[int]) -> Input:
        check_nesting(self._name, shape, nesting)
        nbytes = sum(map(len, self._pieces))
        return Input(self._name, self._dtype, shape, nbytes, self._drain())

    async def _add_part(self, values: list[Any]) -> list[int]:
        """No value outlives this step, or the collector would walk those of every paused task."""
        if len(values) == 1 and isinstance(values[0], Long):
            return [1, *await self._add_long(values[0])]
        flat, nesting = flatten(self._name, self._dtype, values)
        self._pieces.append(pack(self._name, self._dtype, flat))
        return nesting

    async def _add_long(self, value: Long) -> list[int]:
        if isinstance(value, LongArray):
            return await self.add(value)
        if not isinstance(value, LongString) or self._dtype != "BYTES":
            raise cannot_hold(self._name, self._dtype, value)
        encoded = [(await load(part)).encode() for part in value.parts]
        self._pieces += (LENGTH.pack(sum(map(len, encoded))), *encoded)
        return []

    def _uneven(self, rows: list[int], others: list[int]) -> Exception:
        for lengths in zip(rows, others, strict=False):
            if lengths[0] != lengths[1]:
                return ragged(self._name, lengths)
        return cannot_hold(self._name, self._dtype, LongArray([]))  # a list, beside values

    def _drain(self) -> Iterator[bytes]:
        """A piece is freed once it is in the arena, although the plan lives on."""
        while self._pieces:
            yield self._pieces.popleft()
