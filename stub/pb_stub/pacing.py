"""Holding back a stream whose reader is behind, without holding back any other stream.

The host sets a request's `paused` byte, and changes it whenever the reader takes a response.
What `send` does then depends on who is sending:

    a thread that serves one stream at a time   blocks until the reader catches up
    a task of an async execute()                is suspended at its next `await`
    a thread or an event loop that is shared    blocks while no other stream has work. Otherwise it
                                                gives the reader a moment, and then sends anyway

Other streams may be queued behind the first two, as behind a lock. So they too send anyway once
the reader has stopped and the others have fallen silent. The host keeps what is sent past the
pause, up to a limit, and then cancels that stream.
"""

from __future__ import annotations

import sys
import threading
import types
import weakref
from collections.abc import Awaitable, Callable, Collection, Generator, Sized
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol

from pb_runtime.wire import doorbell
from pb_stub.link import ANYTHING, Link, unpausing

# How long one reader may keep a shared thread from other streams, once for each pause.
_PATIENCE_SECONDS = 0.25
# So many go past a pause at once, to let a task reach an `await` or an iterative step return.
_SENDS_TO_GIVE_WAY = 16
# A sender is let go once its reader has read nothing, and others have sent nothing, for this long.
_STARVED_SECONDS = 2.0


class Pausable(Protocol):
    """A request of a decoupled model."""

    token: int
    finished: bool
    past_pause: int

    def pause_mark(self) -> int:
        """Zero unless it is paused. It changes as the reader reads."""


class _Sender(threading.local):
    """What is known of the thread that is sending."""

    token = 0  # of the stream that it last sent for
    is_reused = False  # it has sent for another stream before
    is_shared = False  # it has done so while that one was still open
    of_task: weakref.WeakSet[Pausable] | None = None  # those of the paced task that it is running


