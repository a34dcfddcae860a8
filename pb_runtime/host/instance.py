"""One instance of a model: a place that a stub fills, and that a new stub fills when it dies.

    STARTING -> READY -> (the stub dies) -> STARTING -> READY ...
        \\-> FAILED -> (after a pause) -> READY

Requests wait while an instance is STARTING, and not while it is FAILED.
Booting blocks, so each boot has a thread; everything else runs under the lock.
"""

from __future__ import annotations

import enum
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Protocol

from pb_runtime.arena.arena import Arena
from pb_runtime.errors import Code, InferenceError, StubCrashed, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.session import Reply
from pb_runtime.host.stub import Starter, Stub
from pb_runtime.log import About, log
from pb_runtime.loop.reactor import Reactor
from pb_runtime.request import Request

# Seconds before the next boot, by the number of failures in a row. A crashing request must not
# keep the model from others for long; a model that cannot boot can wait.
_CRASH_PAUSES = (0, 0, 0, 0.1, 0.2, 0.5, 1)
_BOOT_PAUSES = (0.25, 0.5, 1, 2, 5, 10)
# How long a cancelled execute() has to return when its instance stops.
_CANCEL_GRACE = 2.0
_FORK_GRACE = 0.5  # the least that a fork under way gets then, before its template is killed
_MOST_NAMED = 64  # of the requests that a crash has cost


