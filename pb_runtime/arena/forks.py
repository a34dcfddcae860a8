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
from functools import cache

from pb_runtime import linux
from pb_runtime.arena.segment import Segment

# A process may have only some 65,000 mappings. With more blocks than this, the gaps between a
# segment's blocks are replaced too, so that each segment needs one mapping.
_MANY_BLOCKS = 1000

Extent = tuple[Segment, int, int]  # with an offset and a size

# By the id of each block that an array may view. A block takes itself out when it goes.
viewable: dict[int, Extent] = {}


@cache
def watch_forks() -> None:
    """Call this before any block is viewed."""
    forks = _Forks()
    os.register_at_fork(
        before=forks.before, after_in_parent=forks.in_parent, after_in_child=forks.in_child
    )


class _Copy:
    """Private memory that has the values of some neighbouring blocks."""

    _address = 0

    def __init__(self, extents: list[Extent]) -> None:
        self.extents = extents
        segment, first, _ = extents[0]
        base, start = segment.start_address, first // mmap.PAGESIZE * mmap.PAGESIZE
        self._original = base + start
        self._size = max(map(_end_of_pages, extents)) - start
        self._address = linux.map_private(self._size)
        for _, offset, size in extents:
            ctypes.memmove(self._address + offset - start, base + offset, size)

    def replace_original(self) -> None:
        linux.move_mapping(self._address, self._size, self._original)
        self._address = 0

    def __del__(self) -> None:
        if self._address:
            linux.unmap(self._address, self._size)


class _Forks:
    def __init__(self) -> None:
        self._copies: dict[int, list[_Copy]] = {}  # by thread, since several may fork at once

    def before(self) -> None:
        self._copies[threading.get_ident()] = _copy(_in_use())

    def in_parent(self) -> None:
        self._copies.pop(threading.get_ident(), None)

    def in_child(self) -> None:
        copies = self._copies.get(threading.get_ident(), [])
        copied = {id(extent) for copy in copies for extent in copy.extents}
        # Another thread may have made an array between `before` and the fork itself.
        late = [(each, _bytes_of(each).tobytes()) for each in _in_use() if id(each) not in copied]
        try:
            for copy in copies:
                copy.replace_original()
            # A late block may share a page with one that has been replaced, so all go again.
            for copy in _copy(_in_use()) if late else ():
                copy.replace_original()
        except OSError as error:
            os.write(2, f"a forked child cannot copy its parent's arrays: {error}\n".encode())
            os._exit(1)
        for extent, values in late:
            _bytes_of(extent)[:] = values
        self._copies.clear()
        viewable.clear()


def _in_use() -> list[Extent]:
    return [extent for extent in viewable.copy().values() if extent[2]]


def _bytes_of(extent: Extent) -> memoryview:
    segment, offset, size = extent
    return memoryview(segment.memory)[offset : offset + size]


def _copy(extents: list[Extent]) -> list[_Copy]:
    """One copy for each group of blocks, such that no two groups share a page."""
    groups: list[list[Extent]] = []
    segment, end = None, 0
    for extent in sorted(extents, key=lambda extent: (id(extent[0]), extent[1])):
        if extent[0] is not segment or (extent[1] >= end and len(extents) < _MANY_BLOCKS):
            groups.append([])
            segment, end = extent[0], 0
        groups[-1].append(extent)
        end = max(end, _end_of_pages(extent))
    return list(map(_Copy, groups))


def _end_of_pages(extent: Extent) -> int:
    end = extent[1] + extent[2]
    return end + -end % mmap.PAGESIZE
