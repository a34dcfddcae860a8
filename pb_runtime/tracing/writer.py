"""The one thread that writes traces. What it cannot keep up with is dropped, with a warning.

Queueing takes no lock, so it is safe under the runtime's.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pb_runtime.log import log
from pb_runtime.queues import Empty, SimpleQueue

OBJECT_BYTES = 4096  # about what a trace, or a tensor in one, takes besides its data
_MOST_BYTES = 64 << 20
_FLUSH_SECONDS = 5.0


class _TraceWriter:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], int]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._added = self._written = self._dropped = 0  # two in bytes, and one in traces

    def start(self) -> None:
        """Call it, without the runtime's lock, before a trace begins."""
        with self._starting:
            if self._thread is None:
                (thread := threading.Thread(target=self._run, name="pb-trace", daemon=True)).start()
                self._thread = thread

    def has_room(self, size: int) -> bool:
        """For a trace's tensors. They leave half of it to traces that have none."""
        return self._added - self._written + size <= _MOST_BYTES // 2

    def add(self, job: Callable[[], object], size: int = 0) -> None:
        if self._added - self._written > _MOST_BYTES:
            self._dropped += 1
        else:
            self._added += OBJECT_BYTES + size
            self._jobs.put((job, self._added))

    def flush(self, deadline: float) -> None:
        """Block until what is queued now has been written, but not for long."""
        if self._thread not in (None, threading.current_thread()):
            reached: SimpleQueue[None] = SimpleQueue()
            self._jobs.put((partial(reached.put, None), 0))
            with suppress(Empty):
                reached.get(timeout=min(max(deadline - time.monotonic(), 0.1), _FLUSH_SECONDS))

    def _run(self) -> None:
        while True:
            job, added = self._jobs.get()
            try:
                job()
            except Exception as error:
                log.exception("a trace could not be written", error)
            del job
            self._written = max(self._written, added)
            if self._dropped and self._written == self._added:
                dropped, self._dropped = self._dropped, 0
                log.warning("%d traces were dropped, because they came too fast", dropped)


_writer = _TraceWriter()
start, has_room, add, flush = _writer.start, _writer.has_room, _writer.add, _writer.flush
