"""An event loop that a fork can go on with, tasks and all.

The usual loop keeps its interests in an epoll, which all forks would share. `poll` keeps none.
"""

from __future__ import annotations

import asyncio
import selectors


class ForkableLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__(selectors.PollSelector())

    @property
    def wakeups(self) -> tuple[int, int]:
        return self._ssock.fileno(), self._csock.fileno()  # type: ignore[attr-defined]

    def renew(self) -> None:
        """In a fork. With a shared wake-up socket, one fork would take another's wake-ups."""
        self._close_self_pipe()  # type: ignore[attr-defined]
        self._make_self_pipe()  # type: ignore[attr-defined]
        self._default_executor = None  # its threads are gone
        asyncio.set_event_loop(self)
