"""Protobuf's wire format, as far as it takes to tell one field of a message from the next."""

from __future__ import annotations

from google.protobuf.message import DecodeError

VARINT, FIXED64, SIZED, GROUP, GROUP_END, FIXED32 = range(6)  # the last three bits of a tag
LONGEST_VARINT = 10
_WIDTHS = {FIXED64: 8, FIXED32: 4, GROUP: 0, GROUP_END: 0}


def field_at(data: bytes | memoryview, at: int) -> tuple[int, int, int]:
    """A field's tag, and where its content starts and ends, which may be beyond `data`."""
    tag, content = _varint_at(data, at)
    if tag < 8:
        raise DecodeError("a field has no number")
    if tag & 7 == SIZED:
        size, content = _varint_at(data, content)
        return tag, content, content + size
    if tag & 7 == VARINT:
        return tag, content, _varint_at(data, content)[1]
    if tag & 7 not in _WIDTHS:
        raise DecodeError("a field has no known wire type")
    return tag, content, content + _WIDTHS[tag & 7]


def field_start(tag: int, size: int) -> bytes:
    """What comes before the content of a field whose tag is one byte."""
    start = [tag]
    while size > 0x7F:
        start.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes((*start, size))


def _varint_at(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError("a number does not end")
