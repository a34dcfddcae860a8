"""All that the catalog knows under one model name."""

from __future__ import annotations

import threading
from collections.abc import Collection

from pb_runtime.errors import InferenceError
from pb_runtime.models.model import Model
from pb_runtime.request import Request


class Entry:
    """It holds the BLS calls that wait for its first load."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.versions: dict[int, Model] = {}  # oldest first
        self.last_versions: list[int] = []  # those that it serves, or served before its unload
        self.latest: Model | None = None
        self.booting: list[Model] = []
        self.retiring: list[Model] = []
        self.error: InferenceError | None = None  # of the last load
        self.found = False  # whether a load has ever found its files
        self.asked_for: object = None  # the config and version folders of the load that it serves
        self.loads = 0  # under way, or about to be
        self.steps: list[Entry] = []  # of an ensemble
        self.parked: list[Request] = []
        self.turn = threading.Lock()  # one load or unload at a time; never taken under the lock

    def models(self) -> list[Model]:
        """All that may have a stub."""
        return [*self.versions.values(), *self.retiring, *self.booting]

    def serve(self, models: list[Model]) -> list[Model]:
        """Route requests to `models` from now on. Returns those that they replace."""
        old = [model for model in self.versions.values() if model not in models]
        self.retiring += old
        self.versions = {model.version: model for model in models}
        self.last_versions = list(self.versions) or self.last_versions
        self.latest = models[-1] if models else None
        return old

    def path_to(self, other: Entry) -> list[str]:
        """The names from this entry down to `other`, if it is or contains that one."""
        if self is other:
            return [self.name]
        return next(([self.name, *path] for s in self.steps if (path := s.path_to(other))), [])

    def cancel(self, request: Request) -> None:
        self.parked.remove(request)
        request.fail_cancelled()

    def throttle(self, request: Request) -> None:
        """A parked request sends nothing."""

    def obstacles(self, request: Request) -> list[Collection[Request]]:
        calls = [
            call
            for model in self.booting
            for instance in model.pool.processes()
            if instance.stub is not None
            for call in instance.stub.session.bls.requests()
        ]
        for step in self.steps:
            if step.latest is None:
                calls += step.obstacles(request)[0]
        return [calls]
