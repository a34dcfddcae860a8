"""Making arrays in the arena behave across a fork as any NumPy array does.

A fork shares the arena's memory with the child, where it would copy the heap. So just before
a fork, the parent copies every block that an array may view. The child then moves those
copies over its shared mappings, so its arrays keep their addresses and their values, and
neither process sees the other's writes.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from functools import cache
from typing import Protocol

from pb_runtime import linux
from pb_runtime.arena.segment import Segment

# A process may have only some 65,000 mappings. With more blocks than this, the gaps between a
# segment's blocks are replaced too, so that each segment needs one mapping.
_MANY_BLOCKS = 1000


class Viewable(Protocol):
    """A block of the CPU's memory."""

    segment: Segment
    offset: int
    size: int


def keep_private(block: Viewable) -> None:
    """Give each child that is forked while `block` lives a copy of its own."""
    _forks().blocks[id(block)] = block


class _Copy:
    """Private memory that has the values of some neighbouring blocks."""

    _address = 0

    def __init__(self, blocks: list[Viewable]) -> None:
        self.blocks = blocks  # so that none of them is reused before the fork
        base = blocks[0].segment.start_address
        start = blocks[0].offset // mmap.PAGESIZE * mmap.PAGESIZE
        self._original = base + start
        self._size = max(map(_end_of_pages, blocks)) - start
        self._address = linux.map_private(self._size)
        for block in blocks:
            ctypes.memmove(self._address + block.offset - start, base + block.offset, block.size)

    def replace_original(self) -> None:
        linux.move_mapping(self._address, self._size, self._original)
        self._address = 0

    def __del__(self) -> None:
        if self._address:
            linux.unmap(self._address, self._size)


class _Forks:
    def __init__(self) -> None:
        self.blocks = weakref.WeakValueDictionary[int, Viewable]()
        self._copies: dict[int, list[_Copy]] = {}  # by thread, since several may fork at once

    def before(self) -> None:
        self._copies[threading.get_ident()] = _copy(self._living())

    def in_parent(self) -> None:
        self._copies.pop(threading.get_ident(), None)

    def in_child(self) -> None:
        copies = self._copies.get(threading.get_ident(), [])
        copied = {id(block) for copy in copies for block in copy.blocks}
        try:
            # Another thread may have made an array between `before` and the fork itself.
            late = [(b, _values(b)) for b in self._living() if id(b) not in copied]
            for copy in copies:
                copy.replace_original()
            _add_late(late, self._living())
        except OSError as error:
            os.write(2, f"a forked child cannot copy its parent's arrays: {error}\n".encode())
            os._exit(1)
        self._copies.clear()
        self.blocks.clear()

    def _living(self) -> list[Viewable]:
        blocks = (reference() for reference in self.blocks.valuerefs())
        return [block for block in blocks if block is not None and block.size]


def _values(block: Viewable) -> bytes:
    return block.segment.memory[block.offset : block.offset + block.size]


def _add_late(late: list[tuple[Viewable, bytes]], everything: list[Viewable]) -> None:
    """A late block may share a page with one that has been replaced, so all are copied again."""
    if late:
        for copy in _copy(everything):
            copy.replace_original()
        for block, values in late:
            block.segment.memory[block.offset : block.offset + block.size] = values


def _copy(blocks: list[Viewable]) -> list[_Copy]:
    return [_Copy(group) for group in _neighbours(blocks)]


def _neighbours(blocks: list[Viewable]) -> Iterable[list[Viewable]]:
    """The blocks in groups, such that no two groups share a page."""
    groups: list[list[Viewable]] = []
    segment, end = None, 0
    for block in sorted(blocks, key=lambda block: (id(block.segment), block.offset)):
        if block.segment is not segment or (block.offset >= end and len(blocks) < _MANY_BLOCKS):
            groups.append([])
            segment, end = block.segment, 0
        groups[-1].append(block)
        end = max(end, _end_of_pages(block))
    return groups


def _end_of_pages(block: Viewable) -> int:
    end = block.offset + block.size
    return end + -end % mmap.PAGESIZE


@cache
def _forks() -> _Forks:
    forks = _Forks()
    os.register_at_fork(
        before=forks.before, after_in_parent=forks.in_parent, after_in_child=forks.in_child
    )
    return forks
