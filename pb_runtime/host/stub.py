"""One running stub: its process, joined to its sessions.

However a stub ends, it ends in `_exited`, once the kernel confirms it. Only
then are its loans taken back, because until then it may still be writing.
"""

from __future__ import annotations

import os
import re
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Protocol

from pb_runtime.arena.arena import Arena
from pb_runtime.arena.segment import Segment
from pb_runtime.errors import Code, DeadlineExceeded, InferenceError, StubCrashed, restate
from pb_runtime.host.channel import Channel
from pb_runtime.host.messenger import Messenger
from pb_runtime.host.process import Process
from pb_runtime.host.session import Owner, Session
from pb_runtime.host.thread import StubThread
from pb_runtime.log import log
from pb_runtime.loop.reactor import Reactor
from pb_runtime.request import Request
from pb_runtime.wire.structs import REASON, WireError

# The current thread's innermost frame that is not ours, such as the line of a BLS call.
_OURS = r".*/(?:pb_stub|triton_python_backend_utils)/"
_FRAME = re.compile(
    rf'Current thread.*\n(?:  File.*\n)*?  File "(?!{_OURS})(.*)", line (\d+) in (.*)'
)
# The profiler's thread, while it sleeps.
_IDLE_THREAD = re.compile(r"Thread 0x.*\n(?:  File.*\n)?.*/pb_stub/profiler.py.* in _listen\n\n")
# How long a stub that has overrun gets to write where it is.
_TRACE_SECONDS = 1.0
# A hung driver or file system can keep even a killed process from exiting.
_EXIT_SECONDS = 5.0

# Gets the cause, and the function that fails the stub's requests and returns those it never saw.
OnExit = Callable[[InferenceError, Callable[[InferenceError], list[Request]]], None]


class Starter(Protocol):
    """An interpreter, or a template."""

    @property
    def executable(self) -> str: ...

    def start(self) -> Process | StubThread: ...


