"""How long a model's requests take.

A request only appends its durations to arrays. A chore takes them away, and a worker folds them
into distributions without the lock, so no request waits for that arithmetic.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

from pb_runtime.errors import InferenceError
from pb_runtime.loop.workers import Offload
from pb_runtime.snapshots import Latencies, histograms
from pb_runtime.snapshots.distribution import SLICES, Distribution, present_slice

_LOOK_SECONDS = 0.5
_MANY_DURATIONS = 2000  # fewer wait for the end of their slice
_MOST_MODELS = 64  # in one step


class LatencyLog:
    """One version's. Everything here runs under the lock."""

    __slots__ = ("_past", "_slice", "compute", "first_response", "queue", "request")

    def __init__(self, configured: histograms.Buckets, decoupled: bool) -> None:
        # Nanoseconds, as doubles: a stub reports its own time, and any number must fit.
        self.request, self.queue, self.compute = array("d"), array("d"), array("d")
        self.first_response = array("d")  # only a decoupled model's
        self._slice: int | None = None  # in which the arrays were first seen to hold something
        buckets = {**histograms.DEFAULT_BUCKETS, **configured}

        def empty(*families: str) -> Distribution:
            unit = histograms.nanoseconds_per_unit
            return Distribution.empty(
                bound * unit(each) for each in families for bound in buckets[each]
            )

        self._past = Latencies(
            buckets,
            empty(histograms.REQUEST, histograms.FIRST_RESPONSE),
            empty(histograms.QUEUE),
            empty(histograms.COMPUTE_INFER),
            empty(histograms.FIRST_RESPONSE) if decoupled else None,
        )

    def snapshot(self) -> Latencies:
        past = self._past
        if not (self.request or self.compute or self.first_response):
            return past
        number = present_slice() if self._slice is None else self._slice
        return Latencies(
            past.buckets,
            past.request.plus(number, self.request.tobytes()),
            past.queue.plus(number, self.queue.tobytes()),
            past.compute.plus(number, self.compute.tobytes()),
            past.streamed and past.streamed.plus(number, self.first_response.tobytes()),
        )

    def is_due(self, present: int) -> bool:
        """Whether it has durations to fold, or a slice to drop."""
        if self.request or self.compute or self.first_response:
            if self._slice is None:
                self._slice = present
            most = max(len(self.request), len(self.compute), len(self.first_response))
            return most >= _MANY_DURATIONS or self._slice < present
        slices = self._past.compute.slices or self._past.request.slices
        return bool(slices) and slices[-1].number <= present - SLICES

    def take(self) -> Latencies:
        """Empty the arrays. A snapshot goes on showing what they held."""
        self._past, self._slice = self.snapshot(), None
        del self.request[:], self.queue[:], self.compute[:], self.first_response[:]
        return self._past

    def settle(self, folded: Latencies) -> None:
        """Replace what the last `take` gave."""
        self._past = folded


class LatencyFolder:
    """A runtime's chore. One fold is under way at a time."""

    def __init__(self, logs: Callable[[], Iterable[LatencyLog]], offload: Offload) -> None:
        self._logs = logs
        self._offload = offload
        self._is_folding = False
        self._look_at = 0.0

    def __call__(self) -> None:
        if self._is_folding or (now := time.monotonic()) < self._look_at:
            return
        present = present_slice()
        due = list(islice((log for log in self._logs() if log.is_due(present)), _MOST_MODELS))
        if len(due) < _MOST_MODELS:
            self._look_at = now + _LOOK_SECONDS
        if due:
            taken, self._is_folding = [log.take() for log in due], True
            self._offload(lambda: [each.fold() for each in taken], partial(self._settle, due))

    def _settle(self, logs: list[LatencyLog], folded: list[Latencies] | InferenceError) -> None:
        self._is_folding = False
        if isinstance(folded, InferenceError):  # the next fold includes these durations
            raise folded
        for log, each in zip(logs, folded, strict=True):
            log.settle(each)
