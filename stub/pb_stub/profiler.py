"""Sampling a model's stacks while its host asks for that, from a thread that otherwise sleeps.

The main thread may never come back from execute(), and a signal would cut its native sleeps short.
So one thread waits on the fork socket, where the host sends a new socket for each profile.
`pb_runtime/profiling/tap.py` describes what goes over that.

A sample counts for every tick that has passed since the one before it. So a native call that has
kept the GIL, and with it the sampler, gets all its time once it returns.
"""

from __future__ import annotations

import _thread
import faulthandler
import linecache
import os
import random
import signal
import socket
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic, sleep, thread_time
from typing import Any

import msgpack

from pb_runtime import linux
from pb_runtime.wire import doorbell
from pb_stub import quiet_fork
from pb_stub.stacks import MODELS, ModelThreads, Sighting, Site, StackReader, ThreadStack, owner_of

_REPORT_SECONDS = 0.1
_LONGEST_TEXT = 300
_MOST_OF_A_CORE = 0.05
# Until Python takes the GIL from the model, only a line that releases it can be sampled. So the
# wait is short, unless several threads are running and would pay for switching that often.
_SWITCH_ALONE, _SWITCH_AMONG_MANY = 20e-6, 1e-3
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}

Stacks = dict[int, ThreadStack]  # by thread


def stand_by(fork_socket: socket.socket, model: ModelThreads) -> None:
    """Start the thread. `threading` does not list it, and it takes none of the model's signals."""
    fork_socket.setblocking(True)
    with suppress(OSError, RuntimeError):  # with no descriptor or thread to spare, it still serves
        if model.guest is None:
            quiet_fork.install()
            if signal.getsignal(doorbell.STACK_SIGNAL) == signal.SIG_DFL:
                file = linux.memfd_create(doorbell.STACK_FILE)
                faulthandler.register(doorbell.STACK_SIGNAL, file, all_threads=False)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            _thread.start_new_thread(_listen, (fork_socket, model))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _listen(fork_socket: socket.socket, model: ModelThreads) -> None:
    quiet_fork.own_threads.add(_thread.get_ident())
    with suppress(OSError):
        while (request := socket.recv_fds(fork_socket, 1, 1))[0]:
            for fd in request[1]:
                # The first sample comes first: a native call may just have given up the GIL.
                reader = StackReader(model)
                first = reader.read() if _has_gil() else {}
                os.set_inheritable(fd, False)
                try:
                    _thread.start_new_thread(_serve, (fd, reader, first))
                except RuntimeError:
                    os.close(fd)
    quiet_fork.own_threads.discard(_thread.get_ident())


def _has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _serve(fd: int, reader: StackReader, first: Stacks) -> None:
    quiet_fork.own_threads.add(me := _thread.get_ident())
    try:
        with socket.socket(fileno=fd) as host, suppress(OSError):
            host.setblocking(True)
            report = _Report(host)
            try:
                start, period, ticks = msgpack.unpackb(host.recv(64))
                if not _has_gil():
                    raise RuntimeError("its Python runs without the GIL, which sampling needs")
                _sample(reader, first, _ticks(start, period, ticks), start, report)
            except Exception as error:
                report.send(["failed", str(error)[:_LONGEST_TEXT]])
            host.shutdown(socket.SHUT_RDWR)  # a child of the model's may have a copy
    finally:
        _switching.ask(me, None)
        quiet_fork.own_threads.discard(me)


def _ticks(start: float, period: float, count: int) -> Iterator[float]:
    """One at a random moment of each period, so that no rhythm of the model's can hide."""
    chance = random.Random()
    return (start + (index + chance.random()) * period for index in range(count))


def _sample(
    reader: StackReader, stacks: Stacks, ticks: Iterator[float], last: float, report: _Report
) -> None:
    due, reported, cpu = next(ticks, None), last, thread_time()
    now = monotonic()
    while True:
        weight = 0
        while due is not None and due <= now:
            due, weight = next(ticks, None), weight + 1
        report.add(reader.judge(stacks, now - last), weight)
        if due is None:
            return report.flush()
        if now - reported >= _REPORT_SECONDS:
            report.flush()
            reported = now
        interval = _SWITCH_AMONG_MANY if reader.running > 1 else _SWITCH_ALONE
        _switching.ask(_thread.get_ident(), interval)
        rest = (thread_time() - cpu) / _MOST_OF_A_CORE if _is_large(stacks) else 0
        # If it is late, a native call has just given up the GIL, and must not get it back first.
        if (pause := max(due - monotonic(), min(rest, _REPORT_SECONDS))) > 0:
            sleep(pause)
        last, now, cpu = now, monotonic(), thread_time()
        stacks = reader.read()


def _is_large(stacks: Stacks) -> bool:
    """Whether reading them at every tick would slow the model."""
    return sum(5 + len(each.sites) for each in stacks.values()) > 100


class _Report:
    """What has been seen since the host last heard."""

    def __init__(self, host: socket.socket) -> None:
        self._host = host
        self._numbers: dict[Site, int] = {}
        self._seen = Counter[Sighting]()
        self._ticks = self._busy_ticks = 0

    def add(self, sightings: list[Sighting], ticks: int) -> None:
        self._ticks += ticks
        self._busy_ticks += 0 if all(each.is_idle for each in sightings) else ticks
        for each in sightings if ticks else ():
            self._seen[each] += ticks

    def flush(self) -> None:
        records: list[list[Any]] = [["ticks", self._ticks, self._busy_ticks]]
        for (thread, sites, is_idle), ticks in self._seen.items():
            for site in sites:
                if site not in self._numbers:
                    self._numbers[site] = len(self._numbers)
                    records.append(_describe(*site))
            numbers = [self._numbers[site] for site in sites]
            records.append(["stack", thread[:_LONGEST_TEXT], numbers, is_idle, ticks])
        self._seen.clear()
        self._ticks = self._busy_ticks = 0
        self.send(*records)

    def send(self, *records: list[Any]) -> None:
        packed = (msgpack.packb(each, unicode_errors="backslashreplace") for each in records)
        self._host.sendall(b"".join(packed), socket.MSG_NOSIGNAL)


def _describe(file: str, function: str, line: int) -> list[Any]:
    source = linecache.getline(file, line).strip()[:_LONGEST_TEXT]
    is_own = owner_of(file) == MODELS
    return ["site", file[-_LONGEST_TEXT:], function[:_LONGEST_TEXT], line, source, is_own]


class _Switching:
    """Python's switch interval, which all the samplers of a process share, and then put back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wishes: dict[int, float] = {}
        self._theirs = self._ours = 0.0

    def ask(self, sampler: int, interval: float | None) -> None:
        if self._wishes.get(sampler) == interval:
            return
        with self._lock:
            if not self._ours:  # the first profile of this process
                os.register_at_fork(after_in_child=self._after_fork)
            if interval is None:
                del self._wishes[sampler]
            else:
                self._wishes[sampler] = interval
            self._apply()

    def _apply(self) -> None:
        if (present := sys.getswitchinterval()) != self._ours:
            self._theirs = present
        # Python cuts it down to whole microseconds, so a value that it gave would shrink.
        sys.setswitchinterval(min([self._theirs, *self._wishes.values()]) + 1e-7)
        self._ours = sys.getswitchinterval()

    def _after_fork(self) -> None:
        self._lock, self._wishes = threading.Lock(), {}
        self._apply()


_switching = _Switching()
