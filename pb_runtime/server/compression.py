"""gzip and deflate, for both faces. Nothing is expanded past its limit."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakSet

from pb_runtime.server.core import in_thread
from pb_runtime.server.refusals import TooLarge, invalid
from pb_runtime.server.steps import SMALL, pause

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_LARGEST_ON_LOOP = 16 << 10
_MOST_AT_ONCE = 256 << 10  # zlib holds the GIL while it joins what one call has made


class Expander:
    """Feed it, and then expand until that gives nothing."""

    def __init__(self, encoding: bytes, most: int, too_large: Callable[[int], TooLarge]) -> None:
        self._name = encoding.decode()
        self._stream = zlib.decompressobj(WINDOW_BITS[encoding])
        self._input = memoryview(b"")
        self._may_have_more = False
        self._most = self._left = most
        self._too_large = too_large
        _unfinished.add(self)

    @property
    def size(self) -> int:
        return self._most - self._left

    def feed(self, data: bytes) -> None:
        self._input = memoryview(data)

    async def expand(self) -> bytes:
        if self.size > SMALL:
            await pause()
        expanded = b""
        while not expanded and (self._input or self._may_have_more):
            expanded = self._step()
        return expanded

    def _step(self) -> bytes:
        given = self._input[:_MOST_AT_ONCE]
        try:
            expanded = self._stream.decompress(given, _MOST_AT_ONCE)
        except zlib.error as error:
            raise invalid(f"the request's body is not valid '{self._name}' data: {error}") from None
        self._input = self._input[len(given) - len(self._stream.unconsumed_tail) :]
        self._may_have_more = len(expanded) == _MOST_AT_ONCE and not self._stream.eof
        self._left -= len(expanded)
        if self._left < 0:
            raise self._too_large(self._most)
        if self._stream.unused_data:
            raise invalid(f"the request's '{self._name}' data is followed by something else")
        return expanded

    def require_end(self) -> None:
        if not self._stream.eof:
            raise invalid(f"the request's '{self._name}' data is cut short")
        _unfinished.discard(self)


_unfinished: WeakSet[Expander] = WeakSet()


def expanded_bytes() -> int:
    """What the compressed requests that are still coming have expanded to so far."""
    return sum(expander.size for expander in _unfinished)


async def compress(encoding: bytes, parts: Sequence[bytes | memoryview], level: int) -> list[bytes]:
    job = partial(_compress, WINDOW_BITS[encoding], parts, level)
    return job() if sum(map(len, parts)) <= _LARGEST_ON_LOOP else await in_thread(job)


def _compress(window_bits: int, parts: Sequence[bytes | memoryview], level: int) -> list[bytes]:
    stream = zlib.compressobj(level, wbits=window_bits)
    views = [memoryview(part) for part in parts]
    pieces = (v[at : at + _MOST_AT_ONCE] for v in views for at in range(0, len(v), _MOST_AT_ONCE))
    return [b"".join([*map(stream.compress, pieces), stream.flush()])]