class Stub:
    def __init__(
        self,
        reactor: Reactor,
        arena: Arena,
        starter: Starter,
        owner: Owner,
        title: str,
        on_exit: OnExit,
    ) -> None:
        """Block until the process has started."""
        self.exited = threading.Event()
        self.started = time.monotonic()
        self.abandoned = False  # it is being ended, and nothing more is read from it
        self.hooks: list[str] = []  # those of the loaded model, once there is one
        self.readiness: Future[Any] | None = None  # the latest call of its is_ready()
        self.said_ready = True
        self._reactor = reactor
        self._owner = owner
        self._on_exit = on_exit
        self._verdict: InferenceError | None = None
        self._overrun: tuple[type[InferenceError], str] | None = None
        self._error: InferenceError | None = None
        self._doing = ""
        self._forks: dict[Session, Channel] = {}
        try:
            with ExitStack() as undo:
                undo.callback(arena.close_outbox, outbox := arena.open_outbox())
                self._process = starter.start()
                self.pid = self._process.pid
                self.name = f"{title} (pid {self.pid})"
                undo.callback(self._process.close_descriptors)
                undo.callback(self._process.reap)
                self._connect(arena, outbox)
                undo.pop_all()
        except (OSError, RuntimeError) as error:  # the second is for want of a thread
            message = f"cannot start {starter.executable} for model '{owner.model_name}'"
            raise InferenceError(f"{message}: {error}", Code.UNAVAILABLE) from None

    def _connect(self, arena: Arena, outbox: Segment) -> None:
        """Join the new process to the reactor, or leave nothing of it there."""
        reactor, process = self._reactor, self._process
        with reactor.lock, ExitStack() as undo:
            self._channel = Channel(reactor, process.doorbell, self)
            undo.callback(self._channel.close)
            messenger = Messenger(arena, outbox, self._channel.send, reactor.offload)
            self.session = Session(messenger, self._owner)
            self._channel.listen(messenger.mailbox, self.session.receive, process.kill)
            process.fork_socket.setblocking(False)
            reactor.watch_in_background(process.fork_socket.fileno(), self._accept_fork)
            reactor.watch_in_background(process.exit_fd, self._exited)
            undo.pop_all()

    def call(self, method: str, timeout: float | None = None, **arguments: Any) -> Any:
        """Block until the stub has run `method`; raise what it raised, or why it died."""
        with self._reactor.lock:
            self.require_alive()
            self._doing = method
            future = self.session.call(method, arguments)
        try:
            result = future.result(timeout)
        except FutureTimeout:
            raise DeadlineExceeded(
                f"{self.name} did not finish {method} within {timeout:g} s"
            ) from None
        finally:
            self._doing = ""
        if isinstance(result, InferenceError):
            raise restate(result)  # raising a local makes a cycle
        return result

    def require_alive(self) -> None:
        if self._error is not None:
            raise restate(self._error)

    def tell(self, method: str, **arguments: Any) -> bool:
        """As `call`, without waiting. Says whether the stub was there to be told."""
        with self._reactor.lock:
            if self._error is None:
                self.session.call(method, arguments)
            return self._error is None

    def send_descriptors(self, fds: tuple[int, ...]) -> None:
        """For a template's next fork, or an instance's profiler. A stub that has died gets none."""
        with suppress(ConnectionError):
            socket.send_fds(self._process.fork_socket, [b"\0"], fds, socket.MSG_NOSIGNAL)

    def spare(self, fork: int) -> None:
        """For a template, whose end is not to be that of this fork."""
        assert isinstance(self._process, Process)
        with self._reactor.lock:
            self._process.spare(fork)

    def kill(self, verdict: InferenceError | None = None) -> None:
        """End the stub. Its open requests fail with the first verdict given."""
        self._verdict = self._verdict or verdict
        self._process.kill()

    def abandon(self, verdict: InferenceError) -> None:
        """End the stub, and believe nothing more that it says."""
        if self._reactor.is_torn:  # it is not to blame, and has yet to run finalize()
            return
        self.abandoned = True
        self.kill(verdict)
        for channel in (self._channel, *self._forks.values()):
            channel.close()

    def expire(self, kind: type[InferenceError], how: str) -> None:
        """End a stub that has run out of time, with an error that says where it was."""
        if self._overrun is None:
            self._overrun = (kind, f"{self.name} {how}{self._activity()}")
            self._process.kill_with_trace()
            self._reactor.timers.call_later(_TRACE_SECONDS, self.kill)

    def private_bytes(self) -> int:
        return self._process.private_bytes()

    def note_descendants(self) -> None:
        self._process.note_descendants()

    def end(self, verdict: InferenceError | None = None, grace: float = 0) -> None:
        """Block until the stub is gone, killing it if it has not left within `grace` seconds."""
        with self._reactor.lock:
            self._verdict = self._verdict or verdict
        if not self.exited.wait(grace):
            with self._reactor.lock:
                self.kill()
            if not self.exited.wait(_EXIT_SECONDS):
                log.error("%s was killed but is stuck in the kernel; not waiting", self.name)
        if isinstance(self._process, Process):
            self._process.await_output()

    def disown(self) -> None:
        """In a fork of the host: close the copies that would keep the stub alive."""
        self._process.close_descriptors()
        for channel in self._forks.values():
            channel.close_descriptor()

    def stopped_reading(self) -> None:
        self.abandon(StubCrashed(f"{self.name} was ended because it had stopped reading"))

    def talked_nonsense(self, error: WireError) -> None:
        self.abandon(StubCrashed(f"{self.name} was ended for a corrupt message ({error})"))

    def interrupted(self) -> None:
        self.abandon(StubCrashed(f"{self.name} was ended after an interrupt in the host"))
        self._reactor.repair(self._owner.model_name)

    def _accept_fork(self) -> None:
        forks = self._process.fork_socket
        try:
            greeting, fds, _, _ = socket.recv_fds(forks, 1, 1)
        except BlockingIOError:
            return
        except ConnectionResetError:  # a template has died with descriptors on their way to it
            greeting, fds = b"", []
        if not greeting:
            self._reactor.unwatch(forks.fileno())
        for fd in fds:
            os.set_inheritable(fd, False)
            try:
                link = socket.socket(fileno=fd)
            except OSError:
                return os.close(fd)
            self._reactor.offload(self.session.arena.open_outbox, partial(self._admit_fork, link))

    def _admit_fork(self, link: socket.socket, outbox: Segment | InferenceError) -> None:
        """A child that the model has forked gets a session of its own."""
        arena = self.session.arena
        if isinstance(outbox, InferenceError):
            return link.close()
        if self._error is not None or self.abandoned:
            arena.close_outbox(outbox)
            return link.close()
        channel = Channel(self._reactor, link, self)
        messenger = Messenger(arena, outbox, channel.send, self._reactor.offload)
        session = Session(messenger, self._owner, self.session)
        channel.listen(messenger.mailbox, session.receive, partial(self._end_fork, session))
        self._forks[session] = channel

    def _end_fork(self, session: Session) -> None:
        self._forks.pop(session).close()
        session.end(StubCrashed(f"a child of {self.name} has exited"))

    def _exited(self) -> None:
        process = self._process
        if not process.has_exited():
            return
        how = process.reap()
        self._channel.drain()
        process.keep(self.session.lent())
        error = self._error = self._verdict or self._describe(how, process.last_words())
        error.model = self._owner.model_name
        self._channel.close()
        self._reactor.unwatch(process.fork_socket.fileno())
        self._reactor.unwatch(process.exit_fd)
        process.close_descriptors()
        self._on_exit(error, self._end_sessions)
        self.exited.set()

    def _end_sessions(self, error: InferenceError) -> list[Request]:
        for session in list(self._forks):
            self._end_fork(session)
        return self.session.end(error)

    def _activity(self) -> str:
        doing = "execute" if self.session.running else self._doing
        return f" in {doing}()" if doing else ""

    def _describe(self, how: str, last_words: str) -> InferenceError:
        kind, message = self._overrun or (StubCrashed, f"{self.name} {how}{self._activity()}")
        if last_words.startswith(REASON):
            reason, _, last_words = last_words.removeprefix(REASON).partition("\n")
            message += f": {reason}"
        if frame := _FRAME.search(last_words):
            message += f". Last frame: {frame[1]}:{frame[2]} in {frame[3]}"
        return kind(message, traceback=_IDLE_THREAD.sub("", last_words))
