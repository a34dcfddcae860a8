"""From the bytes of a user's file to its text. Every reader of a text file comes through here.

How an editor saved the file makes no difference: UTF-8, UTF-16 or UTF-32, with or without a
byte-order mark, and with any line ends.
"""

import json
import re

from pb_runtime.errors import Code, InferenceError

from . import lfs

_UNDECODED = re.compile("[\udc80-\udcff]")


def encoding_of(data: bytes) -> str:
    """The name of a codec. It is "utf-8" only for UTF-8 that has no byte-order mark."""
    return json.detect_encoding(data)


def decode(data: bytes, origin: str) -> str:
    """`origin` names the file in errors.

    A byte that is not UTF-8 becomes a lone surrogate, which `undecoded_line` finds. Each reader
    decides what to do about it, since a legacy code page does no harm in a comment.
    """
    if lfs.is_pointer(data):
        raise InferenceError(f"{origin}: {lfs.POINTER}", Code.INVALID_ARG)
    try:
        return tidy(data.decode(encoding_of(data), "surrogateescape"))
    except UnicodeDecodeError as error:
        message = f"{origin}: not valid {error.encoding.upper()} text; save it as UTF-8"
        raise InferenceError(message, Code.INVALID_ARG) from None


def tidy(text: str) -> str:
    """With "\\n" for each line end, and without a byte-order mark or DOS's end-of-file mark."""
    return re.sub(r"\r+\n?", _newlines, text.lstrip("\ufeff").rstrip("\x1a"))


def undecoded_line(text: str) -> int | None:
    """The number of the first line in which `decode` met a byte that is not UTF-8."""
    found = _UNDECODED.search(text)
    return None if found is None else line_at(text, found.start())


def line_at(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1


def _newlines(found: re.Match[str]) -> str:
    return "\n" if found[0].endswith("\n") else "\n" * len(found[0])
