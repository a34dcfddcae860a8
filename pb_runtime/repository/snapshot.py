"""What a model's files look like now, cheaply enough to ask every second. No file is opened."""

import os
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from .discovery import ModelSource, entries, is_clutter

# By path: inode, size, and the change time, which a copy that keeps dates still moves.
# A key of a bucket has no inode, and its ETag stands in for the time.
Snapshot = dict[Path, tuple[int, int, int]]

_STRAYS = ("*~", "#*#", "*.swp", "*.pyc", "README*", "test_*.py")
# What a model writes as it serves. To follow it would be to reload after every request.
_OUTPUT_FILES = ("*.log", "*.log.[0-9]*", "*.cache", "*.tmp", "*.lock", "*.pid", "nohup.out")
_OUTPUT_FOLDERS = ("log", "logs", "tmp", "cache", "*[-_]logs", "*[-_]cache")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def take_snapshot(source: ModelSource) -> Snapshot:
    if source.remote is not None:
        return {
            source.directory / path: (0, stamp.size, hash(stamp))
            for path, stamp in source.remote.files.items()
            if not any(map(is_clutter, path.split("/"))) and not _matches(Path(path), *_STRAYS)
        }
    if source.script is None:
        files = list(_walk(source.directory, set()))
    else:  # its folder may be anything, such as a home directory
        files = [file for file in entries(source.script.parent) if file.suffix == ".py"]
        files += [source.config_file] if source.config_file else []
    snapshot = {}
    for file in files:
        with suppress(OSError):  # a link to nothing, or a file that has just gone
            status = file.stat()
            snapshot[file] = (status.st_ino, status.st_size, status.st_ctime_ns)
    return snapshot


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in seen:  # links can form a circle
        return
    seen.add(real)
    held = entries(folder)
    if any(entry.name in _ENVIRONMENT_MARKS for entry in held):
        return
    for entry in held:
        if not os.path.isdir(entry):
            if not _matches(entry, *_STRAYS, *_OUTPUT_FILES):
                yield entry
        elif not _matches(entry, *_OUTPUT_FOLDERS) or os.path.exists(entry / "__init__.py"):
            yield from _walk(entry, seen)


def _matches(entry: Path, *patterns: str) -> bool:
    return any(fnmatch(entry.name, pattern) for pattern in patterns)
