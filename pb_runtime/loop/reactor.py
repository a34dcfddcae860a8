"""Who reads the stubs: whoever is waiting.

Every descriptor of a runtime sits in one epoll set, and handling an event for
someone else is as good as handling one's own. The set is read by, in this order:

1. the *leader*: a blocked thread, or a loop that spins for its only task. Other
   blocked threads sleep until their own answer has come or the lead passes to them;
2. event loops that have a task waiting;
3. the background thread.

So a lone caller wakes no thread but itself. In busy times the background thread
is not even called back between two waits: it *naps*, and looks in every 10 ms.

Rare work (a stub's exit, deferred actions, chores) belongs to the background
thread alone, where no Ctrl-C can land. Slow work belongs to the workers.
"""

from __future__ import annotations

import io
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pb_runtime.arena.budget import has_cpu_quota
from pb_runtime.loop.conditions import Conditions
from pb_runtime.loop.timers import STALL_SECONDS, Timers
from pb_runtime.loop.workers import Workers, run_safely
from pb_runtime.queues import SimpleQueue
from pb_runtime.wire.mailbox import Events, Mailbox, Spinner

# How long a stalled event loop can keep the background thread from work that is not its own.
_STANDBY_SECONDS = STALL_SECONDS / 2
_NAP_SECONDS = 0.01
_CHORE_SECONDS = 0.1  # at least; an idle runtime does its chores once per standby period
_BUSY_WAITS = 32  # within one standby period
_MOST_EVENTS = 32
_READS_BEFORE_TIMERS = 8  # enough to empty a stub's socket, and no flood can hold a timer up
_ONE = (1).to_bytes(8, sys.byteorder)


NOTHING_EXPECTED: tuple[Mailbox | None, Events] = (None, [])


class Waiter:
    """Something that one thread or task waits for."""

    __slots__ = ("ready", "wake")

    def __init__(self) -> None:
        self.ready = False
        self.wake: Callable[[], object] | None = None

    def set(self) -> None:
        self.ready = True
        if self.wake is not None:
            self.wake()


_NOBODY = Waiter()


class Wakeup:
    """A descriptor that is readable while `source` is, unless it is muted."""

    def __init__(self, source: int) -> None:
        self.epoll = select.epoll()
        self.epoll.register(source, select.EPOLLIN)
        self._source = source
        self._muted: bool | None = False

    def mute(self, muted: bool) -> None:
        if muted != self._muted:
            self._muted = None  # unknown, if an interrupt follows
            self.epoll.modify(self._source, 0 if muted else select.EPOLLIN)
            self._muted = muted


