"""The copies that one runtime uses, which no process may remove meanwhile."""

from __future__ import annotations

import fcntl
import os
import threading
from collections.abc import Container
from contextlib import suppress
from pathlib import Path


class Holds:
    """A hold is a shared lock on a copy's mark, so it also ends when its process dies."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._marks: dict[Path, int] = {}  # by the model's folder in the copy

    def take(self, directory: Path, mark: Path) -> None:
        """Call this in the model's turn."""
        self._release(directory)
        self._marks[directory] = descriptor = os.open(mark, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)
        if self.closed.is_set():
            self._release(directory)

    def keep_only(self, name: str, directories: Container[Path]) -> None:
        """Let go of a model's other copies."""
        for directory in list(self._marks):
            if directory.name == name and directory not in directories:
                self._release(directory)

    def close(self) -> None:
        self.closed.set()
        for directory in list(self._marks):
            self._release(directory)

    def _release(self, directory: Path) -> None:
        if (descriptor := self._marks.pop(directory, None)) is not None:
            with suppress(OSError):
                os.utime(descriptor)  # the time of its last use
            os.close(descriptor)