class Pacing:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._streams = weakref.WeakValueDictionary[int, Pausable]()
        self._jobs: Sized = ()
        self._first_threads = weakref.WeakSet[threading.Thread]()
        self._sender = _Sender()
        self._blocked: set[int] = set()  # the shared threads that are waiting
        self._sends = 0
        self._on_wake: dict[int, set[Callable[[], object]]] = {}  # suspended tasks, by stream
        link.handlers[doorbell.WAKE] = self._wake_tasks

    def start(self, jobs: Sized) -> None:
        """Call this after initialize(). `jobs` are those that wait for the stub's event loop."""
        self._jobs = jobs
        self._first_threads.update(threading.enumerate())

    def add(self, stream: Pausable) -> None:
        self._streams[stream.token] = stream
        if self._blocked:  # the host's answer makes them look again, and see this one
            self._link.ring(doorbell.SYNC)

    def before_send(self, stream: Pausable, is_iterative: bool) -> None:
        """Block for as long as the rules above say, and count a send that is past the pause."""
        sender = self._sender
        if sender.token != stream.token:
            earlier = self._streams.get(sender.token)
            sender.is_shared |= earlier is not None and not earlier.finished
            sender.is_reused, sender.token = sender.token != 0, stream.token
        if sender.of_task is not None:
            sender.of_task.add(stream)
        if not stream.pause_mark():
            has_caught_up = True
        elif is_iterative and stream.past_pause < _SENDS_TO_GIVE_WAY:
            has_caught_up = False  # the host keeps its next step back instead
        elif (has_loop := _has_loop()) or sender.is_shared:
            has_caught_up = self._hold_shared(stream, _SENDS_TO_GIVE_WAY if has_loop else 0)
        else:
            has_caught_up = self._hold_alone(stream)
        stream.past_pause = 0 if has_caught_up else stream.past_pause + 1
        self._sends += 1

    # Threads. Each of these says whether the reader has caught up.

    def _hold_shared(self, stream: Pausable, free_sends: int) -> bool:
        can_go = _once_unpaused(stream)
        self._blocked.add(threading.get_ident())
        try:
            self._link.wait(lambda: can_go() or self._others_wait(), ANYTHING)
        finally:
            self._blocked.discard(threading.get_ident())
        if stream.past_pause == free_sends:
            self._link.wait(can_go, unpausing(stream.token), _PATIENCE_SECONDS)
        return can_go()

    def _hold_alone(self, stream: Pausable) -> bool:
        """The first send past a pause lets a thread show that it takes turns between streams."""
        can_go, topic = _once_unpaused(stream), unpausing(stream.token)
        may_have_queue = self._sender.is_reused or threading.current_thread() in self._first_threads
        if stream.past_pause and not may_have_queue:
            self._link.wait(can_go, topic)
        elif stream.past_pause > 1 and self._others_wait():
            return False
        has_starved_others = self._starvation([stream])
        while not can_go():
            sends = self._sends
            self._link.wait(can_go, topic, _PATIENCE_SECONDS)
            is_trial = not stream.past_pause and sends == self._sends and self._others_wait()
            if is_trial or has_starved_others():
                break
        return can_go()

    # Tasks.

    @types.coroutine
    def paced(self, work: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await `work`, and suspend it between its steps while all that it sends for is paused.

        An `asyncio.timeout` may expire meanwhile, around a step that had finished in time. So a
        cancellation waits for one more step, and is dropped if the timeout takes it back by then.
        """
        import asyncio

        steps, streams = work.__await__(), weakref.WeakSet[Pausable]()
        error: BaseException | None = None
        earlier: int | None = None  # while one waits: the task's cancellations before the pause
        while True:
            outer, self._sender.of_task = self._sender.of_task, streams
            try:
                awaited = steps.send(None) if error is None else steps.throw(error)
            except StopIteration as end:
                if earlier is not None and _cancellations() > earlier:
                    raise asyncio.CancelledError from None
                return end.value
            finally:
                error, self._sender.of_task = None, outer
            if earlier is not None and _cancellations() > earlier:
                _cancel_again()
            earlier = None
            try:
                yield awaited
                if _are_held(streams):
                    earlier = _cancellations()
                    yield from self._suspend(streams).__await__()
                    earlier = None
            except asyncio.CancelledError as cancelled:
                # A timeout's has no message. anyio's have one, and must stay in their scope.
                if earlier is None or cancelled.args or _cancellations() <= earlier:
                    error, earlier = cancelled, None
            except BaseException as thrown:
                error, earlier = thrown, None

    async def _suspend(self, streams: Collection[Pausable]) -> None:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        tokens = [stream.token for stream in streams]

        def wake() -> None:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(woken.set)

        for token in tokens:
            self._on_wake.setdefault(token, set()).add(wake)
        has_starved_others = self._starvation(streams)
        try:
            while _are_held(streams):
                timer = loop.call_later(_PATIENCE_SECONDS, woken.set)
                await woken.wait()
                timer.cancel()
                woken.clear()
                if has_starved_others():
                    for stream in streams:  # so that it is not suspended again in this pause
                        stream.past_pause += _SENDS_TO_GIVE_WAY + 1
        finally:
            for token in tokens:
                self._on_wake[token].discard(wake)
                if not self._on_wake[token]:
                    del self._on_wake[token]

    def _wake_tasks(self, message: bytes | None, token: int, handle: int) -> None:
        for wake in list(self._on_wake.get(token, ())):
            wake()

    # Other streams.

    def _others_wait(self) -> bool:
        """Whether there is work that is not paused."""
        streams = (reference() for reference in self._streams.valuerefs())
        return bool(self._jobs) or any(s and not (s.finished or s.pause_mark()) for s in streams)

    def _starvation(self, held: Collection[Pausable]) -> Callable[[], bool]:
        """A check, to be made often, of whether others have waited long while nothing has moved."""
        since, seen = monotonic(), None

        def check() -> bool:
            nonlocal since, seen
            progress = (self._sends, [stream.pause_mark() for stream in held])
            if progress != seen or not self._others_wait():
                since, seen = monotonic(), progress
            return monotonic() - since > _STARVED_SECONDS

        return check


def _has_loop() -> bool:
    return "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop() is not None


def _once_unpaused(stream: Pausable) -> Callable[[], bool]:
    """A check that stays true, even if the stream is paused again at once."""
    was_unpaused = False

    def check() -> bool:
        nonlocal was_unpaused
        return (was_unpaused := was_unpaused or not stream.pause_mark())

    return check


def _are_held(streams: Collection[Pausable]) -> bool:
    held = False
    for stream in streams:
        if not stream.finished:
            if not stream.pause_mark() or stream.past_pause > _SENDS_TO_GIVE_WAY:
                return False
            held = held or stream.past_pause > 0
    return held


def _cancellations() -> int:
    """Of the running task. Python 3.10 does not count them, and has no `asyncio.timeout`."""
    task = sys.modules["asyncio"].current_task()
    return task.cancelling() if hasattr(task, "cancelling") else 0


def _cancel_again() -> None:
    task = sys.modules["asyncio"].current_task()
    task.uncancel()
    task.cancel()
