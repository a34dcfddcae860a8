"""Work that grows with a request, done so that the loop goes on serving everyone else.

Work that holds the GIL is cut into pieces, with a `pause` before each. All such work on one loop
shares a few milliseconds of each turn, so twenty heavy requests hold it no longer than one does.
A small request never pauses, and so never waits in that line.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import lru_cache, partial
from time import perf_counter, sleep
from typing import Any, TypeVar

from pb_runtime.loop.threads import in_background

T = TypeVar("T")

SMALL = 8 << 10  # bytes that are parsed or encoded without a pause
PIECE = 64 << 10  # bytes that are parsed or encoded in one step
SMALL_COPY = 256 << 10  # bytes that are copied without a pause
LARGEST_COPY = 16 << 20  # bytes that are copied in one step
MANY = 256  # inputs, outputs or series that are handled in one step

_SHARE_SECONDS = 0.002
_HANDOVER_SECONDS = 1e-5
_MOST_THREADS = 2  # more would only take the cores from the loop


class _Turns:
    """One loop's line of paused tasks."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.waiting: deque[asyncio.Future[None]] = deque()
        self.is_taken = False
        self.share_ends = 0.0
        self.threads = asyncio.Semaphore(_MOST_THREADS)

    def pass_on(self) -> None:
        """Runs once in each turn of the loop, for as long as anyone waits."""
        while self.waiting:
            if not (waiter := self.waiting.popleft()).cancelled():
                # A busy loop drops the GIL too briefly for another thread to take it, and too
                # often for Python to force a switch. Without this, threads starve.
                sleep(_HANDOVER_SECONDS)
                waiter.set_result(None)
                self.loop.call_soon(self.pass_on)
                return
        self.is_taken = False


# An app may be served by several loops, as test clients do.
_turns_of = lru_cache(8)(_Turns)


async def pause() -> None:
    """Wait in line for a later turn of the loop, if this turn's share has been used."""
    turns = _turns_of(asyncio.get_running_loop())
    if not turns.is_taken:
        turns.is_taken = True
        turns.loop.call_soon(turns.pass_on)
    elif perf_counter() < turns.share_ends:
        return
    else:
        turns.waiting.append(waiter := turns.loop.create_future())
        await waiter
    turns.share_ends = perf_counter() + _SHARE_SECONDS


def at_once(work: Coroutine[Any, Any, T]) -> T:
    """The result of work that is too small to pause, for a caller such as a cache."""
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("small work has paused")


async def copied(nbytes: int, job: Callable[[], T]) -> T:
    """Run a job that lets go of the GIL, and takes about as long as copying `nbytes`.

    A long one runs on a thread, and goes on if its caller is cancelled. So the job itself must
    refer to every block and region that it touches.
    """
    if nbytes <= LARGEST_COPY:
        if nbytes > SMALL_COPY:
            await pause()
        return job()
    async with _turns_of(asyncio.get_running_loop()).threads:
        # No variable holds the future: its error refers to this frame, and would pin a block.
        return await asyncio.shield(asyncio.wrap_future(in_background(job)))


async def joined(parts: Sequence[bytes]) -> bytes:
    """A long join lets go of the GIL, as long as every part is `bytes`."""
    if len(parts) == 1:
        return parts[0]
    return await copied(sum(map(len, parts)), partial(b"".join, parts))


async def joined_text(parts: Iterable[str]) -> str:
    """`str.join` keeps the GIL. A local string grows in place, so this copies each part once."""
    text = ""
    for part in parts:
        await pause()
        text += part
    return text
