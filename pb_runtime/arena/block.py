"""Blocks, and the arrays that view them.

To hold a block is to reference its `Block`. When the last reference goes, the
finalizer appends the handle to a deque and takes no lock, so it is safe on
any thread and under any lock. In the host that deque feeds the allocator; in a
stub it feeds the releases that ride on the next doorbell.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pb_runtime.arena.forks import viewable
from pb_runtime.arena.segment import OFFSET_MASK, Segment

Array = NDArray[Any]


class Block:
    """`size` bytes of a segment, from `offset` on."""

    __slots__ = ("handle", "may_alias", "offset", "returns", "segment", "size")

    def __init__(self, segment: Segment, handle: int, size: int, returns: deque[int]) -> None:
        self.handle = handle
        self.returns = returns
        self.segment = segment
        self.offset = handle & OFFSET_MASK
        self.size = size
        # True for `runtime.empty`, whose caller chose aliasing over copies.
        self.may_alias = False

    def __del__(self) -> None:
        try:
            viewable.pop(id(self), None)
            self.returns.append(self.handle)
        except AttributeError:  # Ctrl-C cut __init__ short
            return

    def view(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], start: int = 0, writable: bool = True
    ) -> Array:
        """An array over this block, which holds the block for as long as any view of it lives."""
        viewable.setdefault(id(self), (self.segment, self.offset, self.size))
        lease = Lease(shape, dtype, self.segment.memory, self.offset + start)
        lease.block, lease.start, lease.is_lendable = self, start, False
        if not writable:
            lease.setflags(write=False)
        return lease.view(np.ndarray)


class Lease(np.ndarray[Any, Any]):
    """The root of every view of a block.

    NumPy shortens chains of `.base`, but never past an array of another type.
    """

    __slots__ = ("block", "is_lendable", "start")

    block: Block
    start: int  # within the block
    is_lendable: bool  # from `pb_utils.empty`, so a blocking BLS call need not copy it


def locate(array: Array) -> tuple[Lease, int] | None:
    """Find the lease under a contiguous array, and where in its block the array starts."""
    base: Any = array.base
    while type(base) is np.ndarray:
        base = base.base
    if type(base) is not Lease or not array.flags.c_contiguous or not hasattr(base, "block"):
        return None
    if array.nbytes == base.nbytes:
        return base, base.start
    return base, base.start + array.ctypes.data - base.ctypes.data
