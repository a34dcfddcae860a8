"""Arguments, converted as Triton converts them.

Triton's API is bound by pybind11, which takes bytes for a string, and for a number any object
that can become one. Models rely on that when they pass on what they read from a tensor.
"""

from __future__ import annotations

from typing import Any, SupportsFloat, SupportsIndex, SupportsInt

import numpy as np

Text = str | bytes | bytearray
Integer = SupportsIndex | SupportsInt
Real = SupportsFloat | SupportsIndex


def text(argument: str, value: Any) -> str:
    """A plain `str`. Bytes are UTF-8, and those that are not appear as escapes such as `\\xff`."""
    if isinstance(value, str):
        return str.__str__(value)  # `str(value)` would give the name of an enum's member
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="backslashreplace")
    raise TypeError(f"{argument} must be a str or bytes, not {type(value).__name__}")


def any_text(value: Any) -> str:
    """As `text`, for an argument that also takes any other object as its `str`."""
    return text("", value if isinstance(value, Text) else str(value))


def integer(argument: str, value: Any, low: int, high: int) -> int:
    """A plain `int` from `low` up to, but without, `high`. As in Triton, a `float` is refused."""
    is_number = hasattr(value, "__index__") or hasattr(value, "__int__")
    if not is_number or isinstance(value, (float, str, bytes)):  # NumPy's strings have `__int__`
        raise TypeError(f"{argument} must be an integer, not {type(value).__name__}")
    try:
        number = int(_only_item(value))
    except (OverflowError, TypeError, ValueError):
        raise TypeError(f"{argument} must be an integer, not {value!r}") from None
    if not low <= number < high:
        raise TypeError(f"{argument} must be from {low} to {high - 1}, not {number}")
    return number


def real(argument: str, value: Any) -> float:
    try:
        return float(_only_item(value))
    except (TypeError, ValueError):
        raise TypeError(f"{argument} must be a number, not {value!r}") from None


def _only_item(value: Any) -> Any:
    """Triton runs on NumPy 1, where any array of one value is a number. Later ones refuse it."""
    return value.item() if isinstance(value, np.ndarray) else value
