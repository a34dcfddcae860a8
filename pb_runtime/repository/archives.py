"""Unpacking an environment's tar archive, once, into the user's cache.

Nothing is written outside the archive's own folder: names are checked, and links are made
last, so no file is written through one.
"""

import os
import shutil
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from pb_runtime.log import log

from . import lfs
from .environment_cache import CHUNK, digest_of, make_once


def unpack_once(archive: Path, finish: Callable[[Path], object]) -> Path:
    """The folder that holds the archive's files. Raises ValueError or OSError."""
    if lfs.is_pointer_file(archive):
        raise ValueError(lfs.POINTER)

    def unpack(folder: Path) -> None:
        log.info("unpacking %s into %s", archive, folder)
        _extract(archive, folder)
        finish(folder)

    return make_once(digest_of(archive), unpack)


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
        shutil.copyfileobj(content, file, CHUNK)
    path.chmod(member.mode & 0o755 | 0o600)
    os.utime(path, (member.mtime, member.mtime))  # or its bytecode would be out of date


def _inside(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"its member {name!r} lies outside the archive")
    return folder / path
