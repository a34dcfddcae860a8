"""A stub that is a thread of the host, for debugging: the twin of `Process`.

A thread cannot be killed. `kill` hangs up on it and counts it as gone, and what it was
lent stays out of the allocator's reach for as long as it may still use it.
"""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial

from pb_runtime.host.channel import socket_pair
from pb_runtime.host.model_object import KeptObject


class StubThread:
    def __init__(self, sources: int, kept: KeptObject | None) -> None:
        from pb_stub import in_process

        self.pid = os.getpid()
        self._how = ""
        self._lent_blocks: list[object] = []
        with ExitStack() as ours, ExitStack() as theirs:
            self.doorbell, doorbell = socket_pair(ours, theirs)
            self.fork_socket, fork_socket = socket_pair(ours, theirs)
            exit_reader, self._exit_writer = socket.socketpair()
            ours.enter_context(exit_reader)
            ours.enter_context(self._exit_writer)
            self.exit_fd = exit_reader.fileno()

            theirs.callback(os.close, sources := os.dup(sources))
            added = None if kept is None else (kept.value, kept.is_async)
            run = partial(
                in_process.run, doorbell, fork_socket, sources, added, self._lent_blocks, self._exit
            )
            self._thread = threading.Thread(target=run, name="pb-model", daemon=True)
            self._thread.start()
            theirs.pop_all()
            self._descriptors = ours.pop_all()

    def has_exited(self) -> bool:
        return bool(self._how)

    def kill(self) -> None:
        self._end("was stopped")
        with suppress(OSError):
            self.doorbell.shutdown(socket.SHUT_RDWR)

    kill_with_trace = kill

    def note_descendants(self) -> None:
        """They are the host's own."""

    def private_bytes(self) -> int:
        return 0

    def reap(self) -> str:
        self.kill()
        return self._how

    def keep(self, lent: Iterable[object]) -> None:
        self._lent_blocks += lent

    def last_words(self) -> str:
        return ""

    def close_descriptors(self) -> None:
        self._descriptors.close()

    def _exit(self, code: int) -> None:
        self._end(f"exited with code {code}")

    def _end(self, how: str) -> None:
        self._how = self._how or how
        with suppress(OSError):
            self._exit_writer.send(b"\0", socket.MSG_NOSIGNAL)
