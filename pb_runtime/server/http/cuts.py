"""Where a window of JSON text can be cut, found without making any of its values."""

from __future__ import annotations

import re

import numpy as np

_HIGH_SURROGATE = re.compile(rb"\\u[dD][89abAB]..")
_LONGEST_ESCAPE = 6
_LEVELS = np.zeros(256, np.int8)  # what each character adds to the depth
_LEVELS[list(b"[{")], _LEVELS[list(b"]}")] = 1, -1


def whole_elements(window: bytes, levels: int) -> int:
    """The bytes before the bracket that ends a container, or else before its last comma here.

    `window` starts between two elements, which may be nested `levels` deep. Deeper ones
    raise RecursionError.
    """
    if not any(mark in window for mark in b'"[]{}'):
        return max(window.rfind(b","), 0)
    codes = np.frombuffer(without_escaped_marks(window), np.uint8)
    folded = codes | 0x20  # which turns square brackets into curly ones
    places = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (codes == ord('"')))
    marks = codes[places]
    is_quoted = np.logical_xor.accumulate(marks == ord('"'))
    depths = np.cumsum(_LEVELS.take(marks) * ~is_quoted, dtype=np.int32)
    ends = np.flatnonzero(depths < 0)
    if depths[: ends[0] if len(ends) else None].max(initial=0) > levels:
        raise RecursionError
    if len(ends):
        return int(places[ends[0]])
    # The container's own commas follow a mark that leaves no bracket or string open.
    for index in np.flatnonzero((depths == 0) & ~is_quoted)[::-1]:
        until = places[index + 1] if index + 1 < len(places) else None
        if (comma := window.rfind(b",", places[index], until)) >= 0:
            return comma
    return max(window.rfind(b",", 0, places[0] if len(places) else None), 0)


def without_escaped_marks(window: bytes) -> bytes:
    """Each quote that is left starts or ends a string, and each backslash starts an escape."""
    if b"\\" not in window:
        return window
    return window.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_")


def whole_characters(window: bytes) -> int:
    """Where to cut a string: not within an escape, a surrogate pair or a UTF-8 character."""
    if (cut := window.rfind(b"\\", -_LONGEST_ESCAPE)) >= 0:
        before = cut - _LONGEST_ESCAPE
        return before if _HIGH_SURROGATE.match(window, before) else cut
    cut = len(window) - 1
    while window[cut] & 0xC0 == 0x80 and cut > len(window) - 4:
        cut -= 1
    # A low surrogate would start with a backslash, so no pair is cut here.
    return cut
