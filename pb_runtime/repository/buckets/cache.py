"""Putting a bucket's model on disk, with no download of a file that is there already.

A change in the bucket makes a new copy, which links to the unchanged files of the old ones.
An old copy goes at the model's next fetch after its last user has gone.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from pathlib import Path

from pb_runtime.repository.discovery import ModelSource, absolute

from .client import RemoteFolder
from .copies import Copy, Shelf, digest
from .failures import FetchFailed
from .holds import Holds
from .transfer import download
from .urls import BucketUrl

_IDLE_SECONDS = 30 * 24 * 3600  # after which a model's last copy goes too


def fetch(source: ModelSource, remote: RemoteFolder, holds: Holds) -> ModelSource:
    """The model in a folder that stays as it is, for as long as it is among the `holds`."""
    top = _cache_folder(remote.url)
    try:
        top.mkdir(0o700, parents=True, exist_ok=True)
        shelf = Shelf(top / digest(str(remote.url)))
        with shelf.turn():
            copy = _whole_copy(shelf, source.name, remote)
            copy = copy or _new_copy(shelf, source.name, remote, holds.closed)
            holds.take(copy.directory, copy.mark)
            shelf.clear(keep=copy.home)
    except OSError as error:
        raise FetchFailed(
            f"cannot keep a copy of {remote.url}: {error.strerror}: {error.filename or top};"
            f" {remote.url.provider.mount_variable} can name another folder for it"
        ) from None
    return source.at(copy.directory)


def fetch_config(source: ModelSource, remote: RemoteFolder, folder: Path) -> ModelSource:
    """The model in `folder`, with its config and no other file."""
    copy = Copy(folder, source.name)
    if source.config_file is not None:
        path = str(source.config_file.relative_to(source.directory))
        download(remote, {path: remote.files[path]}, copy, threading.Event())
    return source.at(copy.directory)


def _new_copy(shelf: Shelf, name: str, remote: RemoteFolder, closed: threading.Event) -> Copy:
    others = [Copy(home, name) for home in shelf.homes()]
    copy = Copy(shelf.new_home(digest(remote.files)), name)
    missing = dict(remote.files)
    for other in others:
        for path in other.intact(missing):
            if not (other.directory / path).is_dir():
                copy.take(other, path, missing.pop(path))
    shelf.clear(keep=copy.home)  # before the download, which may need the room
    _expire(shelf.folder.parent)
    download(remote, missing, copy, closed)
    return copy


def _whole_copy(shelf: Shelf, name: str, remote: RemoteFolder) -> Copy | None:
    copies = (Copy(home, name) for home in shelf.homes(digest(remote.files)))
    return next((copy for copy in copies if copy.intact(remote.files) == remote.files.keys()), None)


def _expire(top: Path) -> None:
    for shelf in map(Shelf, top.iterdir()):
        with suppress(OSError), shelf.turn(waits=False):
            shelf.clear(idle_seconds=_IDLE_SECONDS)


def _cache_folder(url: BucketUrl) -> Path:
    names = (url.provider.mount_variable, "XDG_CACHE_HOME")
    chosen = next(filter(None, map(os.environ.get, names)), "~/.cache")
    return absolute(chosen) / "pb-runtime/buckets"
