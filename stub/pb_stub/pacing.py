"""Holding back a stream whose reader is behind, without holding back any other stream.

The host sets a request's `paused` flag. What `send` does then depends on who is sending:

    a thread that serves this stream alone    blocks until the reader catches up
    the task of an async execute()            is suspended at its next `await`
    a thread or an event loop that is shared  blocks while no other stream needs it. Otherwise it
                                              gives the reader a moment, and then sends anyway

The host keeps what is sent past the pause, up to a limit, and then cancels that stream.
"""

from __future__ import annotations

import sys
import threading
import types
import weakref
from collections.abc import Awaitable, Callable, Generator, Sequence, Sized
from contextlib import suppress
from typing import Any, Protocol

from pb_runtime.wire import doorbell
from pb_stub.link import ANYTHING, Link, unpausing

# How long one reader may keep a shared thread from other streams, once for each pause.
_PATIENCE_SECONDS = 0.25
# An event loop sends this many past a pause at once, so that its task can reach an `await`.
_SENDS_TO_REACH_AN_AWAIT = 16
# A suspended task may hold a lock. It is let go once other streams have sent nothing for this long.
_STARVED_SECONDS = 2.0


class Pausable(Protocol):
    """A request of a decoupled model."""

    token: int
    finished: bool
    past_pause: int

    def is_paused(self) -> bool: ...


class Pacing:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._streams = weakref.WeakValueDictionary[int, Pausable]()
        self._jobs: Sized = ()
        self._shared_threads = weakref.WeakSet[threading.Thread]()
        self._of_thread = threading.local()  # `token` is the stream that it has sent for first
        self._blocked: set[int] = set()  # the shared threads that are waiting
        self._sends = 0
        self._on_wake: dict[int, Callable[[], object]] = {}  # for each suspended task's streams
        link.handlers[doorbell.WAKE] = self._wake_task

    def start(self, jobs: Sized) -> None:
        """Call this after initialize(). `jobs` are those that wait for the stub's event loop."""
        self._jobs = jobs
        self._shared_threads.update(threading.enumerate())

    def add(self, stream: Pausable) -> None:
        self._streams[stream.token] = stream
        if self._blocked:  # the host's answer makes them look again, and see this one
            self._link.ring(doorbell.SYNC)

    def before_send(self, stream: Pausable) -> None:
        """Block for as long as the rules above say, and count a send that is past the pause."""
        self._sends += 1
        if vars(self._of_thread).setdefault("token", stream.token) != stream.token:
            self._of_thread.is_shared = True
        is_past_pause = stream.is_paused() and not self._hold_back(stream)
        stream.past_pause = stream.past_pause + 1 if is_past_pause else 0

    @types.coroutine
    def paced(self, work: Awaitable[Any], streams: Sequence[Pausable]) -> Generator[Any, Any, Any]:
        """Await `work`, and suspend it between its steps while all its streams are paused."""
        steps = work.__await__()
        error: BaseException | None = None
        while True:
            try:
                awaited = steps.send(None) if error is None else steps.throw(error)
            except StopIteration as end:
                return end.value
            finally:
                error = None
            try:
                yield awaited
                if _are_held(streams):
                    yield from self._suspend(streams).__await__()
            except BaseException as thrown:  # such as the task's cancellation
                error = thrown

    def _hold_back(self, stream: Pausable) -> bool:
        """Say whether the reader has caught up."""
        caught_up = False

        def can_go() -> bool:
            nonlocal caught_up
            return (caught_up := caught_up or not stream.is_paused())

        has_loop = "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop()
        is_shared = vars(self._of_thread).get("is_shared")
        if not (has_loop or is_shared or threading.current_thread() in self._shared_threads):
            self._link.wait(can_go, unpausing(stream.token))
            return True
        self._blocked.add(threading.get_ident())
        try:
            self._link.wait(lambda: can_go() or self._others_wait(), ANYTHING)
        finally:
            self._blocked.discard(threading.get_ident())
        if stream.past_pause == (_SENDS_TO_REACH_AN_AWAIT if has_loop else 0):
            self._link.wait(can_go, unpausing(stream.token), _PATIENCE_SECONDS)
        return caught_up

    async def _suspend(self, streams: Sequence[Pausable]) -> None:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        for stream in streams:
            self._on_wake[stream.token] = lambda: loop.call_soon_threadsafe(woken.set)
        try:
            while _are_held(streams):
                sends, others_waited = self._sends, self._others_wait()
                try:
                    await asyncio.wait_for(woken.wait(), _STARVED_SECONDS)
                    woken.clear()
                except asyncio.TimeoutError:
                    if others_waited and self._others_wait() and sends == self._sends:
                        for stream in streams:  # so that it is not suspended again in this pause
                            stream.past_pause += _SENDS_TO_REACH_AN_AWAIT + 1
        finally:
            for stream in streams:
                self._on_wake.pop(stream.token, None)

    def _wake_task(self, message: bytes | None, token: int, handle: int) -> None:
        if wake := self._on_wake.get(token):
            with suppress(RuntimeError):  # the loop is closed
                wake()

    def _others_wait(self) -> bool:
        """Whether there is work that is not paused."""
        streams = (reference() for reference in self._streams.valuerefs())
        return bool(self._jobs) or any(s and not (s.finished or s.is_paused()) for s in streams)


def _are_held(streams: Sequence[Pausable]) -> bool:
    held = False
    for stream in streams:
        if not stream.finished:
            if not stream.is_paused() or stream.past_pause > _SENDS_TO_REACH_AN_AWAIT:
                return False
            held = True
    return held
