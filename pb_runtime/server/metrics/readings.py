"""Figures that block while they are read, for the event loop, which must not."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

from pb_runtime.errors import InferenceError
from pb_runtime.loop.threads import in_background
from pb_runtime.server.core import outcome

T = TypeVar("T")

_PATIENCE_SECONDS = 1.0


class SharedReading(Generic[T]):
    """One thread reads, however many clients ask, and none while nobody does."""

    def __init__(self, read: Callable[[], T], kept_seconds: float, initial: T) -> None:
        self._read = read
        self._kept_seconds = kept_seconds
        self._latest = initial
        self._started_at = -math.inf
        self._job: Future[None] | None = None

    async def get(self) -> T:
        """If a new reading is slow, or there is no thread for it, this gives the one before.

        The patience is for each reading, so one that hangs delays only its first clients.
        """
        with suppress(InferenceError, asyncio.TimeoutError):
            if self._job is None or self._job.done():
                if time.monotonic() < self._started_at + self._kept_seconds:
                    return self._latest
                self._started_at = time.monotonic()
                self._job = in_background(self._refresh)
            if (left := self._started_at + _PATIENCE_SECONDS - time.monotonic()) > 0:
                await asyncio.wait_for(outcome(self._job), left)
        return self._latest

    def _refresh(self) -> None:
        self._latest = self._read()
