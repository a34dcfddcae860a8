"""The host's arena: every segment, one budget.

Segments are large and sparse, and only pages in use count against the budget.
The host is the only process that allocates in them. A stub allocates only in
its own small *outbox* segment, and asks the host for anything larger, so a
dead stub leaves no allocator behind and no stub can sit on another's memory.

The arena's lock covers bookkeeping only. Pages are reserved and discarded without it, so
`take` never waits for them. Every other way to get memory may block, and is therefore
never called under the runtime's lock.
"""

from __future__ import annotations

import gc
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pb_runtime.arena.allocator import PAGE, Allocator, Run, whole_pages
from pb_runtime.arena.block import Block
from pb_runtime.arena.devices import DevicePool
from pb_runtime.arena.forks import watch_forks
from pb_runtime.arena.segment import OFFSET_BITS, OFFSET_MASK, Segment
from pb_runtime.errors import ArenaFull, Code, InferenceError

T = TypeVar("T")

MIB = 1 << 20
SMALLEST_LIMIT = MIB
OUTBOX_SIZE = 2 * PAGE
_FIRST_SEGMENT = 64 * MIB
# In an overload, collections that do not help get this share of the time, after a first second.
_COLLECTING_SHARE = 0.05
_COLLECTING_BURST = 1.0


