"""The folder in the user's cache where environments are made, each once.

An environment counts only once its marker exists, and a file lock makes threads and processes
take turns, so an interrupted attempt is simply started again. It is made where it will be used,
since its files hold their own paths. Using a finished one writes nothing.
"""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CHUNK = 1 << 20
_RETRY_SECONDS = 0.05


def make_once(
    key: str, make: Callable[[Path], object], while_waiting: Callable[[], None] = lambda: None
) -> Path:
    """The folder that `make` has filled, now or earlier. `while_waiting` may raise to give up."""
    folder = _cache() / key
    marker = folder.with_suffix(".complete")
    if marker.exists() and folder.is_dir():
        return folder
    with _locked(folder.with_suffix(".lock"), while_waiting):
        if not (marker.exists() and folder.is_dir()):
            marker.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            try:
                make(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            marker.touch()
    return folder


def digest_of(file: Path) -> str:
    """Of the content, so that copies share a folder. A link remembers it for a large file."""
    status = file.stat()
    memo = _cache() / f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}.seen"
    with suppress(OSError):
        return os.readlink(memo)
    content = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(CHUNK):
            content.update(chunk)
    digest = content.hexdigest()[:32]
    if status.st_size > CHUNK:
        with suppress(OSError):  # the cache may be read-only
            memo.parent.mkdir(0o700, parents=True, exist_ok=True)
            memo.symlink_to(digest)
    return digest


def _cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    return home / "pb-runtime/environments"


@contextmanager
def _locked(file: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        lock = file.open("w")
    except OSError as error:
        raise ValueError(
            f"cannot write in {file.parent}: {error.strerror};"
            " set XDG_CACHE_HOME to a writable folder"
        ) from None
    with lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            while_waiting()
            time.sleep(_RETRY_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a fork of the host may hold the descriptor too
