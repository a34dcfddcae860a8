"""What a requirements file asks for, as far as a cache must know. uv does the real parsing.

The key covers the file's lines, the files that it includes, the local packages that they name,
and the host's Python. It leaves out where they lie, how they were saved, comments and
credentials, so copies of a model share an environment, and a new password builds nothing.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from .discovery import ModelSource, entries
from .environment_cache import digest_of
from .snapshot import take_snapshot
from .text import decode

# The stub needs this in every environment. It borrows msgpack from the host.
FOR_THE_STUB = "numpy>=1.26"

_COMMENT = re.compile(r"(^|\s)#.*")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_HASHED_NUMPY = re.compile(r"numpy\s*==.*--hash", re.IGNORECASE)
_NAME_AT = re.compile(r"^[\w.-]+\s*(\[.*?\])?\s*@\s*")
_AFTER_PATH = re.compile(r"(\[[\w\s,.-]*\])?\s*(;.*|\s--.*|#.*)?$")  # extras, markers and hashes
_ARCHIVES = (".whl", ".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
# The second form is a password with a slash in it. uv may write a mistyped URL with one slash.
_USER = re.compile(r"(:/+)(?:[^/\s]*|[^/\s:]+:(?!\d+/)\S*)@")
_QUERY = re.compile(r"(://[^\s?]+\?)[^\s)`]+")
_SECRET_SETTING = re.compile(r"UV_\w*(PASSWORD|TOKEN|USERNAME)")
_SHORTEST_SECRET = 6  # to hide a shorter value everywhere would garble the words around it


class Requirements:
    """Reads the files as they are now. Raises OSError or InferenceError."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.has_source_folders = False
        self.additions = [FOR_THE_STUB]
        self._variables = {name for name in os.environ if _SECRET_SETTING.fullmatch(name)}
        self._seen: set[tuple[Path, bool]] = set()
        python = (sys.version, sys.base_prefix, platform.machine())
        parts = [*python, FOR_THE_STUB, *self._read(file)]
        self.key = hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]

    def without_secrets(self, text: str) -> str:
        """uv hides some credentials, but not those in a query or in a line that it refuses."""
        for name in self._variables:
            if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
                text = text.replace(value, f"${{{name}}}")
        return _QUERY.sub(r"\1****", _USER.sub(r"\1****@", text))

    def _read(self, file: Path, only_constrains: bool = False) -> Iterator[str]:
        if (file.resolve(), only_constrains) in self._seen:
            return
        self._seen.add((file.resolve(), only_constrains))
        text = _COMMENT.sub("", decode(file.read_bytes(), str(file))).replace("\\\n", " ")
        for written in filter(None, map(str.strip, text.split("\n"))):
            self._variables.update(_VARIABLE.findall(written))
            line = _VARIABLE.sub(lambda found: os.environ.get(found[1], found[0]), written)
            if _HASHED_NUMPY.match(line) and not only_constrains:
                self.additions = []  # with --require-hashes, uv refuses any line that has no hash
            yield _USER.sub(r"\1", line)
            yield from self._follow(line, file.parent, only_constrains)
        yield ""  # the same line means one thing among constraints, and another after them

    def _follow(self, line: str, folder: Path, only_constrains: bool) -> Iterator[str]:
        """As in pip, a package's path starts from the working directory, in any of the files."""
        option, value = found.groups() if (found := _OPTION.fullmatch(line)) else ("", line)
        if option in ("-r", "--requirement", "-c", "--constraint"):
            if (included := _local(value, folder)).is_file():
                yield from self._read(included, only_constrains or option in ("-c", "--constraint"))
        elif option in ("-f", "--find-links"):
            for links in dict.fromkeys(_local(value, each) for each in (folder, self.file.parent)):
                for file in sorted(entries(links)) if links.is_dir() else ():
                    if file.name.endswith(_ARCHIVES) and file.is_file():
                        yield from (file.name, digest_of(file))
        elif option in ("", "-e", "--editable"):
            value = _AFTER_PATH.sub("", _NAME_AT.sub("", value), count=1)
            if "/" in value or value.startswith(".") or value.endswith(_ARCHIVES):
                path = _local(value, self.file.parent)
                yield from self._content(path)
                if option:  # an editable install points at its folder
                    yield str(path)

    def _content(self, path: Path) -> Iterator[str]:
        if path.is_file():
            yield digest_of(path)
        elif path.is_dir():
            self.has_source_folders = True
            for file in sorted(take_snapshot(ModelSource(path.name, path, None, None))):
                name = file.relative_to(path)
                # setuptools leaves these in the folder that it builds.
                if name.parts[0] != "build" and ".egg-info/" not in str(name):
                    yield from (str(name), digest_of(file))


def _local(text: str, folder: Path) -> Path:
    """For a URL of another kind than file:, this is a path at which nothing lies."""
    text = text.strip("'\"")
    if text.startswith("file:"):
        text = unquote(re.sub(r"^file:(//(localhost)?)?", "", text))
    return folder / text if "://" not in text else Path(os.devnull)
