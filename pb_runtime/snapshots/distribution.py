"""Many durations in little room: exact counts for a histogram, and a minute for percentiles.

The minute is cut into slices. Each counts its durations in bins that are 2% wide, so a percentile
is within 1% of a duration that occurred. A distribution never changes; folding makes a new one.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SLICE_SECONDS = 10
SLICES = 6  # the present one, and the five before it

_GROWTH = 1.02  # from one bin to the next


def present_slice() -> int:
    return int(time.monotonic() // SLICE_SECONDS)


class TimeSlice(NamedTuple):
    number: int
    bins: NDArray[np.int16]  # those that are not empty
    counts: NDArray[np.int64]


class Distribution(NamedTuple):
    """In nanoseconds. Only `unfolded` holds what has come since the last `fold`."""

    bounds: tuple[float, ...]
    within: tuple[int, ...]  # how many were at most each bound
    observations: int = 0
    total: int = 0
    slices: tuple[TimeSlice, ...] = ()
    unfolded: tuple[tuple[int, bytes], ...] = ()  # doubles, with the number of their slice

    @classmethod
    def empty(cls, bounds: Iterable[float]) -> Distribution:
        ordered = tuple(sorted(set(bounds)))
        return cls(ordered, (0,) * len(ordered))

    def plus(self, number: int, doubles: bytes) -> Distribution:
        return self._replace(unfolded=(*self.unfolded, (number, doubles))) if doubles else self

    def fold(self, present: int) -> Distribution:
        """Count what is unfolded, and drop the slices that are over a minute old."""
        if not (self.slices or self.unfolded):
            return self
        within, observations, total = self.within, self.observations, self.total
        slices = list(self.slices)
        for number, doubles in self.unfolded:
            values = np.sort(np.frombuffer(doubles))
            added = values.searchsorted(self.bounds, "right").tolist()
            within = tuple(old + new for old, new in zip(within, added, strict=True))
            observations, total = observations + len(values), total + int(values.sum())
            bins = np.ceil(np.log(np.maximum(values, 1)) / math.log(_GROWTH)).astype(np.int16)
            earlier = slices.pop() if slices and slices[-1].number == number else None
            slices.append(_with_bins(number, bins, earlier))
        recent = tuple(each for each in slices if each.number > present - SLICES)
        return Distribution(self.bounds, within, observations, total, recent)


def percentiles(folded: Iterable[Distribution], shares: Sequence[float]) -> list[float] | None:
    """The durations that those shares of the last minute's did not exceed. None if it had none."""
    if not (slices := [each for distribution in folded for each in distribution.slices]):
        return None
    bins = np.concatenate([each.bins for each in slices])
    running = np.bincount(bins, np.concatenate([each.counts for each in slices])).cumsum()
    # The rounding keeps 0.07 * 100, which is a little over 7, from choosing the eighth.
    ranks = [max(math.ceil(round(share * float(running[-1]), 6)), 1) for share in shares]
    return [_middle(index) for index in running.searchsorted(ranks).tolist()]


def _with_bins(number: int, bins: NDArray[np.int16], earlier: TimeSlice | None) -> TimeSlice:
    counts = np.bincount(bins, minlength=0 if earlier is None else int(earlier.bins[-1]) + 1)
    if earlier is not None:
        counts[earlier.bins] += earlier.counts
    used = counts.nonzero()[0]
    return TimeSlice(number, used.astype(np.int16), counts[used])


def _middle(index: int) -> float:
    return 2 * _GROWTH**index / (1 + _GROWTH) if index else 0.0
