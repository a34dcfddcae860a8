"""A host's engine, as a connected process sees it.

Calls are waited for as in the host, by the same reactor. Whatever else needs the host is a
question, which blocks for one round trip. When the connection has ended, or the process has
forked, the next call makes a new one.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, cast

from pb_runtime.calls import Call, timed_out
from pb_runtime.connections import plain
from pb_runtime.connections.channel import Letter
from pb_runtime.connections.greeting import Welcome, dial
from pb_runtime.connections.remote_arena import RemoteArena, borrow
from pb_runtime.connections.uplink import Question, Receipts, Uplink
from pb_runtime.door import Door, ParentsLock
from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.signals import is_held, released
from pb_runtime.loop.threads import STOP_SECONDS, require_real_threads
from pb_runtime.profiling.report import Profile
from pb_runtime.request import Request, discard
from pb_runtime.snapshots import GpuUsage, ModelInfo, ModelSnapshot, StubUsage
from pb_runtime.wire import doorbell
from pb_runtime.wire.tables import ON_CPU

# For what a host that runs answers at once.
_ANSWER_SECONDS = 30.0
_FORKED = "this call belongs to the process that was forked"


class Patience(NamedTuple):
    """A call's `timeout`, which also bounds the questions that are asked for it."""

    model: str
    seconds: float


patience: ContextVar[Patience | None] = ContextVar("patience", default=None)


@contextmanager
def patient_for(model: str, seconds: float | None) -> Iterator[None]:
    before = patience.set(Patience(model, seconds) if seconds else None)
    try:
        yield
    finally:
        patience.reset(before)


