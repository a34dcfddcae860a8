"""Which model a request goes to. Everything here runs under the lock.

A sequence stays with the model that it started in, even once that is replaced.
A BLS call to a model that is loading for the first time waits for it.
"""

from __future__ import annotations

from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.models.entry import Entry
from pb_runtime.models.model import Model
from pb_runtime.request import NEW, PARKED, Request
from pb_runtime.scheduling.deadlock import break_deadlock
from pb_runtime.wire.structs import SEQUENCE_START


class Router:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    def find(self, name: str, version: int = -1) -> Model:
        entry = self.entries.get(name)
        if entry and (model := entry.latest if version == -1 else entry.versions.get(version)):
            return model
        if entry is None:
            served = [name for name, entry in self.entries.items() if entry.latest]
            problem = f"is not found; the loaded models are {served}"
        elif entry.latest is not None:
            problem = f"version {version} is not found; it has {list(entry.versions)}"
        else:
            why = entry.error.message if entry.error else "it is not loaded"
            problem = f"has no available versions: {why}"
        raise InferenceError(f"Request for unknown model: '{name}' {problem}", Code.NOT_FOUND)

    def submit(self, request: Request) -> None:
        """Give a request to its model, or raise InferenceError."""
        entry = self.entries.get(request.model_name)
        if entry is not None and entry.latest is None and entry.loads and request.caller:
            entry.parked.append(request)
            request.move_to(PARKED, entry)
        elif entry is not None and entry.retiring:
            self._submit_during_reload(entry, request)
        else:
            self.find(request.model_name, request.model_version).submit(request)
        if request.caller:
            break_deadlock(request)

    def _submit_during_reload(self, entry: Entry, request: Request) -> None:
        retiring = [
            model for model in entry.retiring if request.model_version in (-1, model.version)
        ]
        for model in retiring if entry.latest else ():
            if model.scheduler.continues(request):
                return model.submit(request)
        self.find(request.model_name, request.model_version).submit(request)
        if request.flags & SEQUENCE_START:
            for model in retiring:
                model.scheduler.disown(request)

    def _unpark(self, entry: Entry) -> None:
        while entry.parked and (entry.latest is not None or not entry.loads):
            request = entry.parked.pop(0)
            request.move_to(NEW)
            try:
                self.submit(request)
            except InferenceError as error:
                request.fail(restate(error))
