"""The trailers with which a call ends."""

from __future__ import annotations

from urllib.parse import quote_from_bytes

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.grpc.outbox import Headers
from pb_runtime.server.refusals import OverLimit, text_of

OK: Headers = ((b"grpc-status", b"0"),)
DEADLINE_EXCEEDED: Headers = ((b"grpc-status", b"4"), (b"grpc-message", b"Deadline Exceeded"))

_RESOURCE_EXHAUSTED = 8
_NUMBERS = {
    Code.CANCELLED: 1,
    Code.UNKNOWN: 2,
    Code.INVALID_ARG: 3,
    Code.NOT_FOUND: 5,
    Code.ALREADY_EXISTS: 6,
    Code.UNSUPPORTED: 12,
    Code.INTERNAL: 13,
    Code.UNAVAILABLE: 14,
}
# Clients drop a status whose percent-encoded text passes 8 KiB, and with it the cause.
_LONGEST_DETAILS = 2400
_SENT_AS_IT_IS = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def status_of(error: InferenceError) -> Headers:
    text = text_of(error)[: _LONGEST_DETAILS + 1].encode(errors="replace")
    if len(text) > _LONGEST_DETAILS:
        text = text[:_LONGEST_DETAILS].decode(errors="ignore").encode() + b"..."
    details = quote_from_bytes(text, _SENT_AS_IT_IS).encode()
    if details != details.strip():  # a header's value may not start or end with a space
        details = details.replace(b" ", b"%20")
    number = _RESOURCE_EXHAUSTED if isinstance(error, OverLimit) else _NUMBERS[error.code]
    return (b"grpc-status", b"%d" % number), (b"grpc-message", details)
