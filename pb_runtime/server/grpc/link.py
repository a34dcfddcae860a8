"""What the calls of one connection share: the library's session, and a budget each way.

A client that sends faster than its calls read is paused by HTTP/2's flow control. One whose open
inferences or unread replies hold too much gets no more started, and in the end loses the replies.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import ngh2

from pb_runtime.server.core import Core
from pb_runtime.server.grpc import limits
from pb_runtime.window import Backlog


class Sender(Protocol):
    def hand_over(self, most: int) -> int:
        """Give the session up to `most` bytes, and say how many."""


class GrpcLink:
    def __init__(self, h2: ngh2.Connection, core: Core, flush: Callable[[bool], None]) -> None:
        """`flush` has the connection write: at once if it likes, or else, given True, soon."""
        self.h2 = h2
        self.core = core
        self.flush = flush
        self.loop = asyncio.get_running_loop()
        self.now = self.loop.time()  # of the latest read
        self.moved = 0  # bytes of messages, both ways
        self.sent_at = self.now  # of the latest bytes of a message
        self.unread = self.unsent = 0
        self.inferences = self._input_bytes = 0  # those that are open, and their inputs
        self._most_input_bytes = core.engine.arena.limit // 4
        self.share = min(limits.UNSENT_BYTES, core.engine.arena.limit // 4)
        self.backlog = Backlog(self.share)  # of responses that streams have yet to take
        self.senders: dict[Sender, None] = {}  # those that have something to send, in turn
        self.unfinished: list[int] = []  # streams that have their status while the client sends on
        self._is_paused = False
        self._room = asyncio.Event()

    def set_window(self, stream_id: int, size: int) -> None:
        """A window of 0 lets the client send what it has been granted, and grants no more."""
        with suppress(ngh2.NGH2Error):  # the stream has closed
            self.h2.set_local_window_size(size, stream_id=stream_id)
        self.flush(True)

    def count_unread(self, change: int) -> None:
        self.unread += change
        if self._is_paused != (self.unread > limits.UNREAD_BYTES):
            self._is_paused = not self._is_paused
            self.set_window(0, 0 if self._is_paused else limits.CONNECTION_WINDOW)

    def count_unsent(self, change: int) -> None:
        was_over, self.unsent = self.unsent > self.share, self.unsent + change
        if was_over and self.unsent <= self.share:
            self._room.set()

    def count_inference(self, change: int, input_bytes: int) -> None:
        self.inferences += change
        was_over = self._input_bytes > self._most_input_bytes
        self._input_bytes += change * input_bytes
        if was_over:
            self._room.set()

    def is_short_of_room(self) -> bool:
        return self.unsent > self.share or self._input_bytes > self._most_input_bytes

    async def wait_for_room(self) -> None:
        while self.is_short_of_room():
            self._room.clear()
            await self._room.wait()

    def has_output(self) -> bool:
        return self.h2.want_write or (bool(self.senders) and self.h2.remote_window_size > 0)

    def output(self, most: int) -> bytes:
        """What to write next. The session gets only what it can send now, so it queues nothing."""
        h2, senders = self.h2, self.senders
        most = room = min(most, h2.remote_window_size) if senders else 0
        while senders and most > 0:
            del senders[sender := next(iter(senders))]
            with suppress(ngh2.StreamProtocolError):  # it has closed, and that event is to come
                most -= sender.hand_over(most)
        if most < room:
            self.sent_at = self.loop.time()
        data = h2.data_to_send()
        while self.unfinished:  # only now, since a reset would overtake the status
            h2.reset_stream(self.unfinished.pop(), ngh2.ErrorCode.NO_ERROR)
        return data
