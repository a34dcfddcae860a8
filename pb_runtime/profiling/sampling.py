"""Taking one profile: tapping each stub of a model and of its steps, also those that start later.

It all runs on the caller's thread. The lock is held only to list the stubs and to ask them.
"""

from __future__ import annotations

import numbers
import os
import select
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic, sleep

from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.instance import State
from pb_runtime.host.stub import Stub
from pb_runtime.loop.reactor import Reactor
from pb_runtime.models.model import Model
from pb_runtime.profiling import stuck
from pb_runtime.profiling.report import Profile, summarize
from pb_runtime.profiling.samples import PERIOD, ProfileData, SampledStack
from pb_runtime.profiling.tap import Tap
from pb_runtime.scheduling.ensemble_plan import steps_of

SHORTEST, LONGEST = 0.1, 300
_MOST_AT_ONCE = 8
_LOOK_SECONDS = 0.1  # between looks for new stubs
_GRACE_SECONDS = 1.0  # for the last reports
_WATCH_SECONDS = 0.2  # that a thread must compute without a break, before it gets a signal

_places = threading.BoundedSemaphore(_MOST_AT_ONCE)

Find = Callable[[str, int], Model]


def profile(find: Find, reactor: Reactor, name: str, seconds: float) -> Profile:
    is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
    if not (is_number and SHORTEST <= seconds <= LONGEST):
        message = f"seconds must be a number from {SHORTEST} to {LONGEST}, not {seconds!r:.40}"
        raise InferenceError(message, Code.INVALID_ARG)
    with reactor.lock:
        find(name, -1)
    if not _places.acquire(blocking=False):
        message = f"{_MOST_AT_ONCE} profiles are being taken already; wait for one to end"
        raise InferenceError(message, Code.UNAVAILABLE)
    try:
        return _Profiling(find, reactor, name).run(float(seconds))
    except OSError as error:
        if error.errno is None:  # a signal handler's TimeoutError, say
            raise
        raise InferenceError(f"cannot profile '{name}': {error}", Code.UNAVAILABLE) from None
    finally:
        _places.release()


class _Profiling:
    def __init__(self, find: Find, reactor: Reactor, name: str) -> None:
        self._find = find
        self._reactor = reactor
        self._name = name
        self._gathered = ProfileData()
        self._taps: dict[Stub, Tap] = {}
        self._folders: dict[str, Path] = {}  # of each model that runs in stubs

    def run(self, seconds: float) -> Profile:
        end = monotonic() + seconds
        try:
            while (now := monotonic()) < end:
                if not self._tap_new_stubs(end):
                    seconds -= end - now
                    self._gathered.note(f"model '{self._name}' was stopped after {seconds:.1f} s")
                    break
                self._read(min(now + _LOOK_SECONDS, end))
            else:
                while self._open_taps() and (now := monotonic()) < end + _GRACE_SECONDS:
                    self._read(now + PERIOD)
                self._find_stuck(end)
        finally:
            for tap in self._taps.values():
                tap.close()
        for tap in self._taps.values():
            if tap.unreported and tap.stub.exited.is_set():
                self._gathered.note(f"{tap.stub.name} ended meanwhile")
        for name in self._folders.keys() - {tap.model for tap in self._taps.values()}:
            self._gathered.note(
                f"model '{name}' had no instance running: it sleeps, or is starting"
            )
        return summarize(self._name, seconds, list(self._folders), self._gathered)

    def _tap_new_stubs(self, end: float) -> bool:
        """Say whether the model is still there."""
        with self._reactor.lock:
            models = self._models()
            stubs = {
                instance.stub: model.name
                for model in models
                for instance in model.pool.all()
                if instance.stub and instance.state is State.READY
            }
        self._folders |= {each.name: each.directory for each in models if not each.is_ensemble}
        for stub, name in stubs.items():
            if stub not in self._taps:
                tap = self._taps[stub] = Tap(stub, name, self._gathered, end)
                with self._reactor.lock:
                    tap.open()
        return bool(models)

    def _models(self) -> list[Model]:
        """The model and, for an ensemble, every model below it."""
        models, wanted = [], [(self._name, -1)]
        for name, version in wanted:
            try:
                model = self._find(name, version)
            except InferenceError:
                continue
            if not model.closed and model not in models:
                models.append(model)
                for step in steps_of(model.config) if model.is_ensemble else ():
                    wanted.append((step.model_name, step.model_version))
        return models

    def _open_taps(self) -> list[Tap]:
        return [tap for tap in self._taps.values() if tap.is_open]

    def _read(self, until: float) -> None:
        while (left := until - monotonic()) > 0:
            taps, poller = {tap.socket.fileno(): tap for tap in self._open_taps()}, select.poll()
            for fd in taps:
                poller.register(fd, select.POLLIN)
            for fd, _ in poller.poll(1000 * left):
                taps[fd].read()

    def _find_stuck(self, end: float) -> None:
        """Account for the time of each stub that lives, and has not reported to the end."""
        silent = [
            tap
            for tap in self._open_taps()
            if tap.unreported and tap.heard < end and not tap.stub.exited.is_set()
        ]
        apart = [tap for tap in silent if tap.stub.pid != os.getpid()]
        threads = {tap: stuck.computing_threads(tap.stub.pid) for tap in apart}
        if any(threads.values()):
            sleep(_WATCH_SECONDS)
        for tap in silent:
            gathered, folder = self._gathered, self._folders[tap.model]
            lost = f"{tap.stub.name} gave no sample for the last {tap.unreported * PERIOD:.1f} s"
            if threads.get(tap) and (sites := stuck.stack_of(tap.stub.pid, threads[tap], folder)):
                gathered.add(SampledStack(tap.model, "keeping the GIL", sites), tap.unreported)
                gathered.note(f"{lost}: one native call keeps the GIL, and gets all that time")
            else:
                gathered.note(
                    f"{lost}: it is stopped, or waits in native code that keeps the GIL."
                    " That line shows only if the call returns during a profile"
                )
            gathered.ticks[tap.model] += tap.unreported
            gathered.busy_ticks[tap.model] += tap.unreported
