"""Whether nested lists of values agree with a tensor's shape.

Values are laid out in row-major order, so lists that group them in any other way would be cut
into rows that their sender did not mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import mul


def contradicts(nesting: Sequence[int], shape: Sequence[int]) -> bool:
    """`nesting` has the length of the lists at each level, and as many values as `shape`.

    It may run dimensions together, as a flat list does, and add or omit dimensions of size 1.
    """
    if len(nesting) == len(shape):
        return tuple(nesting) != tuple(shape)
    return not {1, *accumulate(shape, mul)}.issuperset(accumulate(nesting, mul))
