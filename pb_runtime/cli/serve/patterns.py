"""A header pattern, which Triton's users write in RE2's syntax, as one of Python's."""

from __future__ import annotations

import re

_CASE_SENSITIVE = "(?-i)"
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
}
# Any other escape is matched too, so that its second character starts nothing.
_RE2_ONLY = re.compile(rf"\[:(?P<name>{'|'.join(_CLASSES)}):\]|\\Q(?P<literal>.*?)(?:\\E|$)|\\.")


def header_pattern(text: str) -> re.Pattern[str]:
    """It ignores case unless it starts with `(?-i)`. Raises `re.error`."""
    flags = 0 if text.startswith(_CASE_SENSITIVE) else re.IGNORECASE
    return re.compile(_RE2_ONLY.sub(_translate, text.removeprefix(_CASE_SENSITIVE)), flags)


def _translate(found: re.Match[str]) -> str:
    if found["name"]:
        return _CLASSES[found["name"]]
    if found["literal"] is not None:
        return re.escape(found["literal"])
    return r"\Z" if found[0] == r"\z" else found[0]
