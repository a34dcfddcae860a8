"""The places that a runtime's models come from, and which models they hold now."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from pb_runtime import repository
from pb_runtime.errors import Code, InferenceError
from pb_runtime.log import log
from pb_runtime.options import Options
from pb_runtime.repository import ModelSource
from pb_runtime.repository.discovery import absolute, check_config_name, overlooked

Location = str | os.PathLike[str]


class Roots:
    """Its methods block, and run without the runtime's lock."""

    def __init__(self, locations: Sequence[Location], options: Options) -> None:
        self._config_name = check_config_name(options.model_config_name)
        self._roots = [absolute(location) for location in locations]
        self._overlooked: set[Path] = set()  # each gets one warning

    def discover(self, allow_empty: bool = False) -> dict[str, ModelSource]:
        """A server's repository may be empty for now, and must not hide the others."""
        sources: dict[str, ModelSource] = {}
        for root in self._roots:
            try:
                found = repository.discover(root, self._config_name)
            except InferenceError as error:
                if allow_empty and error.code is Code.NOT_FOUND and root.is_dir():
                    continue
                raise
            for file in set(overlooked(root, self._config_name)) - self._overlooked:
                self._overlooked.add(file)
                message = "%s is not read in a version folder, so %s is no model; move it there"
                log.warning(message, file, file.parents[1])
            for name, source in found.items():
                if name in sources:
                    places = f"{sources[name].directory} and {source.directory}"
                    raise InferenceError(f"model '{name}' is in both {places}", Code.INVALID_ARG)
                sources[name] = source
        return sources

    def fetch(self, source: ModelSource) -> ModelSource:
        """A model that `discover` has found, with its files in place for a load."""
        return source

    def close(self) -> None:
        """Once every stub is gone."""
