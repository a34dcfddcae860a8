"""A client's POSIX shared memory.

Its owner can shrink it at any time, and touching a mapping past the end is SIGBUS.
So only the kernel touches it: bytes move by system call, which comes up short instead.
"""

from __future__ import annotations

import mmap
import os
import stat
import weakref
from contextlib import suppress
from functools import cached_property
from typing import Any

import posix_ipc

from pb_runtime.arena.block import Block
from pb_runtime.arena.copying import CHUNK, WORTH_A_THREAD, share
from pb_runtime.arena.source import BlockSource
from pb_runtime.errors import InferenceError
from pb_runtime.server.plan import Input
from pb_runtime.server.refusals import invalid
from pb_runtime.server.tensors import blank
from pb_runtime.wire.tensor import INLINE_LIMIT, WireTensor

# Each mapping costs a second descriptor, which the limit on regions does not count.
_MOST_MAPPED = 64
_mapped: weakref.WeakSet[SystemRegion] = weakref.WeakSet()


class SystemRegion:
    kind = "system"

    def __init__(self, name: str, key: str, offset: int, byte_size: int) -> None:
        try:
            if "\0" in key:
                raise ValueError("a key cannot hold a NUL")
            self._fd: int = posix_ipc.SharedMemory(key).fd
        except (posix_ipc.Error, OSError, ValueError) as error:
            raise invalid(
                f"Unable to open shared memory region: '{key}': {error}. The client and the"
                " server must share /dev/shm, as containers do with --ipc=host"
            ) from None
        weakref.finalize(self, os.close, self._fd)
        self._name, self._key, self._offset, self.byte_size = name, key, offset, byte_size
        facts = os.fstat(self._fd)
        if not stat.S_ISREG(facts.st_mode) or offset + byte_size > facts.st_size:
            raise invalid(
                f"Invalid shared memory region: '{key}' has {facts.st_size} bytes, too few for"
                f" {byte_size} from offset {offset}; failed to register shared memory region"
                f" '{name}'"
            )

    def status(self) -> dict[str, Any]:
        return {"key": self._key, "offset": self._offset, "byte_size": self.byte_size}

    def read(self, arena: BlockSource, spec: Input, offset: int) -> WireTensor:
        start, nbytes = self._check(offset, spec.nbytes), spec.nbytes
        if nbytes <= INLINE_LIMIT:
            data = os.pread(self._fd, nbytes, start)
            if len(data) < nbytes:
                raise self._shrunk()
            return WireTensor(spec.name, spec.dtype, spec.shape, nbytes, data)
        tensor, room = blank(arena.allocate(spec.nbytes), spec)
        if not _read_all(self._fd, room, start):
            raise self._shrunk()
        return tensor

    def write(self, tensor: WireTensor, offset: int) -> None:
        start, data = self._check(offset, tensor.nbytes), memoryview(tensor.buffer())
        if len(data) >= WORTH_A_THREAD and self._write_on_two_cores(tensor, start):
            return
        try:
            while data:
                count = os.pwrite(self._fd, data, start)
                data, start = data[count:], start + count
        except OSError as error:  # a sparse object in a full /dev/shm
            message = f"cannot write to shared memory region '{self._name}': {error.strerror}"
            raise invalid(message) from None

    def _write_on_two_cores(self, tensor: WireTensor, start: int) -> bool:
        """Writes to one file take turns, so this reads the arena's file into a mapping instead.

        If that fails, a plain write finds out why.
        """
        block = tensor.data
        if not isinstance(block, Block) or tensor.slab() is not None or self._mapping is None:
            return False
        room = self._mapping[start : start + tensor.nbytes]
        if _read_all(block.segment.fd, room, block.offset + tensor.start):
            return True
        self._check(start - self._offset, tensor.nbytes)
        return False

    @cached_property
    def _mapping(self) -> memoryview | None:
        """Only ever a system call's buffer."""
        if len(_mapped) < _MOST_MAPPED:
            _mapped.add(self)
            with suppress(OSError, ValueError):  # nothing to map it with, or it has just shrunk
                return memoryview(mmap.mmap(self._fd, self._offset + self.byte_size))
        return None

    def _check(self, offset: int, nbytes: int) -> int:
        """Where a range starts in the object. Writing past its end would make it grow again."""
        facts = os.fstat(self._fd)
        if not facts.st_nlink:
            raise invalid(
                f"shared memory region '{self._name}' was unlinked after it was registered, so"
                f" '{self._key}' no longer names it; unregister it, and register the new one"
            )
        if self._offset + offset + nbytes > facts.st_size:
            raise self._shrunk()
        return self._offset + offset

    def _shrunk(self) -> InferenceError:
        return invalid(
            f"shared memory region '{self._name}' has shrunk: '{self._key}' now has"
            f" {os.fstat(self._fd).st_size} bytes, but {self._offset + self.byte_size}"
            " were registered"
        )


def _read_all(fd: int, room: memoryview, start: int) -> bool:
    """False if the file ends too soon, or a part of `room` is gone."""
    if len(room) < WORTH_A_THREAD:
        return os.preadv(fd, [room], start) == len(room)
    counts: list[int] = []

    def read(at: int) -> None:
        with suppress(OSError):
            counts.append(os.preadv(fd, [room[at : at + CHUNK]], start + at))

    share(read, ((at,) for at in range(0, len(room), CHUNK)))
    return sum(counts) == len(room)
