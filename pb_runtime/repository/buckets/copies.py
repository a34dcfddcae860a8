"""One model's copies on disk, which any number of processes share.

    MODEL/lock                    exclusive, to make or remove a copy
    MODEL/STATE-RANDOM/in-use     shared, for as long as a model runs from the copy
    MODEL/STATE-RANDOM/journal    a line for each file that has arrived whole
    MODEL/STATE-RANDOM/files/NAME/...

A copy is of one state of the bucket, and once whole it is never written to again. It is served
only if every file is as the journal says, so neither a crash nor a model's own edit gets through.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from .client import Stamp

_MARK = "in-use"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Copy:
    def __init__(self, home: Path, name: str) -> None:
        self.home = home
        self.directory = home / "files" / name
        self.mark = home / _MARK

    def intact(self, wanted: Mapping[str, Stamp]) -> set[str]:
        """The paths at which it has the content that is wanted."""
        found = set()
        with suppress(FileNotFoundError), (self.home / "journal").open("rb") as journal:
            for line in journal:
                # A line may be torn, and a file may be gone.
                with suppress(OSError, TypeError, ValueError):
                    path, stamp, look = json.loads(line)
                    if wanted.get(path) == tuple(stamp) and _look(self.directory / path) == look:
                        found.add(path)
        return found

    def record(self, path: str, stamp: Stamp) -> None:
        """Call this once the file is whole and on the disk."""
        line = json.dumps([path, stamp, _look(self.directory / path)])
        with (self.home / "journal").open("a") as journal:
            journal.write(f"{line}\n")

    def take(self, other: Copy, path: str, stamp: Stamp) -> None:
        source, target = other.directory / path, self.directory / path
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError:  # not every volume has hard links
            shutil.copy2(source, target)
        self.record(path, stamp)


class Shelf:
    """All the copies of one model. Use its other methods only in its `turn`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def turn(self, waits: bool = True) -> Iterator[None]:
        """Unless it `waits`, it raises BlockingIOError while the turn is another's."""
        self.folder.mkdir(exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a fork may have inherited the descriptor

    def homes(self, state: str = "*") -> list[Path]:
        return sorted(self.folder.glob(f"{state}-*"))

    def new_home(self, state: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{state}-", dir=self.folder))

    def clear(self, keep: Path | None = None, idle_seconds: float = 0) -> None:
        """Remove the copies that nobody has used for so long."""
        for home in set(self.homes()) - {keep}:
            with suppress(OSError), (home / _MARK).open("a") as mark:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not idle_seconds or time.time() - os.path.getmtime(mark.name) > idle_seconds:
                    shutil.rmtree(home, ignore_errors=True)


def _look(file: Path) -> list[int]:
    """Not the change time, which each new hard link moves."""
    status = file.stat()
    return [] if file.is_dir() else [status.st_size, status.st_mtime_ns]
