"""The allocator's promises, under any order of allocations, frees and trims."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pb_runtime.arena.allocator import ALIGNMENT, PAGE, Allocator, whole_pages
from pb_runtime.arena.runs import Runs
from pb_runtime.arena.segment import OFFSET_BITS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
LIMIT = 24 * PAGE


class Pages:
    """An allocator with memory under it, as the arena drives it. It objects to double booking."""

    def __init__(self):
        self.allocator = Allocator()
        self.segments = {}
        self.backed = set()
        self.refuse = False

    def allocate(self, size):
        allocator, pages = self.allocator, whole_pages(size)
        if (handle := allocator.allocate(size, LIMIT)) or not allocator.has_room(pages, LIMIT):
            return handle
        if allocator.committed + pages > LIMIT:
            self.trim()
        while (start := allocator.take_cold(pages)) is None:
            number = len(self.segments) + 1
            self.segments[number] = max(pages, 8 * PAGE)
            allocator.add_cold(number << OFFSET_BITS, self.segments[number])
        if self.refuse:
            return allocator.refund(start, pages)
        assert not self.backed & self.under(start, pages)
        self.backed |= self.under(start, pages)
        allocator.add_warm(start, pages)
        return allocator.allocate(size, LIMIT)

    def trim(self):
        self.discard(self.allocator.take_free())

    def trim_idle(self):
        self.discard(self.allocator.take_idle())

    def discard(self, runs):
        for handle, size in runs:
            assert handle % PAGE == size % PAGE == 0
            assert self.under(handle, size) <= self.backed
            self.backed -= self.under(handle, size)
            self.allocator.add_cold(handle, size)

    def under(self, handle, size):
        number, offset = divmod(handle, 1 << OFFSET_BITS)
        assert offset + size <= self.segments[number]
        return set(range(handle // PAGE, (handle + size - 1) // PAGE + 1))


sizes = st.one_of(
    st.integers(0, 300),
    st.integers(0, PAGE),
    st.integers(PAGE, 12 * PAGE),
    st.sampled_from([ALIGNMENT, PAGE // 2, PAGE // 2 + 1, PAGE, PAGE + 1, LIMIT, LIMIT + 1]),
)
actions = st.sampled_from(["allocate"] * 4 + ["free"] * 3 + ["refuse", "trim", "trim_idle"])


@seeded
@given(st.lists(st.tuples(actions, sizes), min_size=10, max_size=80))
def test_blocks_never_overlap_keep_the_budget_and_all_return(steps):
    pages = Pages()
    allocator = pages.allocator
    live = []
    for action, size in steps:
        pages.refuse = action == "refuse"
        if action in ("allocate", "refuse"):
            handle = pages.allocate(size)
            if handle is not None:
                assert handle % ALIGNMENT == 0
                end = handle + max(size, 1)
                assert all(end <= start or stop <= handle for start, stop in live)
                live.append((handle, end))
        elif action != "free":
            getattr(pages, action)()
        elif live:
            allocator.free(live.pop(size % len(live))[0])
        assert all(pages.under(start, stop - start) <= pages.backed for start, stop in live)
        assert allocator.used <= allocator.committed == len(pages.backed) * PAGE <= LIMIT

    pages.refuse = False
    for handle, _ in live:
        allocator.free(handle)
    assert allocator.used == 0
    allocator.free(pages.allocate(LIMIT))
    pages.trim()
    assert (allocator.committed, pages.backed) == (0, set())


@pytest.mark.parametrize("size", [100, 3 * PAGE])
def test_a_freed_block_is_reused_while_it_is_warm(size):
    pages = Pages()
    allocator = pages.allocator
    handle = pages.allocate(size)
    committed = allocator.committed
    allocator.free(handle)
    assert pages.allocate(size) == handle
    assert allocator.committed == committed


def test_pages_go_back_only_when_they_stay_unused():
    pages = Pages()
    allocator = pages.allocator
    allocator.free(pages.allocate(8 * PAGE))
    for _ in range(3):
        pages.trim_idle()
        allocator.free(pages.allocate(2 * PAGE))
    assert allocator.committed == 2 * PAGE
    pages.trim_idle()
    pages.trim_idle()
    assert allocator.committed == 0


@seeded
@given(st.permutations(range(12)))
def test_neighbouring_runs_merge_in_any_order(order):
    runs = Runs()
    for index in order:
        runs.add(index * PAGE, PAGE)
    assert runs.take(12 * PAGE) == 0
    assert (runs.total, runs.take(1)) == (0, None)


def test_the_smallest_run_that_fits_is_taken():
    runs = Runs()
    for start, size in [(0, 50), (100, 10), (200, 20)]:
        runs.add(start, size)
    assert runs.take(15) == 200
