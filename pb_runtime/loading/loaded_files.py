"""What a version's files were when it was loaded, so that a restart brings back the same model.

Python sources are kept whole, in a file in memory that only the stubs read and write (see
`pb_stub/sources.py`). Other files may be huge, so a restart can only warn that they have changed.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from pb_runtime import linux
from pb_runtime.errors import Code, InferenceError
from pb_runtime.log import log
from pb_runtime.repository import ModelSource, lfs
from pb_runtime.repository.discovery import version_folders
from pb_runtime.repository.snapshot import Snapshot, take_snapshot

_MOST_NAMED = 10
_LONGEST_POINTER = 1024  # bytes, by Git LFS's specification


class LoadedFiles:
    sources = -1  # the descriptor that each stub inherits

    def __init__(self, source: ModelSource, version_dir: Path) -> None:
        self._source = source
        self._version_dir = version_dir
        self._before = self._look()
        self._loaded: Snapshot = {}
        self._reported: Snapshot = {}
        try:
            with open(linux.memfd_create("pb-sources"), "rb", buffering=0) as file:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
                # Not below 3, where a stub would take it for a standard stream that the host lacks.
                self.sources = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)
        except OSError as error:
            raise InferenceError(f"cannot keep its sources: {error}", Code.UNAVAILABLE) from None

    def remember(self) -> None:
        """Call this once the load is over, so that what the model writes as it loads is in."""
        self._loaded = self._reported = self._look()

    def are_unchanged(self) -> bool:
        """But for the config. A file that changed during the load may have been read either way."""
        changes = (self._before.items() - self._loaded.items()) | (
            self._loaded.items() ^ self._look().items()
        )
        return all(file == self._source.config_file for file, _ in changes)

    def accept_config(self) -> None:
        """The model has stayed through a load, so its config is the one that is on disk now."""
        if (file := self._source.config_file) is not None:
            self._loaded.pop(file, None)

    def warn_of_changes(self) -> None:
        if not self._loaded or (now := self._look()) == self._reported:
            return
        self._reported = now
        if changed := [str(file) for file, was in self._loaded.items() if now.get(file) != was]:
            rest = f" and {len(changed) - _MOST_NAMED} more" if changed[_MOST_NAMED:] else ""
            log.warning(
                "model '%s' restarts after these files have changed: %s. It keeps its config and"
                " the modules that it had imported, but whatever else it reads is as it is now."
                " Reload the model to use them all",
                self._source.name,
                ", ".join(changed[:_MOST_NAMED]) + rest,
            )

    def find_lfs_pointer(self) -> Path | None:
        for file, (_, size, _) in self._look().items():
            with suppress(OSError):
                if 0 < size <= _LONGEST_POINTER and lfs.is_pointer_file(file):
                    return file
        return None

    def close(self) -> None:
        fd, self.sources = self.sources, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close

    def _look(self) -> Snapshot:
        others = set(version_folders(self._source.directory).values()) - {self._version_dir}
        snapshot = take_snapshot(self._source)
        return {file: was for file, was in snapshot.items() if others.isdisjoint(file.parents)}
