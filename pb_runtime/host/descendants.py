"""A stub's descendants, wherever they have gone: one that calls `setsid` outlives its group.

A process is known by its pid and its start time, so a reused pid is never killed.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pb_runtime import linux


class Descendants:
    def __init__(self, root: int) -> None:
        self._root = root
        self._start_times: dict[int, bytes | None] = {}
        self._spared: set[int] = set()

    def spare(self, child: int) -> None:
        """It is a template's fork: a stub of its own, with descendants of its own."""
        self._spared = {child, *self._spared.intersection(_children(self._root))}
        self._start_times.pop(child, None)

    def note(self) -> None:
        """Only a living stub can be asked: its orphans go to init."""
        unseen = [self._root, *self._alive()]
        self._start_times = {pid: self._start_times[pid] for pid in unseen[1:]}
        while unseen:
            for child in _children(unseen.pop()):
                if child not in self._start_times and child not in self._spared:
                    self._start_times[child] = linux.start_time(child)
                    unseen.append(child)

    def kill(self) -> None:
        for pid in self._alive():
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _alive(self) -> list[int]:
        return [pid for pid, at in self._start_times.items() if at and at == linux.start_time(pid)]


def family_of(pids: Iterable[int]) -> set[int]:
    """Those processes, and their descendants."""
    family, unseen = set(), list(pids)
    while unseen:
        if (pid := unseen.pop()) not in family:
            family.add(pid)
            unseen += _children(pid)
    return family


def _children(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                yield from map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
