"""Unpacking an environment's tar archive, once, into the user's cache.

Nothing is written outside the archive's own folder: names are checked, and links are made
last, so no file is written through one. A folder counts only once its marker exists, and
a file lock makes processes take turns, so an interrupted attempt is simply started again.
"""

import fcntl
import hashlib
import os
import shutil
import tarfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pb_runtime.log import log

from . import lfs

_CHUNK = 1 << 20


def unpack_once(archive: Path, finish: Callable[[Path], object]) -> Path:
    """The folder that holds the archive's files. Raises ValueError or OSError."""
    if lfs.is_pointer_file(archive):
        raise ValueError(lfs.POINTER)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    cache /= "pb-runtime/environments"
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"cannot make {cache}: {error.strerror}; set XDG_CACHE_HOME to a writable folder"
        ) from None
    folder = cache / _digest(archive, cache)
    marker = folder.with_suffix(".complete")
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (marker.exists() and folder.is_dir()):
            log.info("unpacking %s into %s", archive, folder)
            marker.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            try:
                _extract(archive, folder)
                finish(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            marker.touch()
    return folder


def _digest(archive: Path, cache: Path) -> str:
    """Of the content, so that copies share a folder. A link remembers it for an unchanged file."""
    status = archive.stat()
    memo = cache / f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}.seen"
    if not memo.is_symlink():
        digest = hashlib.sha256()
        with archive.open("rb") as stream:
            while chunk := stream.read(_CHUNK):
                digest.update(chunk)
        with suppress(FileExistsError):
            memo.symlink_to(digest.hexdigest()[:32])
    return os.readlink(memo)


def _extract(archive: Path, folder: Path) -> None:
    """Not `extractall`: its safe filter is missing from older Pythons, and refuses venvs' links."""
    folder.mkdir()
    links: dict[Path, str] = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                path = _inside(folder, member.name)
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if member.issym():
                    links[path] = member.linkname
                elif not member.isdir():
                    _write(tar, member, path, folder)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise ValueError(
            f"it is not a whole .tar, .tar.gz, .tar.bz2 or .tar.xz ({reason})"
        ) from None
    for path, target in links.items():
        if path.exists():
            raise ValueError(f"it writes through its link {path.relative_to(folder)}")
        path.symlink_to(target)


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path, folder: Path) -> None:
    path.unlink(missing_ok=True)
    if member.islnk():
        return os.link(_inside(folder, member.linkname), path)
    content = tar.extractfile(member)
    if content is None:
        raise ValueError(f"its member {member.name!r} is not a file, a folder or a link")
    with path.open("xb") as file:
        shutil.copyfileobj(content, file, _CHUNK)
    path.chmod(member.mode & 0o755 | 0o600)
    os.utime(path, (member.mtime, member.mtime))  # or its bytecode would be out of date


def _inside(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"its member {name!r} lies outside the archive")
    return folder / path
