"""Protobuf's wire format, as far as it takes to tell one field of a message from the next."""

from __future__ import annotations

HAS_LENGTH, OPENS_GROUP, CLOSES_GROUP = 2, 3, 4  # the last three bits of a tag
LONGEST_START = 20  # bytes of a tag and a length
_FIXED_SIZES = {1: 8, 5: 4, OPENS_GROUP: 0, CLOSES_GROUP: 0}


def field_at(data: bytes | bytearray | memoryview, at: int) -> tuple[int, int, int]:
    """Its tag, and where its content starts and ends. Raises LookupError unless it is a field."""
    tag, start = _varint(data, at)
    if tag < 8:  # no field has the number 0
        raise LookupError
    if tag & 7 in _FIXED_SIZES:
        return tag, start, start + _FIXED_SIZES[tag & 7]
    value, end = _varint(data, start)
    if tag & 7 == HAS_LENGTH:
        return tag, end, end + value
    if tag & 7:
        raise LookupError
    return tag, start, end


def field_start(tag: int, length: int) -> bytes:
    """What comes before the content of a field whose tag is one byte."""
    start = [tag]
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes((*start, length))


def _varint(data: bytes | bytearray | memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise LookupError
