"""How a profile's names and lines are written, so that a user's text stays text."""

from __future__ import annotations

import os


def printable(text: str) -> str:
    """With an escape in place of each character that a terminal or XML would act on, or refuse."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"
