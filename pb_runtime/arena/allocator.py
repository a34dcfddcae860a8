"""Which addresses are free. No I/O, no lock, and no state in shared memory.

Small blocks come from power-of-two size classes, each cut from whole pages.
Large blocks are runs of pages. A free page is *warm* (still backed by memory,
and counted against the budget) or *cold*. Warm pages go out first, because
faulting a page in costs more than copying it.

Warming and cooling pages is slow, so the arena does that without its lock. Meanwhile the
pages are in neither set: the arena takes them from one, and then adds them to the other.
"""

from __future__ import annotations

from collections import Counter

from pb_runtime.arena.runs import Runs

ALIGNMENT = 64
# A multiple of every page size that Linux uses.
PAGE = 64 * 1024


def rounded(size: int) -> int:
    """The bytes that a block of `size` takes up."""
    if size > PAGE // 2:
        return size + -size % PAGE
    return 1 << (size - 1).bit_length() if size > ALIGNMENT else ALIGNMENT


def whole_pages(size: int) -> int:
    """The bytes of fresh pages that a block of `size` needs."""
    return max(rounded(size), PAGE)


Run = tuple[int, int]  # the first handle of some pages, and their size


class Allocator:
    def __init__(self) -> None:
        self.used = 0
        self.committed = 0
        self._live: dict[int, int] = {}
        self._classes: dict[int, list[int]] = {
            1 << bits: [] for bits in range(ALIGNMENT.bit_length() - 1, PAGE.bit_length() - 1)
        }
        self._warm = Runs()
        self._cold = Runs()
        # The least that `_warm` has held since the last `take_idle`: nobody needed that much.
        self._idle = 0

    def allocate(self, size: int, limit: int) -> int | None:
        """A handle to `size` warm bytes. None if there are none, or `limit` bytes are taken."""
        handle: int | None
        size = rounded(size)
        if size < PAGE:
            free = self._classes[size]
            if not free:
                page = self._take_warm(PAGE, limit)
                if page is None:
                    return None
                free.extend(range(page + PAGE - size, page - 1, -size))
            handle = free.pop()
        else:
            handle = self._take_warm(size, limit)
            if handle is None:
                return None
        self._live[handle] = size
        self.used += size
        return handle

    def free(self, handle: int) -> None:
        size = self._live.pop(handle)
        self.used -= size
        if size < PAGE:
            self._classes[size].append(handle)
        else:
            self._warm.add(handle, size)

    def has_room(self, size: int, limit: int) -> bool:
        """Whether `size` more bytes fit within `limit`, if every free page is given back."""
        if self.committed - self._warm.total + size > limit:
            self._gather_pages()
        return self.committed - self._warm.total + size <= limit

    def take_cold(self, size: int) -> int | None:
        """Pages to reserve, and then to pass to `add_warm`, or to `refund` if that fails."""
        handle = self._cold.take(size)
        if handle is not None:
            self.committed += size
        return handle

    def add_warm(self, handle: int, size: int) -> None:
        self._warm.add(handle, size)

    def refund(self, handle: int, size: int) -> None:
        self.committed -= size
        self._cold.add(handle, size)

    def take_idle(self) -> list[Run]:
        """The pages that have stayed free since the previous call, to discard and `add_cold`."""
        runs = self._take_to_cool(self._idle)
        self._gather_pages()
        self._idle = self._warm.total
        return runs

    def take_free(self) -> list[Run]:
        """As `take_idle`, with every free page."""
        self._gather_pages()
        self._idle = 0
        return self._take_to_cool(self._warm.total)

    def add_cold(self, handle: int, size: int) -> None:
        self._cold.add(handle, size)

    def _take_warm(self, size: int, limit: int) -> int | None:
        handle = self._warm.take(size) if self.has_room(size, limit) else None
        self._idle = min(self._idle, self._warm.total)
        return handle

    def _gather_pages(self) -> None:
        """Turn each page whose small blocks are all free back into a warm page."""
        for size, free in self._classes.items():
            if len(free) * size < PAGE:
                continue
            counts = Counter(handle // PAGE for handle in free)
            empty = {page for page, count in counts.items() if count * size == PAGE}
            free[:] = [handle for handle in free if handle // PAGE not in empty]
            for page in empty:
                self._warm.add(page * PAGE, PAGE)

    def _take_to_cool(self, amount: int) -> list[Run]:
        runs = []
        while amount > 0 and (run := self._warm.take_tail(amount)):
            runs.append(run)
            self.committed -= run[1]
            amount -= run[1]
        return runs
