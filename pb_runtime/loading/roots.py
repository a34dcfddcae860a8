"""The places that a runtime's models come from, and which models they hold now."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pb_runtime import repository
from pb_runtime.errors import Code, InferenceError
from pb_runtime.log import log
from pb_runtime.options import Options
from pb_runtime.repository import ModelSource
from pb_runtime.repository.buckets.holds import Holds
from pb_runtime.repository.discovery import absolute, check_config_name, is_url, overlooked

if TYPE_CHECKING:
    from pb_runtime.repository.buckets.listing import BucketRoot

Location = str | os.PathLike[str]


class Roots:
    """Its methods block, and run without the runtime's lock."""

    def __init__(self, locations: Sequence[Location], options: Options) -> None:
        """This cannot fail, since the runtime is half made. `discover` refuses what is wrong."""
        self._config_name = options.model_config_name
        self._roots = [str(each) if is_url(each) else absolute(each) for each in locations]
        self._overlooked: set[Path] = set()  # each gets one warning
        self._buckets: dict[str, BucketRoot] = {}
        self._holds = Holds()

    def discover(self, allow_empty: bool = False) -> dict[str, ModelSource]:
        """A server's repository may be empty for now, and must not hide the others."""
        check_config_name(self._config_name)
        sources: dict[str, ModelSource] = {}
        for root in self._roots:
            if isinstance(root, Path):
                found = self._in_folder(root, allow_empty)
            else:
                found = self._in_bucket(root, allow_empty)
            for name, source in found.items():
                if name in sources:
                    places = f"{sources[name].place} and {source.place}"
                    raise InferenceError(f"model '{name}' is in both {places}", Code.INVALID_ARG)
                sources[name] = source
        return sources

    def fetch(self, source: ModelSource, in_use: Container[Path] | None = None) -> ModelSource:
        """A model that `discover` has found, with its files in place for a load.

        A bucket's files stay there until `close`, or until a later fetch of the model leaves them
        out of the folders that are `in_use`.
        """
        if source.remote is None:
            return source
        from pb_runtime.repository.buckets.cache import fetch

        if in_use is not None:
            self._holds.keep_only(source.name, in_use)
        return fetch(source, source.remote, self._holds)

    def close(self) -> None:
        """Call this once every stub is gone. Downloads that are under way stop."""
        self._holds.close()

    def _in_folder(self, root: Path, allow_empty: bool) -> dict[str, ModelSource]:
        try:
            found = repository.discover(root, self._config_name)
        except InferenceError as error:
            if allow_empty and error.code is Code.NOT_FOUND and root.is_dir():
                return {}
            raise
        for file in set(overlooked(root, self._config_name)) - self._overlooked:
            self._overlooked.add(file)
            message = "%s is not read in a version folder, so %s is no model; move it there"
            log.warning(message, file, file.parents[1])
        return found

    def _in_bucket(self, url: str, allow_empty: bool) -> dict[str, ModelSource]:
        from pb_runtime.repository.buckets.listing import BucketRoot

        if url not in self._buckets:
            self._buckets[url] = BucketRoot(url)
        return self._buckets[url].discover(self._config_name, allow_empty)
