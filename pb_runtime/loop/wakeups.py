"""Descriptors that wake a sleeper."""

from __future__ import annotations

import io
import os
import select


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


def new_eventfd() -> io.FileIO:
    return io.FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+")
