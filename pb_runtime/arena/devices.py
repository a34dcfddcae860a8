"""The device half of the host's arena: slabs on each GPU, and which of their bytes are free.

A kernel can outlive the array that it was started on, so a block that has come
back is reused only after a synchronize. Freeing a slab that a stub has open is
undefined, so an idle one is recalled from its stubs, and goes with the last loan.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from pb_runtime.arena.block import Block
from pb_runtime.arena.runs import Runs
from pb_runtime.arena.segment import OFFSET_BITS, Segment
from pb_runtime.arena.slab import Slab, exported
from pb_runtime.errors import ArenaFull, Code, InferenceError
from pb_runtime.gpu import driver
from pb_runtime.gpu.driver import Allocation
from pb_runtime.gpu.errors import NO_IPC, OUT_OF_MEMORY, DeviceError
from pb_runtime.log import log

_ALIGNMENT = 256  # what cudaMalloc gives, and what DLPack asks for
_GRAIN = 2 << 20  # CUDA packs smaller allocations together, and would export their neighbours too
_USUAL_SLAB = 64 << 20


class Budget(Protocol):
    limit: int

    def charge(self, size: int) -> int:
        """Count a slab against the limit and return a segment id for it, or raise ArenaFull."""

    def refund(self, size: int) -> None: ...

    def retry(self, attempt: Callable[[], Block | None]) -> Block | None: ...


@dataclass
class _Space:
    slab: Slab
    device: int
    free: Runs = field(default_factory=Runs)
    unsettled: list[tuple[int, int]] = field(default_factory=list)  # free after a synchronize
    used: int = 0
    idle: bool = False  # nothing was in it at the last trim, nor has been since


class DevicePool:
    """Safe from any thread."""

    def __init__(self, budget: Budget) -> None:
        self.returns: deque[int] = deque()
        self.staged = False  # CUDA has no IPC here
        self._ipc_works = False  # once it is known to, a failure is only that slab's
        self._budget = budget
        self._spaces: dict[int, _Space] = {}
        self._live: dict[int, int] = {}
        self._lock = threading.Lock()

    def allocate(self, size: int, device: int) -> Block:
        """Return a block of `size` bytes on a device, or raise ArenaFull or DeviceError."""
        try:
            return self._allocate(size, device)
        except ArenaFull:
            if (block := self._budget.retry(partial(self._try_allocate, size, device))) is None:
                raise
            return block

    def device_at(self, gpu_key: int) -> int:
        keys = driver.current().keys()
        if gpu_key not in keys:
            raise InferenceError(
                f"the model's tensor is on the GPU whose UUID starts with {gpu_key:08x}, which the"
                " host cannot see; check the CUDA_VISIBLE_DEVICES of both",
                Code.UNSUPPORTED,
            )
        return keys.index(gpu_key)

    def used(self) -> int:
        with self._lock:
            self._reclaim()
            return sum(space.used for space in self._spaces.values())

    def retire_idle(self) -> list[Slab]:
        """Give up the slabs that have stayed empty since the previous call, for `recall`."""
        if not self._lock.acquire(False):  # its holder may be waiting for the device
            return []
        try:
            self._reclaim()
            retired = [space.slab for space in self._spaces.values() if space.idle]
            for slab in retired:
                del self._spaces[slab.id]
            for space in self._spaces.values():
                space.idle = not space.used
        finally:
            self._lock.release()
        for slab in retired:
            self._budget.refund(slab.size)
        return retired

    def close(self) -> None:
        """Let go of every slab. Those that still have views live on until the last one goes."""
        with self._lock:
            self._budget.refund(sum(space.slab.size for space in self._spaces.values()))
            self._spaces.clear()
            self._live.clear()

    def _try_allocate(self, size: int, device: int) -> Block | None:
        try:
            return self._allocate(size, device)
        except ArenaFull:
            return None

    def _allocate(self, size: int, device: int) -> Block:
        length = max(size + -size % _ALIGNMENT, _ALIGNMENT)
        with self._lock:
            self._reclaim()
            spaces = [space for space in self._spaces.values() if space.device == device]
            found = _take(spaces, length)
            if found is None and any(space.unsettled for space in spaces):
                driver.current().synchronize(device)
                for space in spaces:
                    while space.unsettled:
                        space.free.add(*space.unsettled.pop())
                found = _take(spaces, length)
            found = found or _take([self._grow(length, device)], length)
            assert found is not None
            space, handle = found
            space.used += length
            space.idle = False
            self._live[handle] = length
            return Block(space.slab, handle, size, self.returns)

    def _reclaim(self) -> None:
        while self.returns:
            handle = self.returns.popleft()
            if length := self._live.pop(handle, 0):
                space = self._spaces[handle >> OFFSET_BITS]
                space.used -= length
                space.unsettled.append((handle, length))

    def _grow(self, length: int, device: int) -> _Space:
        least = length + -length % _GRAIN
        # Powers of two keep a tensor that grows a little each time from costing a slab each time.
        usual = min(_USUAL_SLAB, self._budget.limit // 8 // _GRAIN * _GRAIN)
        roomy = max(usual, 1 << (least - 1).bit_length())
        try:
            slab = self._make_slab(roomy, device)
        except ArenaFull:
            if roomy == least:
                raise
            slab = self._make_slab(least, device)
        space = self._spaces[slab.id] = _Space(slab, device)
        space.free.add(slab.base, slab.size)
        return space

    def _make_slab(self, size: int, device: int) -> Slab:
        gpu_key = driver.current().keys()[device]
        slab_id = self._budget.charge(size)
        try:
            if not self.staged and (backing := self._export(size, device)):
                return Slab(slab_id, size, gpu_key, *backing)
            return Slab(slab_id, size, gpu_key, _staging(slab_id, size))
        except BaseException:
            self._budget.refund(size)
            raise

    def _export(self, size: int, device: int) -> tuple[Allocation, bytes] | None:
        try:
            allocation = Allocation(device, size)
        except DeviceError as error:
            if error.status == OUT_OF_MEMORY:
                raise ArenaFull(error.message) from None
            raise
        try:
            handle = driver.current().export(device, allocation.address)
            if not self._ipc_works:
                driver.current().probe(device, handle)
        except DeviceError as error:
            del allocation  # or the traceback would hold it
            if self._ipc_works or error.status not in NO_IPC:
                raise
            self.staged = True
            reason = error.message  # a record that held the error would pin our callers' blocks
            log.warning("device tensors go through the CPU, as CUDA has no IPC here: %s", reason)
            return None
        self._ipc_works = True
        exported[handle] = allocation
        return allocation, handle


def recall(slabs: list[Slab]) -> None:
    """Have the stubs close slabs that were retired. Call it under the runtime's lock."""
    for slab in slabs:
        for borrower in list(slab.borrowers):
            borrower.recall(slab)


def _take(spaces: list[_Space], length: int) -> tuple[_Space, int] | None:
    for space in spaces:
        if (handle := space.free.take(length)) is not None:
            return space, handle
    return None


def _staging(slab_id: int, size: int) -> Segment:
    try:
        segment = Segment.create(slab_id, size)
        segment.reserve(0, size)
    except OSError as error:
        raise ArenaFull(f"the system refused {size:,} bytes of shared memory: {error}") from None
    return segment
