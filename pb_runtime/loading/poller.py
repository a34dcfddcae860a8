"""Keeping the catalog in step with the files on disk.

A model is loaded, reloaded or unloaded only once two looks in a row agree, so a copy
in progress is left alone. Each state of its files is tried once: a broken edit logs
one error, and the old model goes on serving. Only a download that failed is tried again.
"""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pb_runtime.errors import InferenceError
from pb_runtime.loading.catalog import Catalog
from pb_runtime.log import log
from pb_runtime.loop.threads import in_background
from pb_runtime.repository import ModelSource
from pb_runtime.repository.buckets.failures import FetchFailed
from pb_runtime.repository.snapshot import Snapshot, take_snapshot

# With a long period, the look that confirms a change need not wait for all of it.
_SETTLE_SECONDS = 1.0
# After this many looks that each find a change, the log says what the wait is for.
_PATIENT_LOOKS = 10
_SOURCE_SUFFIXES = (".py", ".pbtxt")


@dataclass
class _Watch:
    """One model's files. A snapshot of None means that they are gone."""

    seen: Snapshot | None = None  # at the last look
    tried: Snapshot | None = None  # at the last load
    job: Future[bool] | None = None
    restless_looks: int = 0
    ended_at: float = 0.0  # of its last job
    moved_in_load: set[Path] = field(default_factory=set)
    own_output: set[Path] = field(default_factory=set)

    def differs(self, one: Snapshot | None, other: Snapshot | None) -> bool:
        if one is None or other is None:
            return one is not other
        return bool(_changed(one, other) - self.own_output)

    def first_change(self, since: Snapshot | None) -> Path | None:
        return min(_changed(since or {}, self.seen or {}) - self.own_output, default=None)


class Poller:
    def __init__(self, catalog: Catalog, seconds: float) -> None:
        """Make it before the first load and start it after, so that no edit falls in between."""
        if not 0 < seconds < math.inf:
            raise ValueError(f"the polling period is a number of seconds above 0, not {seconds}")
        self._catalog = catalog
        self._seconds = seconds
        self._complaint = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pb-poller", daemon=True)
        self._watches: dict[str, _Watch] = {}
        for name, source in (self._discover() or {}).items():
            snapshot = take_snapshot(source)
            self._watches[name] = _Watch(snapshot, snapshot)

    def start(self) -> None:
        for name, watch in self._watches.items():
            if name not in self._catalog.entries:
                watch.tried = None
        self._thread.start()

    def stop(self) -> None:
        """A load that is under way goes on, until it ends or the catalog closes."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_SETTLE_SECONDS)  # a bucket that is down keeps a look waiting

    def _run(self) -> None:
        pause = self._seconds
        while not self._stopping.wait(pause):
            pause = min(self._seconds, _SETTLE_SECONDS) if self.look() else self._seconds

    def look(self) -> bool:
        """Start what the files call for, and say whether anything is still unsettled."""
        sources = self._discover()
        if sources is None or self._stopping.is_set():
            return False
        unsettled = False
        for name in {**self._watches, **sources}:
            watch = self._watches.setdefault(name, _Watch())
            source = sources.get(name)
            before, watch.seen = watch.seen, None if source is None else take_snapshot(source)
            if watch.job is not None and watch.job.done():
                self._finish(watch, watch.job)
            is_restless = watch.differs(watch.seen, before)
            watch.restless_looks = watch.restless_looks + 1 if is_restless else 0
            if watch.restless_looks == _PATIENT_LOOKS:
                message = "model '%s' is not reloaded while %s keeps changing"
                log.warning(message, name, watch.first_change(before))
            if watch.job is None and watch.differs(watch.seen, watch.tried):
                if not is_restless:
                    if watch.tried and watch.seen:
                        changed = watch.first_change(watch.tried)
                        log.info("reloading model '%s', because %s has changed", name, changed)
                    watch.tried = watch.seen
                    watch.job = in_background(partial(self._apply, name, source, watch))
                unsettled = True
            elif watch.job is None and source and source.remote and self._is_due_again(name, watch):
                watch.job = in_background(partial(self._load, name))
        return unsettled or any(watch.job for watch in self._watches.values())

    def _is_due_again(self, name: str, watch: _Watch) -> bool:
        entry = self._catalog.entries.get(name)
        # A model has no entry if the listing failed in its first load.
        has_failed = entry is None or isinstance(entry.error, FetchFailed)
        return has_failed and time.monotonic() - watch.ended_at >= self._seconds

    def _finish(self, watch: _Watch, job: Future[bool]) -> None:
        watch.job, watch.ended_at = None, time.monotonic()
        if job.result():  # it may be the step or the callee that another model lacked
            for name, other in self._watches.items():
                entry = self._catalog.entries.get(name)
                if other.job is None and other.tried and entry and entry.error and not entry.latest:
                    other.job = in_background(partial(self._load, name))

    def _apply(self, name: str, source: ModelSource | None, watch: _Watch) -> bool:
        if source is None:
            log.info("unloading model '%s', whose files are gone", name)
            self._catalog.unload(name)
            return False
        loaded = self._load(name)
        # A model that writes a cache into its own folder as it starts would reload for ever.
        moved = _changed(watch.tried or {}, take_snapshot(source))
        moved = {path for path in moved if path.suffix not in _SOURCE_SUFFIXES}
        watch.own_output |= moved & watch.moved_in_load
        watch.moved_in_load = moved
        return loaded

    def _load(self, name: str) -> bool:
        try:
            self._catalog.load(name)
        except Exception as error:
            if not isinstance(error, InferenceError):  # the catalog has logged any other
                log.exception(f"cannot load model '{name}'", error)
            return False
        return True

    def _discover(self) -> dict[str, ModelSource] | None:
        """None if a repository cannot be read: a lost mount must not unload its models."""
        try:
            sources = self._catalog.discover(allow_empty=True)
        except InferenceError as error:
            if error.message != self._complaint:
                log.error("cannot poll for changes: %s", error.message)
            self._complaint = error.message
            return None
        self._complaint = ""
        return sources


def _changed(one: Snapshot, other: Snapshot) -> set[Path]:
    return {path for path, _ in one.items() ^ other.items()}