class State(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    FAILED = enum.auto()
    STOPPED = enum.auto()


class InstanceListener(Protocol):
    """The scheduler."""

    def batch_done(self, instance: Instance, batch: Batch) -> None: ...

    def instance_changed(self, instance: Instance) -> None:
        """It has become READY or FAILED."""

    def instance_lost(
        self, instance: Instance, error: InferenceError, undelivered: list[Request]
    ) -> None:
        """Its stub has died, with all that it held."""


class InstanceServices(Protocol):
    """What the runtime does for a model."""

    reactor: Reactor
    arena: Arena
    executed: Callable[[Batch], None]

    def infer(self, request: Request) -> None: ...

    def serve(
        self, instance: Instance, method: str, arguments: dict[str, Any], reply: Reply
    ) -> None: ...


class Instance:
    listener: InstanceListener  # set by the scheduler, before `start`

    def __init__(
        self,
        model_name: str,
        services: InstanceServices,
        starter: Starter,
        prepare: Callable[[Instance], int],
    ) -> None:
        """At every boot, `prepare` readies a stub and returns its capacity."""
        self.model_name = model_name
        self.title = f"model '{model_name}'"
        self.about: About = {}
        self.template: Instance | None = None  # whose fork each of its stubs is
        self.is_waking = False  # it is a sleeping model's first, and has not been ready yet
        self.has_asked = False  # in its boot, it waits for another model to be loaded
        self.batches = 0
        self.state = State.STARTING
        self.error: InferenceError | None = None  # why it is not ready
        self.restarts = 0
        self.free = 0  # how many more batches it takes now
        self.stub: Stub | None = None
        self.on_executed = services.executed
        self._services = services
        self._reactor = services.reactor
        self._starter = starter
        self._prepare = prepare
        self._crashes = 0
        self._stopping = threading.Event()
        self._booting = threading.Lock()

    def launch(self) -> Stub:
        """Block until this instance has a stub, which may not have loaded anything yet."""
        with self._booting:
            self._require_running()
            if self.stub is None:
                arena, self.has_asked = self._services.arena, False
                stub = Stub(self._reactor, arena, self._starter, self, self.title, self._exited)
                with self._reactor.lock:
                    self.stub = None if stub.exited.is_set() else stub
                return stub
            return self.stub

    def start(self) -> None:
        """Block until READY."""
        try:
            capacity = self._prepare(self)
            with self._reactor.lock:
                self._require_running()
                if self.stub is None:
                    raise self.error or InferenceError(f"model '{self.model_name}' has exited")
                self.stub.note_descendants()
                self.state, self.error, self.free = State.READY, None, capacity
                self.is_waking = self.has_asked = False
                self.listener.instance_changed(self)
                self._reactor.conditions.review()
        except BaseException:
            if (stub := self.stub) is not None and not self._stopping.is_set():
                stub.end()
            raise

    def start_in_background(self) -> None:
        """It keeps trying until that works."""
        self._boot_after(0)

    def execute(self, requests: list[Request]) -> None:
        stub = self.stub
        assert stub is not None
        try:
            stub.session.execute(requests)
            self.free -= 1
            self.batches += 1
        except BaseException:  # Ctrl-C: the batch may be half sent, and only an exit settles that
            self.distrust(StubCrashed(f"{stub.name} was interrupted"), has_state=True)
            raise

    def has_work(self) -> bool:
        session = self.stub and self.stub.session
        return bool(session and (session.open or session.running or session.bls.requests()))

    def waits_for_others(self) -> bool:
        return self.has_asked or bool(self.stub and self.stub.session.bls.requests())

    def distrust(self, verdict: InferenceError, has_state: bool) -> None:
        """The host has lost track of this model's work: replace the stub, unless it has none."""
        if self.stub is not None and (has_state or self.stub.abandoned or self.has_work()):
            self.free = 0
            self.stub.abandon(verdict)

    def notify(self, hook: str, **arguments: Any) -> None:
        """Have the model run one of its optional hooks, after the work that it has now."""
        if self.state is State.READY and self.stub is not None and hook in self.stub.hooks:
            self.stub.session.call(hook, arguments)

    def obstacles(self) -> list[Collection[Request]]:
        """The ways in which this instance can become free."""
        if self.stub is None and self.template and self.template.state is not State.READY:
            return self.template.obstacles()
        if self.free or self.stub is None:
            return [()]
        session = self.stub.session
        ways = [way for batch in session.running.values() for way in batch.obstacles()]
        return ways or [session.bls.requests()]

    def stop(self, deadline: float) -> None:
        """Block until the stub is gone: cancel its work, finalize it, and kill it at `deadline`."""
        self._stopping.set()
        if self._booting.acquire(timeout=max(deadline - time.monotonic(), _FORK_GRACE)):
            self._booting.release()
        elif self.template is not None and (stuck := self.template.stub) is not None:
            stuck.end(self._stopped_error())
        with self._booting, self._reactor.lock:
            stub, was = self.stub, self.state
            self.state, self.free = State.STOPPED, 0
            if stub is None:
                return
            stub.note_descendants()
            stub.session.cancel_all()
        verdict = self._stopped_error()
        if was is State.STOPPED:  # an earlier stop is under way, perhaps in finalize()
            return stub.end(verdict, grace=max(deadline - time.monotonic(), 0))
        if was is not State.READY or not self._wait_for_execute(stub, deadline):
            return stub.end(verdict)
        try:
            stub.call("finalize", max(deadline - time.monotonic(), 0))
        except InferenceError as error:
            log.error(
                "finalize() of model '%s' failed: %s",
                self.model_name,
                error,
                event="finalize",
                about=self.about,
            )
        stub.end(verdict, grace=max(deadline - time.monotonic(), 0))

    def _wait_for_execute(self, stub: Stub, deadline: float) -> bool:
        """Say whether execute() has returned. With the books torn, finalize() just follows it."""
        seconds = min(deadline - time.monotonic(), _CANCEL_GRACE)
        reactor = self._reactor
        return reactor.is_torn or reactor.conditions.wait_until(
            lambda: not stub.session.running, seconds
        )

    # The stub's owner.

    def batch_done(self, batch: Batch) -> None:
        if self.state is State.READY:
            self._crashes = 0
            self.free += 1
            if batch.block is not None:
                self.on_executed(batch)
            self.listener.batch_done(self, batch)

    def infer(self, request: Request) -> None:
        self._services.infer(request)

    def serve(self, method: str, arguments: dict[str, Any], reply: Reply) -> None:
        self._services.serve(self, method, arguments, reply)

    def _exited(
        self, error: InferenceError, end_sessions: Callable[[InferenceError], list[Request]]
    ) -> None:
        stub = self.stub
        self.stub, self.free = None, 0  # first, because failing a request can submit another
        held = [request for request, _ in stub.session.open.values()] if stub else []
        undelivered = end_sessions(error)
        # A request that no stub lives to mark as received must not go round for ever.
        if self.state is not State.READY or self._crashes >= len(_CRASH_PAUSES):
            while undelivered:
                undelivered.pop(0).fail(restate(error))
        if self.state is not State.READY:
            self.error = self.error or error
            return
        self._log_crash(error, [each for each in held if each.batch_size and each.done])
        self.state, self.error = State.STARTING, error
        self.restarts += 1
        self._crashes += 1
        self.listener.instance_lost(self, error, [r for r in undelivered if not r.done])
        self._boot_after(_CRASH_PAUSES[min(self._crashes, len(_CRASH_PAUSES)) - 1])

    def _log_crash(self, error: InferenceError, lost: list[Request]) -> None:
        names = [ids for request in lost[:_MOST_NAMED] if (ids := request.ids())]
        held = f". It held {len(lost)} request{'s' * (len(lost) > 1)}" if lost else ""
        if names:
            held += ": " + ", ".join(repr(next(iter(ids.values()))) for ids in names)
            held += ", ..." * (len(names) < len(lost))
        about = {**self.about, **(lost[0].ids() if len(lost) == 1 else {})}
        log.error("%s; restarting it%s", error.message, held, about=about)

    def _boot_after(self, pause: float) -> None:
        if self._stopping.is_set():
            return
        try:
            threading.Thread(
                target=self._restart, args=[pause], name="pb-boot", daemon=True
            ).start()
        except RuntimeError as error:
            self._fail(InferenceError(f"the host is out of processes: {error}", Code.UNAVAILABLE))
            retry = partial(self._reactor.defer, partial(self._boot_after, 0))
            self._reactor.timers.call_later(_BOOT_PAUSES[1], retry)

    def _restart(self, pause: float) -> None:
        failures = 0
        while not self._stopping.wait(pause):
            try:
                return self.start()
            except InferenceError as error:
                with self._reactor.lock:
                    self._fail(restate(error))
            except Exception as error:
                with self._reactor.lock:
                    self._fail(InferenceError(f"{type(error).__name__}: {error}"))
            pause = _BOOT_PAUSES[min(failures, len(_BOOT_PAUSES) - 1)]
            failures += 1

    def _fail(self, error: InferenceError) -> None:
        if not self._stopping.is_set():
            if self.state is not State.FAILED:
                log.error("%s cannot %s: %s", self.title, self.boot_verb, error, about=self.about)
            self.state, self.error = State.FAILED, error
            self.listener.instance_changed(self)
            self._reactor.conditions.review()

    @property
    def label(self) -> str:
        """Its name among those of its model's version."""
        return self.about.get("instance", "")

    @property
    def boot_verb(self) -> str:
        return "restart" if self.restarts else "start"

    def _require_running(self) -> None:
        if self._stopping.is_set():
            raise self._stopped_error()

    def _stopped_error(self) -> InferenceError:
        return InferenceError(f"model '{self.model_name}' was stopped", Code.UNAVAILABLE)
