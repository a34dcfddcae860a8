"""Caching what is built from a layout, or parsed into one.

A peer chooses how large a layout is, so a cache is bounded in bytes as well as in
entries. Only a miss does the counting: a hit is a plain `lru_cache` hit.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

MOST_LAYOUTS = 4096
MOST_BYTES = 1 << 20  # of layouts as they are on the wire; parsed, they take several times that

Function = TypeVar("Function", bound=Callable[..., Any])


def bounded_cache(size_of: Callable[[tuple[Any, ...], Any], int]) -> Callable[[Function], Function]:
    """`size_of` gets the arguments and the result of a miss. A cache that is full starts anew."""

    def decorate(function: Function) -> Function:
        added = 0

        @lru_cache(MOST_LAYOUTS)
        def cached(*arguments: Any) -> Any:
            nonlocal added
            result = function(*arguments)
            added += size_of(arguments, result)
            if added > MOST_BYTES:
                added = 0
                cached.cache_clear()
            return result

        return cast(Function, cached)

    return decorate


def layout_cache(function: Function) -> Function:
    """For a function that takes the layout's bytes first, or returns them first or alone."""

    def size_of(arguments: tuple[Any, ...], result: Any) -> int:
        layout = arguments[0] if type(arguments[0]) is bytes else result
        return len(layout if isinstance(layout, bytes) else layout[0])

    return bounded_cache(size_of)(function)
