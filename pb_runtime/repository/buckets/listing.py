"""Which models a bucket holds, from its listing alone.

The keys are laid out as empty files in a temporary folder, for the ordinary discovery to look
at. So a bucket follows the same rules as a disk, and gets the same advice on its layout.
"""

from __future__ import annotations

import errno
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.log import log
from pb_runtime.repository.discovery import ModelSource, discover, is_version_name

from .client import BucketClient, RemoteFolder, Stamp
from .failures import FetchFailed, not_plain
from .urls import BucketUrl, parse_url

# Discovery looks no deeper than REPOSITORY/MODEL/VERSION/FILE, for a path that is too high.
_DEPTH = 4


class BucketRoot:
    def __init__(self, url: str) -> None:
        self._url = parse_url(url)
        self._has_existed = not self._url.path  # the listing of a missing bucket fails
        self._hidden: set[str] = set()  # each gets one warning
        self._client: BucketClient | None = None

    def discover(self, config_name: str = "", allow_empty: bool = False) -> dict[str, ModelSource]:
        """A source's folder is only its name, until it has been fetched."""
        try:
            client = self._client = self._client or BucketClient(self._url)
            files = self._files(client.list())
        except FetchFailed:
            self._client = None  # the credentials may have been replaced, so they are read again
            raise
        outline = frozenset(_outline(path, stamp) for path, stamp in files.items())
        try:
            found = _discover(self._url, outline, config_name)
        except InferenceError as error:
            if allow_empty and error.code is Code.NOT_FOUND:
                return {}
            raise
        by_folder: dict[str, dict[str, Stamp]] = {"": files}
        for path, stamp in files.items():
            folder, _, below = path.partition("/")
            by_folder.setdefault(folder, {})[below] = stamp
        return {
            source.name: replace(
                source, remote=RemoteFolder(client, self._url / folder, by_folder[folder])
            )
            for folder, source in found.items()
        }

    def _files(self, listed: Mapping[str, Stamp]) -> dict[str, Stamp]:
        """By their paths below the URL. No path leads out of it, and none lies inside another."""
        if not (listed or self._has_existed):
            problem = "no key starts with that path, which must be a folder"
            raise InferenceError(f"{self._url} does not exist: {problem}", Code.NOT_FOUND)
        self._has_existed = True
        start = f"{self._url.key}/".lstrip("/")
        files = {key[len(start) :]: stamp for key, stamp in listed.items() if key.startswith(start)}
        folders: set[str] = set()
        for path in files:
            steps = path.split("/")
            if {"", ".", ".."}.intersection(steps):
                raise FetchFailed(f"cannot list {self._url}: {not_plain(start + path)}")
            folders.update("/".join(steps[:depth]) for depth in range(1, len(steps)))
        for path in folders & files.keys():
            if files.pop(path).size and path not in self._hidden:
                self._hidden.add(path)
                log.warning("%s is a file and a folder; the file is left out", self._url / path)
        return files


def is_empty_version(path: str, stamp: Stamp) -> bool:
    """Whether a key is the marker of an empty version folder, such as an ensemble has."""
    return not stamp.size and is_version_name(path.rpartition("/")[2])


def _outline(path: str, stamp: Stamp) -> str:
    """As much of a path as discovery sees. A folder's ends with a slash."""
    steps = path.split("/")
    is_folder = len(steps) > _DEPTH or is_empty_version(path, stamp)
    return "/".join(steps[:_DEPTH]) + "/" * is_folder


@lru_cache(maxsize=8)  # most polls find the same names
def _discover(url: BucketUrl, outline: frozenset[str], config_name: str) -> dict[str, ModelSource]:
    """By each model's folder below the URL, which is "" if that is the model's own."""
    try:
        with tempfile.TemporaryDirectory(prefix="pb-listing-") as temporary:
            root = Path(temporary, url.parent.name, url.name)  # advice may name the parent
            root.mkdir(parents=True)
            for path in outline:
                _lay_out(root, path)
            try:
                sources = discover(root, config_name).values()
            except InferenceError as error:
                message = error.message.replace(str(root), str(url))
                raise restate(error, message.replace(str(root.parent), str(url.parent))) from None
    except OSError as error:
        raise FetchFailed(f"cannot list {url}: no use of the temporary folder: {error}") from None
    return {
        "" if source.directory == root else source.name: source.at(Path(source.name))
        for source in sources
    }


def _lay_out(root: Path, path: str) -> None:
    folder, _, name = path.rpartition("/")
    try:
        (root / folder).mkdir(parents=True, exist_ok=True)
        if name:
            (root / path).touch()
    except OSError as error:
        # A name that is too long fails its own model's download, and must not hide the others.
        if error.errno != errno.ENAMETOOLONG:
            raise
