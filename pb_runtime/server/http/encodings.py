"""HTTP's Content-Encoding and Accept-Encoding."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pb_runtime.server.compression import WINDOW_BITS, Expander, compress
from pb_runtime.server.refusals import DecodedTooLarge, invalid, shown

_OFFER = re.compile(rb"\s*(gzip|deflate|identity)(?:\s*;\s*q=([01](?:\.\d*)?))?\s*")
_LEVEL = 1  # tensors gain little from the higher ones, which take several times as long


def expander_for(encoding: bytes, most: int) -> Expander:
    if encoding not in WINDOW_BITS:
        name = shown(encoding.decode("latin-1"))
        raise invalid(f"unsupported Content-Encoding {name}; use gzip or deflate")
    return Expander(encoding, most, _too_large)


async def encode(
    accepted: bytes, headers: list[tuple[bytes, bytes]], parts: Sequence[bytes | memoryview]
) -> Sequence[bytes | memoryview]:
    """Compress a reply if the client prefers that, and say so in `headers`."""
    if (encoding := _choose(accepted)) not in WINDOW_BITS or not any(parts):
        return parts
    headers.append((b"content-encoding", encoding))
    return await compress(encoding, parts, _LEVEL)


def _choose(accepted: bytes) -> bytes:
    offers = filter(None, map(_OFFER.fullmatch, accepted.lower().split(b",")))
    weights = {offer[1]: float(offer[2] or 1) for offer in offers}
    best = max(weights, key=weights.__getitem__, default=b"")
    return best if weights.get(best) else b""


def _too_large(most: int) -> DecodedTooLarge:
    return DecodedTooLarge(
        f"the compressed body expands to more than {most} bytes; send it uncompressed, or raise"
        " --http-max-decoded-size"
    )