class Reactor:
    def __init__(self, spin: bool | None = None) -> None:
        """By default it spins unless a CPU quota would make the process pay for that later."""
        self.spins = not has_cpu_quota() if spin is None else spin
        self.lock = threading.RLock()
        self.timers = Timers()
        self.closed = False
        # A signal handler has cut into a step under the lock to close the runtime. The books may
        # be half written, so no stub is blamed for what seems wrong from then on.
        self.is_torn = False
        self.has_outside_callers = False  # whom no thread here reads for, so there is no napping
        self.awaited: set[Waiter] = set()  # by tasks, whose loops read for them
        self.chores: set[Callable[[], object]] = set()  # run a few times a second
        # Called under the lock when an interrupt cuts work short, with the model's name if known.
        self.repair: Callable[[str | None], None] = lambda name: None
        self._epoll = select.epoll()
        # The mailbox of the stub spoken to last, and the event that stands for a doorbell in it.
        self.expected = NOTHING_EXPECTED
        self._peek = partial(self._epoll.poll, 0, _MOST_EVENTS)
        self._handlers: dict[int, Callable[[], object]] = {}
        self._background_handlers: dict[int, Callable[[], object]] = {}
        self._nudges = _new_eventfd()
        self._nudge = partial(self._nudges.write, _ONE)  # wakes the leader
        self._deferred: deque[Callable[[], object]] = deque()
        self.conditions = Conditions(self.lock)
        self._spinner = Spinner(self.spins)
        self._leader = 0
        self._interrupted_leader = 0  # it is in a signal handler, and will go back to its poll
        self._followers: dict[Waiter, None] = {}
        self._muted_wakeups: set[Wakeup] = set()
        self._waits = 0  # since the background thread last looked
        self._napping = False
        self._standby = self.new_wakeup()
        self._alarm = _new_eventfd()  # wakes the background thread, and no other
        self.watch_in_background(self._alarm.fileno(), self._run_deferred)
        self.watch(self.timers.fd, self._run_timers)
        self.watch(self._nudges.fileno(), self._take_nudge)
        self._thread = threading.Thread(target=self._stand_by, name="pb-reactor", daemon=True)
        self._workers = Workers(self.lock, self.conditions.review)
        self.offload = self._workers.offload
        try:
            self._thread.start()
        except RuntimeError:
            self._workers.close()
            raise

    def watch(self, fd: int, handler: Callable[[], object]) -> None:
        """Call `handler` while `fd` is readable. It must not block, and may be called in vain."""
        self._handlers[fd] = handler
        self._epoll.register(fd, select.EPOLLIN)

    def watch_in_background(self, fd: int, handler: Callable[[], object]) -> None:
        self._background_handlers[fd] = handler
        self._standby.epoll.register(fd, select.EPOLLIN)

    def watch_writable(self, fd: int, wanted: bool) -> None:
        self._epoll.modify(fd, select.EPOLLIN | select.EPOLLOUT if wanted else select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None) is not None:
            self._epoll.unregister(fd)
        elif self._background_handlers.pop(fd, None) is not None:
            self._standby.epoll.unregister(fd)

    def defer(self, action: Callable[[], object]) -> None:
        """Have `action` run soon, under the lock. Takes no lock, so a finalizer may call it."""
        self._deferred.append(action)
        with suppress(ValueError):  # closed
            self._alarm.write(_ONE)

    def give_way(self) -> None:
        """For a signal handler that closes the runtime: have others read in its thread's place."""
        if self._leader == threading.get_ident():
            self._interrupted_leader, self._leader = self._leader, 0
            self._pass_the_lead()

    def wait(self, waiter: Waiter) -> None:
        """Block until `waiter` is set."""
        me = threading.get_ident()
        try:
            while True:
                with self.lock:
                    if waiter.ready or self.closed:
                        return self._resign(waiter, me)
                    # An interrupted `_resign` can leave us as the leader.
                    if not self._leader or self._leader == me:
                        self._followers.pop(waiter, None)
                        self._leader = me
                        if not self._napping:  # or it is muted already
                            self._standby.mute(True)
                        waiter.wake = self._nudge
                        break
                    gate: SimpleQueue[None] = SimpleQueue()
                    waiter.wake = partial(gate.put, None)
                    self._followers[waiter] = None
                gate.get()
            while True:
                mailbox, stand_in = self.expected
                events = None if self._followers else self._spinner.spin(self._peek, mailbox)
                if events is None:
                    events = self._epoll.poll(-1, _MOST_EVENTS)
                with self.lock:
                    waiter.wake = None  # it needs no nudge while it is the one that handles events
                    self._handle(events or stand_in)
                    if waiter.ready or self.closed:
                        return self._resign(waiter, me)
                    waiter.wake = self._nudge
        except BaseException:  # not `finally`: the interrupt may have landed in `_resign`
            with self.lock:
                self._resign(waiter, me)
                if self.is_torn:  # we may have gone on with descriptors that are closed by now
                    self.repair(None)
            raise

    def spin_for(self, waiter: Waiter) -> None:
        """Lead for one spin, if a task waits for `waiter` and no other waits. Takes the lock."""
        me = threading.get_ident()
        try:
            with self.lock:
                if self._leader or self.closed or self.awaited != {waiter}:
                    return
                self._leader = me
            mailbox, stand_in = self.expected
            events = self._spinner.spin(self._peek, mailbox)
            with self.lock:
                if events is not None:
                    self._handle(events or stand_in)
                self._resign(_NOBODY, me)
        except BaseException:
            with self.lock:
                self._resign(_NOBODY, me)
            raise

    def new_wakeup(self) -> Wakeup:
        return Wakeup(self._epoll.fileno())

    def answer_wakeup(self, wakeup: Wakeup) -> None:
        """Takes the lock."""
        with self.lock:
            if self._leader and not self.closed:
                self._muted_wakeups.add(wakeup)
                wakeup.mute(True)
            self.look()

    def look(self) -> None:
        """Handle what is ready now, unless a leader is doing so."""
        if not (self._leader or self.closed):
            self._handle(self._peek())

    def note_awaited(self) -> None:
        """Call this after a change to `awaited`."""
        if self._napping:
            self._waits += 1
        else:
            self._pass_the_lead()

    def close(self) -> None:
        """Block until the background thread has ended. Every waiter must have been set."""
        with self.lock:
            if not self.closed:
                self.closed = True
                self._alarm.write(_ONE)
                self._nudge()
                self.conditions.close()
                self._workers.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        with self.lock:
            self._pass_the_lead()

    def _handle(self, events: Events) -> None:
        """A handler that is cut short has the repair done, and its exception goes to the reader."""
        for fd, _ in events:
            if fd in self._handlers:
                self._handlers[fd]()
        if self.conditions.pending:
            self.conditions.review()

    def _take_nudge(self) -> None:
        if not self.closed:  # from then on, every poll returns at once
            self._nudges.read(len(_ONE))

    def _run_timers(self) -> None:
        """What has arrived is read first, since it may be the answer that a timer waits for."""
        for _ in range(_READS_BEFORE_TIMERS):
            if not (events := [event for event in self._peek() if event[0] != self.timers.fd]):
                break
            self._handle(events)
        try:
            self.timers.run_due()
        except BaseException:
            self.repair(None)
            raise

    def _resign(self, waiter: Waiter, me: int) -> None:
        waiter.wake = None
        if self._leader == me:
            self._leader = 0
        elif self._interrupted_leader == me:
            self._interrupted_leader = 0
        else:
            self._followers.pop(waiter, None)
        self._pass_the_lead()

    def _pass_the_lead(self) -> None:
        if self._leader:
            return
        if self.closed:
            if not (self._thread.is_alive() or self._interrupted_leader):
                self._close_descriptors()
            return
        for follower in self._followers:
            if not follower.ready and follower.wake is not None:
                follower.wake()
                return
        if self._muted_wakeups:
            for wakeup in self._muted_wakeups:
                wakeup.mute(False)
            self._muted_wakeups.clear()
        self._waits += 1
        if not self._napping:
            self._napping = self._waits > _BUSY_WAITS and not self.has_outside_callers
            self._standby.mute(self._napping or bool(self.awaited))
            if self._napping:
                self._alarm.write(_ONE)

    def _run_deferred(self) -> None:
        self._alarm.read(len(_ONE))
        while self._deferred:
            run_safely(self._deferred.popleft())

    def _do_chores(self) -> None:
        for chore in list(self.chores):
            run_safely(chore)

    def _stand_by(self) -> None:
        chores_due = 0.0
        while not self.closed:
            timeout = _NAP_SECONDS if self._napping else _STANDBY_SECONDS
            events = self._standby.epoll.poll(timeout, _MOST_EVENTS)
            with self.lock:
                for fd, _ in events:
                    if fd in self._background_handlers:
                        run_safely(self._background_handlers[fd])
                if (now := self.timers.own_time()) >= chores_due:
                    chores_due = now + _CHORE_SECONDS
                    self._do_chores()
                run_safely(self.conditions.review)
                if events and (self._epoll.fileno(), select.EPOLLIN) not in events:
                    continue
                if self._napping and (self.has_outside_callers or not self._waits):
                    self._napping = False
                    self._pass_the_lead()
                self._waits = 0
                if not (self._leader or self.closed) and (events := self._peek()):
                    self._standby.mute(self._napping)  # a loop that should have read has stalled
                    run_safely(partial(self._handle, events))

    def _close_descriptors(self) -> None:
        if not self._epoll.closed:
            self._epoll.close()
            self._standby.epoll.close()
            self._handlers.clear()
            self._background_handlers.clear()
            self.chores.clear()
            self.timers.close()
            self._nudges.close()
            self._alarm.close()


def _new_eventfd() -> io.FileIO:
    return io.FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+")
