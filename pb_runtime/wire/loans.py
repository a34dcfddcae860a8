"""The borrower's side of the arena: what a stub or a connected process has mapped, and holds.

The host reuses a block as soon as it is released, while the borrower's kernels may
still be running on it. So a release waits for the device, and is retried if that fails.
"""

from __future__ import annotations

import os
import struct
from collections import deque
from collections.abc import Callable

from pb_runtime.arena.block import Block
from pb_runtime.arena.forks import viewable, watch_forks
from pb_runtime.arena.segment import OFFSET_BITS, Segment
from pb_runtime.arena.slab import Slab, exported
from pb_runtime.gpu import driver
from pb_runtime.gpu.errors import DeviceError
from pb_runtime.wire.doorbell import MAX_RELEASES
from pb_runtime.wire.structs import Doorbell, SlabShm

_HANDLE = struct.Struct("<Q")
_MOST_RETRIES = 100  # for each doorbell; a full one would be followed by another at once


class Loans:
    def __init__(self, on_device_failure: Callable[[], object] = lambda: None) -> None:
        watch_forks()
        self.segments: dict[int, Segment] = {}
        self.releases: deque[int] = deque()  # which ride on the next doorbell
        self._on_device_failure = on_device_failure
        self._slabs: dict[int, Slab] = {}
        self._withheld: deque[int] = deque()

    def map(self, segment_id: int, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.segments[segment_id] = Segment(segment_id, fd)

    def admit_slab(self, slab_id: int, datagram: bytes) -> None:
        size, gpu_key, staged, handle = SlabShm.unpack_from(datagram, Doorbell.size)
        # A borrower in the host's process cannot open the host's handle, and has no need to.
        backing = self.segments[slab_id] if staged else exported.get(handle)
        slab = Slab(slab_id, size, gpu_key, backing, handle)
        self._slabs[slab_id] = self.segments[slab_id] = slab

    def recall_slab(self, slab_id: int) -> None:
        self.releases.append(self._slabs[slab_id].own_handle)

    def resolve(self, handle: int, size: int) -> Block:
        """Take up a loan. It is released when the block is no longer referenced."""
        block = Block(self.segments[handle >> OFFSET_BITS], handle, size, self.releases)
        if type(block.segment) is Segment:  # a child may ask a tensor for its values later
            viewable[id(block)] = (block.segment, block.offset, size)
        return block

    def take_releases(self) -> bytes:
        """As many as one doorbell carries. Call it under the lock that orders what is sent."""
        releases = self.releases
        handles: list[int] = []
        while releases and len(handles) < MAX_RELEASES:
            handles.append(releases.popleft())
        if self._slabs:
            count, handles = len(handles), self._settle(handles)
            if len(handles) < count:
                self._on_device_failure()
        return b"".join(map(_HANDLE.pack, handles))

    def _settle(self, handles: list[int]) -> list[int]:
        """Those of these releases that are safe to send."""
        held_up: set[int] = set()
        for slab_id in {handle >> OFFSET_BITS for handle in handles} & self._slabs.keys():
            try:
                self._finish_with(self._slabs[slab_id], handles)
            except DeviceError:
                held_up.add(slab_id)
        self._withheld += [handle for handle in handles if handle >> OFFSET_BITS in held_up]
        for _ in range(min(len(self._withheld), _MOST_RETRIES)):
            self.releases.append(self._withheld.popleft())
        return [handle for handle in handles if handle >> OFFSET_BITS not in held_up]

    def _finish_with(self, slab: Slab, handles: list[int]) -> None:
        if slab.mapped and not slab.staging:
            driver.current().synchronize(slab.device)
        if slab.own_handle in handles:
            slab.unmap()
            del self._slabs[slab.id], self.segments[slab.id]
