"""Where a long protobuf message can be cut into pieces that parse alone.

A message is its fields, one after another, and means the same as those fields merged in order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from pb_runtime.server import steps
from pb_runtime.server.grpc.fields import (
    FIXED32,
    FIXED64,
    GROUP,
    GROUP_END,
    LONGEST_VARINT,
    SIZED,
    VARINT,
    field_at,
    field_start,
)


def _tags(wire_type: int) -> bytes:
    return b"[%b]" % re.escape(bytes(range(8 + wire_type, 0x80, 8)))


# Skips fields whose tag and length take one byte each, several times as fast as a loop does.
_SHORT_FIELDS = re.compile(
    rb"(?:%b[\x80-\xff]{0,9}[\x00-\x7f]|%b.{4}|%b.{8}|%b(?:%b))*"
    % (
        *map(_tags, (VARINT, FIXED32, FIXED64, SIZED)),
        b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(0x80)),
    ),
    re.DOTALL,
)


class Stretch(NamedTuple):
    """Whole fields that fit in a piece, or else one long field."""

    fields: memoryview
    number: int  # of the long field, or 0
    content: memoryview  # of the long field


async def cut(message: memoryview) -> list[Stretch]:
    """Raises DecodeError. Groups are left out, since the protocol has none to read."""
    stretches = []
    start = at = groups = 0

    def end_run(end: int) -> None:
        if start < end and not groups:
            stretches.append(Stretch(message[start:end], 0, message[:0]))

    while at < len(message):
        await steps.pause()
        if short := _SHORT_FIELDS.match(message, at, max(start + steps.PIECE, at)):
            at = short.end()
        if at == len(message):
            break
        tag, content, end = field_at(message, at)
        if end > len(message):
            raise DecodeError("a field is cut short")
        is_long = tag & 7 == SIZED and end - at > steps.PIECE
        if is_long or tag & 7 in (GROUP, GROUP_END):
            end_run(at)
            if is_long and not groups:
                stretches.append(Stretch(message[at:end], tag >> 3, message[content:end]))
            start = end
            if (groups := groups + (tag & 7 == GROUP) - (tag & 7 == GROUP_END)) < 0:
                break
        elif end - start > steps.PIECE:
            end_run(at)
            start = at
        at = end
    if groups:
        raise DecodeError("a group does not end where it should")
    end_run(at)
    return stretches


def repacked(field: Stretch, width: int) -> Iterator[tuple[bytes, memoryview]]:
    """A long field of packed numbers as short ones, each as its header and its content.

    `width` is that of a number, or 0 for varints.
    """
    content = field.content
    while content:
        size = min(steps.PIECE // 8 * 8, len(content))
        for _ in range(0 if width else LONGEST_VARINT):
            if size < len(content) and content[size - 1] & 0x80:
                size += 1
        yield field_start(field.number << 3 | SIZED, size), content[:size]
        content = content[size:]
