"""Forming a batch from the front of a line of requests, by Triton's rules."""

from __future__ import annotations

from collections.abc import Iterable

from pb_runtime.repository import Config
from pb_runtime.request import Request


class BatchRule:
    def __init__(self, max_batch_size: int, settings: Config) -> None:
        """`settings` is a `dynamic_batching` or `oldest` block; with none, nothing is batched."""
        self.most = max(max_batch_size, 1) if settings else 1
        self._preferred = frozenset(settings.get("preferred_batch_size", ()))
        self._enough = max(self._preferred, default=self.most)
        self.delay_ns: int = settings.get("max_queue_delay_microseconds", 0) * 1000

    def choose(self, line: Iterable[Request], now_ns: int) -> tuple[list[Request], int]:
        """The batch to run now, or else no batch and the time to ask again."""
        batch: list[Request] = []
        size = preferred_count = 0
        can_grow = True
        for request in line:
            if batch and (
                size + request.batch_size > self.most or request.shapes != batch[0].shapes
            ):
                can_grow = False
                break
            batch.append(request)
            size += request.batch_size
            if size in self._preferred:
                preferred_count = len(batch)
        if not self.delay_ns:
            return batch[: preferred_count or None], 0
        due_ns = min(request.received_ns for request in batch) + self.delay_ns
        overdue = now_ns >= due_ns
        if preferred_count and not overdue:
            return batch[:preferred_count], 0
        if overdue or size >= self._enough or not can_grow:
            return batch, 0
        return [], due_ns
