"""The host's side of one connected process. Everything here runs under the runtime's lock.

When the socket ends, whoever ends it, the process's requests are cancelled. Its blocks stay
its own until its tether closes, since a process that was dropped may still write to them.
"""

from __future__ import annotations

import io
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from pb_runtime.arena.arena import Arena
from pb_runtime.arena.block import Block
from pb_runtime.arena.segment import Segment
from pb_runtime.errors import InferenceError
from pb_runtime.host.batch import Batch
from pb_runtime.host.channel import Channel
from pb_runtime.host.messenger import Messenger
from pb_runtime.host.session import Reply, Session
from pb_runtime.log import log
from pb_runtime.loop.reactor import Reactor
from pb_runtime.request import Request
from pb_runtime.wire.structs import CALLERS_OWN, WireError

# A client reads on a thread of its own, so only one that is stopped or stuck takes this long.
UNREAD_SECONDS = 30.0

# Gives a request to its model, or raises InferenceError.
Submit = Callable[[Request], None]


class ConnectedProcess:
    model_name = ""  # so its requests are a caller's, and not BLS calls

    def __init__(
        self,
        reactor: Reactor,
        arena: Arena,
        sock: socket.socket,
        tether: io.FileIO,
        outbox: Segment,
        pid: int,
        submit: Submit,
        serve: Callable[[str, dict[str, Any], Reply], None],
        on_gone: Callable[[ConnectedProcess], None],
    ) -> None:
        self.is_connected = True
        self.serve = serve
        self._reactor = reactor
        self._tether = tether
        self._pid = pid
        self._submit = submit
        self._on_gone = on_gone
        self._kept: list[Block] = []
        self._read_at = reactor.timers.own_time()
        self._channel = Channel(reactor, sock, self)
        messenger = Messenger(arena, outbox, self._channel.send, reactor.offload)
        self._session = Session(messenger, self)
        self._channel.listen(messenger.mailbox, self._session.receive, self._disconnect)
        reactor.watch_in_background(tether.fileno(), self._let_go)
        reactor.chores.add(self._require_reading)

    def requests(self) -> list[Request]:
        return self._session.bls.requests() if self.is_connected else []

    def is_busy(self) -> bool:
        """Whether a response has yet to come, or to be sent."""
        has_unsent = self._channel.has_unsent() or self._session.messenger.has_waiting()
        return bool(self.requests()) or has_unsent

    def drop(self, why: str) -> None:
        if self.is_connected:
            log.warning("the connected process %d was dropped %s", self._pid, why)
            self._disconnect()

    def leave_for_good(self) -> None:
        """The runtime is closing, and must not give the pages of this one's arrays back."""
        self._disconnect()
        for block in self._kept:
            block.returns = deque(maxlen=0)
        self._let_go()

    def disown(self) -> None:
        self._channel.close_descriptor()
        self._tether.close()

    # For the session.

    def infer(self, request: Request) -> None:
        for tensor in request.inputs:
            if type(tensor.data) is Block:
                tensor.data.may_alias, tensor.shared = tensor.shared == CALLERS_OWN, 0
        # `stream()` raises a refusal itself, so a stream's caller waits to hear that it has begun.
        token = request.token if request.is_decoupled else 0
        try:
            self._submit(request)
        except InferenceError as error:
            self._session.reply(token, error)
            raise
        self._session.reply(token, None)

    def batch_done(self, batch: Batch) -> None:
        raise AssertionError("a connected process is sent no batch")

    # For the channel.

    def stopped_reading(self) -> None:
        self.drop("because it had stopped reading")

    def talked_nonsense(self, error: WireError) -> None:
        self.drop(f"for a corrupt message ({error})")

    def interrupted(self) -> None:
        self.drop("after an interrupt in the host")
        self._reactor.repair(None)

    def _require_reading(self) -> None:
        now = self._reactor.timers.own_time()
        if self._channel.is_being_read():
            self._read_at = now
        elif now - self._read_at > UNREAD_SECONDS:
            self.stopped_reading()

    def _disconnect(self) -> None:
        if self.is_connected:
            self.is_connected = False
            self._reactor.chores.discard(self._require_reading)
            self._channel.close()
            self._kept = self._session.lent()
            self._session.end(InferenceError("the connection has ended"))

    def _let_go(self) -> None:
        self._disconnect()
        self._kept = []
        self._reactor.unwatch(self._tether.fileno())
        self._tether.close()
        self._on_gone(self)