class RemoteEngine(Door):
    def __init__(self, path: Path) -> None:
        """Block until it is connected."""
        require_real_threads()
        self.arena = RemoteArena(self)
        self._path = path
        self._is_closed = self._has_reactor = False
        self._link: Uplink | None = None
        self._dialing = threading.RLock()  # for as long as the host takes to answer
        self._connecting = threading.RLock()
        self._infos: dict[tuple[str, int], tuple[Uplink, ModelInfo]] = {}
        _remotes().add(self)
        self.link()

    def link(self) -> Uplink:
        """The connection, or else a new one. Raises InferenceError if there is none to be had."""
        if (link := self._link) is not None and link.error is None and not self._is_closed:
            return link
        limit = patience.get()
        deadline = monotonic() + min(limit.seconds if limit else math.inf, _ANSWER_SECONDS)
        with ExitStack() as turn:
            turn.callback(_release, self._dialing)  # first, since Ctrl-C can land anywhere
            if not self._dialing.acquire(timeout=max(deadline - monotonic(), 0)):
                raise self._silence(limit)
            if self._is_closed:
                raise _closed("is")
            if (link := self._link) is not None and link.error is None:
                return link
            try:
                return self._connect(dial(self._path, max(deadline - monotonic(), 1e-3)))
            except TimeoutError:
                raise self._silence(limit) from None

    def require_open(self) -> None:
        self.link()

    def close(self, timeout: float = STOP_SECONDS) -> None:
        """Block until the calls under way have finished, for up to `timeout`.

        A signal handler may call this, whatever its thread was doing here.
        """
        self._is_closed = True
        with self._connecting:
            if not self._has_reactor:
                return
        reactor, error = self._reactor, partial(_closed, "was")
        was_held = is_held(reactor.lock)
        with released(reactor.lock):
            with reactor.lock:
                reactor.give_way()
                self._abort_calls(error, streams_only=not was_held)
            try:
                reactor.conditions.wait_until(lambda: not self._calls, timeout)
            finally:
                with reactor.lock:
                    if self._link is not None:
                        self._link.leave(error())
                self._close_reactor()

    # Requests.

    def start(self, request: Request, timeout: float | None = None, gathers: bool = False) -> Call:
        link = self.link()
        message = link.encode(request)
        if len(message) <= link.outbox_capacity:
            letter = Letter(doorbell.INFER, 0, message, [])
        else:
            with patient_for(request.model_name, timeout):
                letter = self._letter(link, doorbell.INFER, 0, message)
        call, has_begun = Call(self._reactor, request, self._calls), None
        with self._reactor.lock:
            try:
                self._calls.add(call)
                if request.is_decoupled:
                    call.window, has_begun = Receipts(request, link), link.expect(request.token)
                link.submit(request, letter)
                if timeout is not None:
                    call.limit(timeout)
            except BaseException:
                call.close()
                request.sink = discard
                raise
        if has_begun is not None:
            try:
                self._await(has_begun, Patience(request.model_name, timeout) if timeout else None)
            except BaseException:
                call.close()
                raise
        return call

    # Questions.

    def find(self, name: str, version: int = -1) -> ModelInfo:
        """It gives the same object until the model is reloaded, since faces cache by it."""
        link, known = self.link(), self._infos.get((name, version))
        is_known = known is not None and known[0] is link
        arguments = {"name": str(name), "version": version, "is_known": is_known}
        packed = self.ask(link, doorbell.CALL, doorbell.pack_call("find", arguments))
        if packed is not None:
            self._infos[name, version] = link, plain.unpack(packed)
        return self._infos[name, version][1]

    def snapshot(self, name: str | None = None) -> dict[str, ModelSnapshot]:
        return dict(self.call("snapshot", name=name))

    def snapshots(self) -> Iterator[ModelSnapshot]:
        return (model for _, model in sorted(self.snapshot().items()))

    def stub_usage(self) -> dict[int, StubUsage]:
        return dict(self.call("stub_usage"))

    def gpu_usage(self) -> list[GpuUsage]:
        return list(self.call("gpu_usage"))

    def metric_pages(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from self.call("metric_pages")

    def memory(self) -> dict[str, int]:
        return dict(self.call("memory"))

    def is_ready(self, name: str, version: int = -1) -> bool:
        with suppress(InferenceError):
            return bool(self.call("is_ready", name=name, version=version))
        return False

    def status(self) -> dict[str, Any]:
        return dict(self.call("status"))

    def profile(self, name: str, seconds: float) -> Profile:
        return cast(Profile, self.call("profile", is_slow=True, name=name, seconds=seconds))

    def discover(self, allow_empty: bool = False) -> list[str]:
        return list(self.call("discover", is_slow=True, allow_empty=allow_empty))

    def load(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        self.call("load", is_slow=True, name=name, config=config, files=dict(files or {}))

    def unload(self, name: str, steps_too: bool = False) -> None:
        self.call("unload", is_slow=True, name=name, steps_too=steps_too)

    def call(self, method: str, is_slow: bool = False, **arguments: Any) -> Any:
        """Block until one of the host's services has answered."""
        message = doorbell.pack_call(method, arguments)
        return plain.unpack(self.ask(self.link(), doorbell.CALL, message, is_slow))

    def ask(self, link: Uplink, kind: int, message: bytes, is_slow: bool = False) -> Any:
        """Block until the host has answered a message, or raise its error."""
        letter = self._letter(link, kind, next(link.tokens), message)
        with self._reactor.lock:
            question = link.expect(letter.token)
            link.post(letter)
        return self._await(question, patience.get(), is_slow)

    def _await(self, question: Question, limit: Patience | None, is_slow: bool = False) -> Any:
        reactor, timer = self._reactor, None
        expire = partial(self._expire, question, limit)
        try:
            with reactor.lock:
                if not (question.ready or is_slow):
                    seconds = _ANSWER_SECONDS if limit is None else limit.seconds
                    timer = reactor.timers.judge_later(seconds, expire)
            reactor.wait(question)
        finally:  # after Ctrl-C, the timer would keep the answer, which may be a large block
            if timer is not None:
                with reactor.lock:
                    timer.cancel()
        answer = question.answer if question.ready else _closed("was")
        if isinstance(answer, InferenceError):
            raise restate(answer)
        return answer

    def _expire(self, question: Question, limit: Patience | None) -> None:
        question.settle(timed_out(*limit) if limit else self._silence(None))

    def _silence(self, limit: Patience | None) -> InferenceError:
        if limit is not None and limit.seconds <= _ANSWER_SECONDS:
            return timed_out(*limit)
        message = f"the host at {self._path} has not answered for {_ANSWER_SECONDS:g} s"
        return InferenceError(message, Code.UNAVAILABLE)

    def _letter(self, link: Uplink, kind: int, token: int, message: bytes) -> Letter:
        """Blocks for a block, if the message outgrows the outbox."""
        if len(message) <= link.outbox_capacity:
            return Letter(kind, token, message, [])
        block = borrow(self, link, len(message), ON_CPU)
        block.segment.memory[block.offset : block.offset + len(message)] = message
        return Letter(kind, token, message, [block], handle=block.handle)

    def _connect(self, welcome: Welcome) -> Uplink:
        link = None
        try:
            with self._connecting:
                if not (self._has_reactor or self._is_closed):
                    self._wait_with(Reactor())
                    self._reactor.repair, self._has_reactor = self._repair, True
            with self._reactor.lock:
                if not self._is_closed:
                    link = self._link = Uplink(self._reactor, self._path, welcome)
                    return link
            os.close(welcome.outbox_fd)
            raise _closed("was")
        except (OSError, RuntimeError) as error:  # no descriptor, or no thread
            message = f"cannot connect to {self._path}: {error}"
            raise InferenceError(message, Code.UNAVAILABLE) from None
        finally:
            if link is None:
                self._hang_up(welcome)

    def _hang_up(self, welcome: Welcome) -> None:
        """After Ctrl-C, the reactor may be watching for a link that was only half made."""
        if self._has_reactor:
            with self._reactor.lock:
                self._reactor.unwatch(welcome.socket.fileno())
        welcome.socket.close()
        welcome.tether.close()

    def _repair(self, name: str | None) -> None:
        if self._link is not None:
            self._link.interrupted()
        self._reactor.timers.rearm()

    def _disown(self) -> None:
        if self._has_reactor:
            self._reactor.lock = cast(Any, ParentsLock(_FORKED))
            for call in self._calls:
                call.ready = True  # so that its caller meets that lock, and does not wait
        if self._link is not None:
            self._link.disown()
        self._link, self._has_reactor = None, False
        self._dialing, self._connecting = threading.RLock(), threading.RLock()


def _release(lock: threading.RLock) -> None:
    with suppress(RuntimeError):  # it was not had
        lock.release()


def _closed(verb: str) -> InferenceError:
    return InferenceError(f"the connection {verb} closed", Code.UNAVAILABLE)


@cache
def _remotes() -> weakref.WeakSet[RemoteEngine]:
    remotes: weakref.WeakSet[RemoteEngine] = weakref.WeakSet()

    def disown() -> None:
        for remote in remotes:
            remote._disown()

    os.register_at_fork(after_in_child=disown)
    return remotes
