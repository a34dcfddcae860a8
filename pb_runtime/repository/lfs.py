"""Git LFS pointers: what a clone made without git-lfs has in place of each large file."""

from pathlib import Path

_START = b"version https://git-lfs.github.com/spec/"

POINTER = "it is a Git LFS pointer, not the real file; run `git lfs pull` in its repository"


def is_pointer(data: bytes) -> bool:
    return data.startswith(_START)


def is_pointer_file(path: Path) -> bool:
    with path.open("rb") as stream:
        return is_pointer(stream.read(len(_START)))
