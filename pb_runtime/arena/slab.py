"""A segment of device memory: one cudaMalloc of the host's, exported once.

A stub opens a slab when it first needs the bytes, so one that only passes tensors
on needs no CUDA. Where CUDA has no IPC a slab is *staged*: its bytes lie in a
memfd, and each reader uploads a copy of its own.
"""

from __future__ import annotations

import threading
import weakref
from typing import Protocol

import numpy as np

from pb_runtime.arena.block import Array, Block
from pb_runtime.arena.segment import OFFSET_BITS, OFFSET_MASK, Segment
from pb_runtime.gpu import driver
from pb_runtime.gpu.driver import Allocation
from pb_runtime.gpu.errors import DeviceError

# This process's own slabs, by their IPC handles.
exported: weakref.WeakValueDictionary[bytes, Allocation] = weakref.WeakValueDictionary()


class Borrower(Protocol):
    def recall(self, slab: Slab) -> None:
        """Have the stub close the slab, and then release its `own_handle`."""


class Slab(Segment):
    def __init__(
        self,
        slab_id: int,
        size: int,
        gpu_key: int,
        backing: Allocation | Segment | None,
        ipc_handle: bytes = b"",
    ) -> None:
        """`backing` is the host's allocation, a staged slab's memfd, or None until it is opened."""
        self.id = slab_id
        self.base = slab_id << OFFSET_BITS
        self.size = size
        self.gpu_key = gpu_key
        self.ipc_handle = ipc_handle
        self.staging = backing if isinstance(backing, Segment) else None
        # No block starts here. A stub has this on loan for as long as it may have the slab open.
        self.own_handle = self.base | OFFSET_MASK
        self.borrowers: weakref.WeakSet[Borrower] = weakref.WeakSet()
        self.mapped = 0  # the address, once it has one in this process
        self._backing = backing
        self._opening = threading.Lock()
        if isinstance(backing, Segment):
            self.mapped = np.frombuffer(backing.memory, np.uint8).ctypes.data
        elif backing is not None:
            self.mapped = backing.address

    @property
    def device(self) -> int:
        keys = driver.current().keys()
        if self.gpu_key not in keys:
            raise DeviceError(
                f"the tensor is on the GPU whose UUID starts with {self.gpu_key:08x}, which this"
                " process cannot see; check its CUDA_VISIBLE_DEVICES"
            )
        return keys.index(self.gpu_key)

    def address(self) -> int:
        if not self.mapped:
            with self._opening:
                self.mapped = self.mapped or driver.current().open(self.device, self.ipc_handle)
        return self.mapped

    def read(self, offset: int, target: Array) -> None:
        """Fill a contiguous array. A copy to the CPU's memory has ended when it returns."""
        if target.nbytes:
            source = self.address() + offset
            driver.current().copy(self.device, target.ctypes.data, source, target.nbytes)

    def unmap(self) -> None:
        """In a stub, once it holds no block of the slab."""
        if self.mapped and self._backing is None:
            driver.current().close(self.device, self.mapped)
            self.mapped = 0


class DeviceLease:
    """The root of every view of a device block.

    Frameworks hand back bare addresses, so a lease that should be recognised is listed by its own.
    """

    def __init__(self, block: Block, address: int, writable: bool) -> None:
        self.block = block
        self.address = address
        self.writable = writable

    def enlist(self) -> None:
        with _listing:
            _leases.setdefault(self.address, self)


_leases: weakref.WeakValueDictionary[int, DeviceLease] = weakref.WeakValueDictionary()
_listing = threading.RLock()


def find_lease(address: int, size: int) -> DeviceLease | None:
    """The listed lease whose block has all of these bytes."""
    with _listing:
        exact = _leases.get(address)
        candidates = list(_leases.values()) if exact is None else [exact]
    for lease in candidates:
        if lease.address <= address and address + size <= lease.address + lease.block.size:
            return lease
    return None