class Arena:
    """Safe from any thread."""

    def __init__(self, limit: int) -> None:
        watch_forks()
        self.limit = limit
        self.segments: list[Segment] = []
        self.returns: deque[int] = deque()
        # Tensors stop short of the limit, so that a full arena can still carry the
        # messages that report it and those that drain it.
        self._reserve = min(max(limit // 16, 4 * PAGE), 16 * MIB)
        self._charged = 0  # outboxes and slabs, which the allocator does not know of
        self.devices = DevicePool(self)
        self._by_id: dict[int, Segment] = {}
        self._ids = itertools.count(1)
        self._allocator = Allocator()
        self.lock = threading.RLock()
        self._in_use: list[Segment] = []  # those whose descriptors a thread is reserving pages in
        self._closed = False
        self._collection_due = 0.0

    def take(self, size: int, message: bool = False) -> Block | None:
        """A block of `size` bytes, if the pages for one are at hand. This never blocks."""
        with self.lock:
            self._reclaim()
            handle = None if self._closed else self._allocator.allocate(size, self._room(message))
            if handle is None or (segment := self._by_id.get(handle >> OFFSET_BITS)) is None:
                return None
            return Block(segment, handle, size, self.returns)

    def allocate(self, size: int, message: bool = False) -> Block:
        """Return a block of `size` bytes, or raise ArenaFull. A message may use the reserve."""
        block = self._try_allocate(size, message)
        if block is None and size <= self.limit:
            block = self.retry(partial(self._try_allocate, size, message))
        if block is None:
            raise self._full(size)
        return block

    def require_fit(self, size: int) -> None:
        """Raise ArenaFull if even an empty arena could not hold `size` bytes."""
        if size > self.limit:
            raise self._full(size)

    def retry(self, attempt: Callable[[], Block | None]) -> Block | None:
        """Collect garbage, since cycles and tracebacks pin leases, and try again."""
        if (now := time.monotonic()) < self._collection_due:
            gc.collect(1)  # full collections have lately been in vain; young garbage is cheap
            return attempt()
        started = time.thread_time()
        gc.collect()
        block = attempt()
        if block is None:
            earliest = max(self._collection_due, now - _COLLECTING_BURST / _COLLECTING_SHARE)
            self._collection_due = earliest + (time.thread_time() - started) / _COLLECTING_SHARE
        return block

    def _try_allocate(self, size: int, message: bool) -> Block | None:
        if (block := self.take(size, message)) is not None:
            return block
        pages = whole_pages(size)
        try:
            handle = self._reserve_pages(pages, message)
        except OSError as error:
            if error.errno is None:  # not the system's: a signal handler's TimeoutError, say
                raise
            problem = f"the system refused {size:,} bytes of shared memory: {error}"
            raise ArenaFull(problem) from None
        with self.lock:
            if handle is not None:
                self._allocator.add_warm(handle, pages)
            return self.take(size, message)

    def _reserve_pages(self, size: int, message: bool) -> int | None:
        if (taken := self._make_room(size, message, partial(self._take_cold, size))) is None:
            return None
        segment, handle = taken
        try:
            segment.reserve(handle & OFFSET_MASK, size)
        except BaseException:
            segment.discard(handle & OFFSET_MASK, size)
            with self.lock:
                self._allocator.refund(handle, size)
            raise
        finally:
            self._in_use.remove(segment)
        return handle

    def open_outbox(self, may_use_reserve: bool = True) -> Segment:
        """Make the segment in which one stub or connected process writes its messages."""
        segment_id = self.charge(OUTBOX_SIZE, may_use_reserve)
        try:
            segment = Segment.create(segment_id, OUTBOX_SIZE)
            segment.reserve(0, OUTBOX_SIZE)
        except BaseException:
            self.refund(OUTBOX_SIZE)
            raise
        return segment

    def close_outbox(self, segment: Segment) -> None:
        with self.lock:
            self._charged -= segment.size
            segment.close()

    def charge(self, size: int, message: bool = False) -> int:
        """Count a segment against the limit and return an id for it, or raise ArenaFull."""

        def count() -> int:
            self._charged += size
            return next(self._ids)

        if (segment_id := self._make_room(size, message, count)) is None:
            raise self._full(size)
        return segment_id

    def refund(self, size: int) -> None:
        with self.lock:
            self._charged -= size

    def usage(self) -> dict[str, int]:
        on_devices = self.devices.used()
        with self.lock:
            self._reclaim()
            return {
                "limit": self.limit,
                "used": self._allocator.used + on_devices,
                "committed": self._allocator.committed + self._charged,
            }

    def trim_idle(self) -> None:
        """Give back the pages that have stayed free since the previous call."""
        with self.lock:
            self._reclaim()
            runs = self._allocator.take_idle()
        self._discard(runs)

    def close(self) -> None:
        """Let go of every segment. Those that still have views live on until the last one goes."""
        with self.lock:
            self._closed = True
            self._reclaim()
            runs = self._allocator.take_free()
        self._discard(runs)
        with self.lock:
            for segment in self.segments:
                if segment not in self._in_use:  # which closes when that thread lets go of it
                    segment.close()
            self.segments.clear()
            self._by_id.clear()
        self.devices.close()

    def _room(self, message: bool) -> int:
        return self.limit - self._charged - (0 if message else self._reserve)

    def _discard(self, runs: list[Run]) -> None:
        for handle, size in runs:
            if segment := self._by_id.get(handle >> OFFSET_BITS):
                segment.discard(handle & OFFSET_MASK, size)
            with self.lock:
                self._allocator.add_cold(handle, size)

    def _reclaim(self) -> None:
        while self.returns:
            self._allocator.free(self.returns.popleft())

    def _make_room(self, size: int, message: bool, use: Callable[[], T]) -> T | None:
        """Call `use` under the lock once `size` more bytes fit the limit. None if they cannot."""
        while True:
            with self.lock:
                if self._closed:
                    raise InferenceError("the runtime is closed", Code.UNAVAILABLE)
                self._reclaim()
                room = self._room(message)
                if not self._allocator.has_room(size, room):
                    return None
                if self._allocator.committed + size <= room:
                    return use()
                runs = self._allocator.take_free()
            self._discard(runs)

    def _full(self, size: int) -> ArenaFull:
        used = self._allocator.used + self._charged
        return ArenaFull(
            f"the arena has no room for {size:,} bytes: {used:,} of its {self.limit:,} are in use"
            f" and {self._reserve:,} are kept for messages; drop results and tensors that are no"
            " longer needed, or raise arena_limit (the server's --arena-limit)"
        )

    def _take_cold(self, size: int) -> tuple[Segment, int]:
        while (handle := self._allocator.take_cold(size)) is None:
            # Doubling keeps segments few: each costs two descriptors in every process.
            usual = min(_FIRST_SEGMENT << len(self.segments), self.limit + -self.limit % PAGE)
            segment = Segment.create(next(self._ids), max(size, usual))
            self._by_id[segment.id] = segment
            self.segments.append(segment)
            self._allocator.add_cold(segment.base, segment.size)
        found = self._by_id.get(handle >> OFFSET_BITS)
        if found is None:  # a signal handler has closed the arena since this began
            raise InferenceError("the runtime is closed", Code.UNAVAILABLE)
        self._in_use.append(segment := found)
        return segment, handle
