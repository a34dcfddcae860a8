"""Downloading a model's files side by side, the large ones in ranges.

A file enters its copy's journal only once all of its ranges are on the disk.
"""

from __future__ import annotations

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from pathlib import Path

from pb_runtime.loop.threads import in_background

from .client import RemoteFolder, Stamp
from .copies import Copy
from .failures import FetchFailed
from .listing import is_empty_version
from .progress import shown

_RANGE_BYTES = 8 << 20
_THREADS = 8
# For all models together, since each request holds its range in memory.
_requests = threading.BoundedSemaphore(16)
_PROGRAM_MARKS = (b"#!", b"\x7fELF")


def download(
    remote: RemoteFolder, files: Mapping[str, Stamp], copy: Copy, closed: threading.Event
) -> None:
    """Nothing writes to the copy any more once this has returned or raised."""
    if files:
        with shown(str(remote.url), len(files), sum(s.size for s in files.values())) as advance:
            _Download(remote, files, copy, closed, advance).run()


class _Download:
    def __init__(
        self,
        remote: RemoteFolder,
        files: Mapping[str, Stamp],
        copy: Copy,
        closed: threading.Event,
        advance: Callable[[int], None],
    ) -> None:
        self._remote, self._copy, self._closed, self._advance = remote, copy, closed, advance
        self._ranges = deque(
            (path, start)
            for path, stamp in files.items()
            for start in range(0, stamp.size or 1, _RANGE_BYTES)
        )
        self._unwritten = Counter(path for path, _ in self._ranges)
        self._lock = threading.Lock()

    def run(self) -> None:
        workers = []
        try:
            for _ in range(min(_THREADS, len(self._ranges))):
                workers.append(in_background(self._work))
            wait(workers)
        finally:
            self._give_up()
            wait(workers)
        for worker in workers:
            worker.result()

    def _work(self) -> None:
        try:
            while job := self._next():
                with _requests:
                    if self._closed.is_set():
                        raise FetchFailed(f"the runtime closed while {self._remote.url} was read")
                    self._get(*job)
        except BaseException:
            self._give_up()
            raise

    def _next(self) -> tuple[str, int] | None:
        with self._lock:
            return self._ranges.popleft() if self._ranges else None

    def _give_up(self) -> None:
        with self._lock:
            self._ranges.clear()

    def _get(self, path: str, start: int) -> None:
        client, url, stamp = self._remote.client, self._remote.url / path, self._remote.files[path]
        file = self._copy.directory / path
        file.parent.mkdir(parents=True, exist_ok=True)
        if stamp.size:
            content = client.read(url, stamp, start, min(start + _RANGE_BYTES, stamp.size))
            _write(file, start, content)
            self._advance(len(content))
        elif not is_empty_version(path, stamp) and client.is_file(url):
            file.touch()
        else:
            file.mkdir()
        with self._lock:
            self._unwritten[path] -= 1
            if not self._unwritten[path]:
                self._copy.record(path, stamp)


def _write(file: Path, start: int, content: memoryview) -> None:
    with open(os.open(file, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as stream:
        stream.seek(start)
        stream.write(content)
        stream.flush()
        os.fdatasync(stream)
    # A bucket keeps no permissions, and a model may run a program that lies in its folder.
    if not start and bytes(content[:4]).startswith(_PROGRAM_MARKS):
        file.chmod(0o755)
