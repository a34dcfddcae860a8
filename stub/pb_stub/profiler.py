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
from _thread import start_new_thread  # now, before a model has gevent replace it
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic, thread_time
from typing import Any

import msgpack

from pb_runtime import linux
from pb_runtime.queues import SimpleQueue
from pb_runtime.wire import doorbell
from pb_stub import quiet_fork
from pb_stub.glimpse import Glimpse, glimpse, switching
from pb_stub.stacks import MODELS, ModelThreads, Sighting, Site, StackReader, owner_of

_REPORT_SECONDS = 0.1
_LONGEST_TEXT = 300
_MOST_OF_A_CORE = 0.05
_MANY_FRAMES = 150
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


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
            started: SimpleQueue[None] = SimpleQueue()
            start_new_thread(_listen, (fork_socket, model, started))
            started.get()  # Python 3.15 writes no stack at a crash while a thread has yet to run
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _listen(fork_socket: socket.socket, model: ModelThreads, started: SimpleQueue[None]) -> None:
    quiet_fork.own_threads.add(_thread.get_ident())
    started.put(None)
    with suppress(OSError):
        while (request := socket.recv_fds(fork_socket, 1, 1))[0]:
            for fd in request[1]:
                # The first sample comes first: a native call may just have given up the GIL.
                first = _first_glimpse()
                os.set_inheritable(fd, False)
                try:
                    start_new_thread(_serve, (fd, model, first))
                except RuntimeError:
                    os.close(fd)
    quiet_fork.own_threads.discard(_thread.get_ident())


def _first_glimpse() -> Glimpse | str:
    """Or why there can be none."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return "its Python runs without the GIL, which sampling needs"
    try:
        return glimpse()
    except Exception as error:
        return repr(error)


def _serve(fd: int, model: ModelThreads, first: Glimpse | str) -> None:
    quiet_fork.own_threads.add(me := _thread.get_ident())
    try:
        with socket.socket(fileno=fd) as host, suppress(OSError):
            host.setblocking(True)
            report = _Report(host)
            try:
                start, period, ticks = msgpack.unpackb(host.recv(64))
                if isinstance(first, str):
                    raise RuntimeError(first)
                with switching:
                    _sample(StackReader(model), first, _ticks(start, period, ticks), start, report)
            except Exception as error:
                report.send(["failed", str(error)[:_LONGEST_TEXT]])
            host.shutdown(socket.SHUT_RDWR)  # a child of the model's may have a copy
    finally:
        quiet_fork.own_threads.discard(me)


def _ticks(start: float, period: float, count: int) -> Iterator[float]:
    """One at a random moment of each period, so that no rhythm of the model's can hide."""
    chance = random.Random()
    return (start + (index + chance.random()) * period for index in range(count))


def _sample(
    reader: StackReader, seen: Glimpse, ticks: Iterator[float], last: float, report: _Report
) -> None:
    due, reported, cpu = next(ticks, None), last, thread_time()
    while True:
        weight = 0
        while due is not None and due <= seen.time:
            due, weight = next(ticks, None), weight + 1
        report.add(reader.read(seen, seen.time - last), weight)
        if due is None:
            return report.flush()
        if seen.time - reported >= _REPORT_SECONDS:
            report.flush()
            reported = seen.time
        pause = due - monotonic()
        if sum(map(len, seen.stacks.values())) > _MANY_FRAMES:  # every tick would cost too much
            pause = max(pause, min((thread_time() - cpu) / _MOST_OF_A_CORE, _REPORT_SECONDS))
        last, cpu = seen.time, thread_time()
        seen = glimpse(pause, is_crowded=reader.running > 1)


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
