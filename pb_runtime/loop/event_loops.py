"""Waiting from asyncio: each event loop reads the stubs for its own tasks."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import get_ident

from pb_runtime.loop.reactor import Reactor, Waiter

# A loop may start many requests in one turn. Looking in between keeps the stubs busy meanwhile.
_WAITS_PER_LOOK = 16


class EventLoops:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        # Each loop owns its wakeup, through the reader's callback, and closes it by closing.
        self._wakeups: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, int] = (
            weakref.WeakKeyDictionary()
        )
        self._latest: Callable[[], object] = lambda: None  # the loop that has waited last
        self._waits = 0

    def wait(self, waiter: Waiter) -> asyncio.Future[None]:
        """Done once `waiter` is set, as it must be even if this is cancelled. Takes the lock."""
        reactor = self._reactor
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        with reactor.lock:
            if waiter.ready:
                future.set_result(None)
                return future
            if self._latest() is not loop:
                self._attach(loop)
            waiter.wake = partial(self._wake, waiter, future, get_ident())
            reactor.awaited.add(waiter)
            reactor.note_awaited()
            self._waits += 1
            if not self._waits % _WAITS_PER_LOOK:
                reactor.look()
        if len(reactor.awaited) == 1:  # by the loop's next turn, others may have joined it
            loop.call_soon(reactor.spin_for, waiter)
        return future

    def after_turn(self, action: Callable[[], None]) -> None:
        """Have `action` run, under the lock, once the tasks that are ready now have run."""
        self._waits = 0
        asyncio.get_running_loop().call_soon(self._act, action)

    def close(self) -> None:
        for loop, fd in list(self._wakeups.items()):
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(loop.remove_reader, fd)

    def _act(self, action: Callable[[], None]) -> None:
        with self._reactor.lock:
            try:
                action()
            except BaseException:
                self._reactor.repair(None)
                raise

    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop not in self._wakeups:
            wakeup = self._reactor.new_wakeup()
            loop.add_reader(wakeup.epoll.fileno(), self._reactor.answer_wakeup, wakeup)
            self._wakeups[loop] = wakeup.epoll.fileno()
        self._latest = weakref.ref(loop)

    def _wake(self, waiter: Waiter, future: asyncio.Future[None], thread: int) -> None:
        loop = future.get_loop()
        try:
            if get_ident() == thread:
                _resolve(future)
            else:
                loop.call_soon_threadsafe(_resolve, future)
        except RuntimeError:
            if not loop.is_closed():
                raise
        self._reactor.awaited.discard(waiter)
        self._reactor.note_awaited()
        waiter.wake = None  # last, so that the repair after an interrupt does all this again


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
