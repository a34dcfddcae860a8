"""Smoking one model's folder, when that model needs others of its repository.

A step of its ensemble, or a BLS callee, is loaded from the folder beside it on first use.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from pb_runtime.errors import InferenceError
from pb_runtime.loading.catalog import Catalog, Listing
from pb_runtime.loading.roots import Roots
from pb_runtime.repository import ModelSource
from pb_runtime.request import Request


class NeighbourlyCatalog(Catalog):
    @cached_property
    def neighbours(self) -> dict[str, ModelSource]:
        return {}

    def discover(self, allow_empty: bool = False) -> dict[str, ModelSource]:
        return self.neighbours | super().discover(allow_empty)

    def submit(self, request: Request) -> None:
        if request.model_name not in self.entries:
            self.load_all([request.model_name])  # the router holds the call until that ends
        super().submit(request)

    def _source(
        self, name: str, listing: Listing, config: str | None, files: Mapping[str, bytes] | None
    ) -> ModelSource:
        self._adopt(name)
        return super()._source(name, self._listing(), config, files)

    def _adopt(self, name: str) -> None:
        with suppress(InferenceError, ValueError):
            own = super().discover()
            if name not in own and len(own) == 1:
                (source,) = own.values()
                folder = source.remote.url if source.remote else source.directory
                place = str(folder.parent / name)
                found = Roots([place], self.options).discover().get(name)
                is_alone = source.directory.name != source.name  # a file such as echo.py
                if found and found.place == place and not is_alone:
                    self.neighbours[name] = found
