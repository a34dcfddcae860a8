"""Copying every thread's stack at one instant, before the model can run on.

Python may hand the GIL over between any two bytecodes, and a sampler that has just got it often
loses it at once. So the sleep and the copy are one chain of iterators, which runs no bytecode.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, repeat, starmap, takewhile, tee
from operator import attrgetter, itemgetter
from time import monotonic, sleep
from types import CodeType
from typing import Any, NamedTuple

# A frame's code, line, offset and builtins. The frame itself would keep the model's arrays alive.
FrameCopy = tuple[CodeType, int | None, int, dict[str, Any]]

copy_frame: Callable[[Any], FrameCopy] = attrgetter("f_code", "f_lineno", "f_lasti", "f_builtins")

# Until Python takes the GIL from the model, only a line that releases it can be sampled. So the
# wait is short, unless several threads are running and would pay for switching that often.
_SWITCH_ALONE, _SWITCH_AMONG_MANY = 20e-6, 1e-3


class Glimpse(NamedTuple):
    time: float
    stacks: dict[int, list[FrameCopy]]  # by thread, the innermost first


def glimpse(pause: float = 0, *, is_crowded: bool = False) -> Glimpse:
    """To pause, a thread must be inside `with switching`."""
    seen: list[Any] = []
    collects: list[bool] = []
    steps = [
        switching.nap(pause, _SWITCH_AMONG_MANY if is_crowded else _SWITCH_ALONE),
        # Before 3.12, a collection could start here, and run finalizers under Python's own lock.
        map(collects.append, _later(gc.isenabled)),
        _later(gc.disable),
        map(seen.append, chain(_later(monotonic), _later(dict, _stacks()))),
        starmap(gc.enable, compress([()], collects)),
    ]
    try:
        deque(chain(*steps), maxlen=0)
    except BaseException:  # an audit hook can forbid reading frames
        if any(collects):
            gc.enable()
        raise
    return Glimpse(*seen)


def _later(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    return starmap(function, [arguments])


def _stacks() -> Iterator[tuple[int, list[FrameCopy]]]:
    idents, frames = tee(chain.from_iterable(map(dict.items, _later(sys._current_frames))))
    # Each frame is followed by "f_back" without end, and `getattr` folds that into its callers.
    ways: Any = map(chain, zip(map(itemgetter(1), frames)), repeat(repeat("f_back")))
    callers: Any = map(partial(takewhile, bool), map(accumulate, ways, repeat(getattr)))
    copies: Any = map(list, map(partial(map, copy_frame), callers))
    return zip(map(itemgetter(0), idents), copies, strict=True)


class _Switching:
    """Python's switch interval, which the samplers of a process borrow and then put back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samplers = 0
        self._usual = 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._usual:
                os.register_at_fork(after_in_child=self._after_fork)
            if not self._samplers:
                # Python cuts it down to whole microseconds, so the value that it gave could shrink.
                self._usual = sys.getswitchinterval() + 1e-7
            self._samplers += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._samplers -= 1
            if not self._samplers:
                sys.setswitchinterval(self._usual)

    def nap(self, seconds: float, interval: float) -> Iterator[None]:
        """Once awake, a lone sampler sets the usual interval, to keep the GIL while it counts."""
        if seconds <= 0:
            return iter(())
        during = min(interval, self._usual)
        after = self._usual if self._samplers == 1 else during
        switch = sys.setswitchinterval
        return chain(_later(switch, during), _later(sleep, seconds), _later(switch, after))

    def _after_fork(self) -> None:
        if self._samplers:
            sys.setswitchinterval(self._usual)
        self._lock, self._samplers = threading.Lock(), 0


switching = _Switching()
