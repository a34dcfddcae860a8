"""gzip and deflate. A body is never expanded past its limit."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from functools import partial

from pb_runtime.server.core import in_thread
from pb_runtime.server.refusals import TooLarge, invalid, shown

_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_OFFER = re.compile(rb"\s*(gzip|deflate|identity)(?:\s*;\s*q=([01](?:\.\d*)?))?\s*")
_LARGEST_ON_LOOP = 16 * 1024
_MOST_AT_ONCE = 256 * 1024  # zlib holds the GIL while it joins what one call has made


class Expander:
    def __init__(self, encoding: bytes, most: int) -> None:
        self._name = shown(encoding.decode("latin-1"))
        if encoding not in _WINDOW_BITS:
            raise invalid(f"unsupported Content-Encoding {self._name}; use gzip or deflate")
        self._stream = zlib.decompressobj(_WINDOW_BITS[encoding])
        self._most = self._left = most

    def feed(self, data: bytes, is_last: bool) -> list[bytes]:
        pieces = []
        for at in range(0, len(data), _MOST_AT_ONCE):
            pieces.append(self._expand(data[at : at + _MOST_AT_ONCE]))
            while len(pieces[-1]) == _MOST_AT_ONCE and not self._stream.eof:
                pieces.append(self._expand(self._stream.unconsumed_tail))
            if self._stream.unused_data:
                break
        if self._stream.unused_data or (is_last and not self._stream.eof):
            problem = "is cut short, or is followed by something else"
            raise invalid(f"the request's {self._name} data {problem}")
        return pieces

    def _expand(self, data: bytes) -> bytes:
        try:
            expanded = self._stream.decompress(data, min(self._left + 1, _MOST_AT_ONCE))
        except zlib.error as error:
            raise invalid(f"the request's body is not valid {self._name} data: {error}") from None
        self._left -= len(expanded)
        if self._left < 0:
            raise TooLarge(
                f"the compressed body expands to more than {self._most} bytes; send it"
                " uncompressed, or raise --http-max-decoded-size"
            )
        return expanded


async def compress(
    accepted: bytes, headers: list[tuple[bytes, bytes]], parts: Sequence[bytes | memoryview]
) -> Sequence[bytes | memoryview]:
    """Compress a reply if the client prefers that, and say so in `headers`."""
    encoding, size = _choose(accepted), sum(map(len, parts))
    if encoding not in _WINDOW_BITS or not size:
        return parts
    headers.append((b"content-encoding", encoding))
    job = partial(_compress, _WINDOW_BITS[encoding], parts)
    return job() if size <= _LARGEST_ON_LOOP else await in_thread(job)


def _compress(window_bits: int, parts: Sequence[bytes | memoryview]) -> list[bytes]:
    # Tensors gain little from the higher levels, which take several times as long.
    stream = zlib.compressobj(1, wbits=window_bits)
    views = [memoryview(part) for part in parts]
    pieces = (v[at : at + _MOST_AT_ONCE] for v in views for at in range(0, len(v), _MOST_AT_ONCE))
    return [b"".join([*map(stream.compress, pieces), stream.flush()])]


def _choose(accepted: bytes) -> bytes:
    offers = filter(None, map(_OFFER.fullmatch, accepted.lower().split(b",")))
    weights = {offer[1]: float(offer[2] or 1) for offer in offers}
    best = max(weights, key=weights.__getitem__, default=b"")
    return best if weights.get(best) else b""
