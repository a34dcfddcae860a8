"""One memfd file, mapped.

A segment never changes size and its mapping is never closed by hand: it lives
until the last array that views it is gone.
"""

from __future__ import annotations

import ctypes
import mmap
import os

from pb_runtime import linux

OFFSET_BITS = 40
OFFSET_MASK = (1 << OFFSET_BITS) - 1
# The kernel locks a file while it reserves or discards pages, so others get a turn this often.
_STEP = 16 << 20


class Segment:
    """The memory behind the handles `id << 40 | offset`."""

    fd = -1

    def __init__(self, segment_id: int, fd: int) -> None:
        """Map `fd`, and take ownership of it."""
        self.fd = fd
        self.id = segment_id
        self.base = segment_id << OFFSET_BITS
        self.memory = mmap.mmap(fd, 0)
        self.size = len(self.memory)

    @classmethod
    def create(cls, segment_id: int, size: int) -> Segment:
        """Make a sparse segment, sealed so that no process can shrink it under a mapping."""
        fd = linux.memfd_create(f"pb-arena-{segment_id}")
        try:
            os.ftruncate(fd, size)
            linux.seal_size(fd)
        except OSError:
            os.close(fd)
            raise
        return cls(segment_id, fd)

    @property
    def start_address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def reserve(self, offset: int, size: int) -> None:
        """Back a range with pages now, so that a shortage is an OSError and not a SIGBUS."""
        for start, length in _steps(offset, size):
            os.posix_fallocate(self.fd, start, length)

    def discard(self, offset: int, size: int) -> None:
        """Give a range's pages back to the kernel."""
        for start, length in _steps(offset, size):
            linux.discard_pages(self.start_address + start, length)

    def close(self) -> None:
        """Close the descriptor. The mapping stays usable."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


def _steps(offset: int, size: int) -> list[tuple[int, int]]:
    end = offset + size
    return [(start, min(_STEP, end - start)) for start in range(offset, end, _STEP)]
