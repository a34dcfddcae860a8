"""A connected process's end of its doorbell socket. Like the host's, it never blocks.

It sends as a stub does: the message goes in the outbox, and releases ride on its doorbell.
While the outbox is full, everything waits its turn, so a cancellation never overtakes its request.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from pb_runtime.arena.segment import OFFSET_BITS, OFFSET_MASK
from pb_runtime.connections.greeting import Welcome, receive
from pb_runtime.host.channel import Channel, Peer
from pb_runtime.loop.reactor import Reactor
from pb_runtime.wire import doorbell
from pb_runtime.wire.loans import Loans
from pb_runtime.wire.mailbox import Mailbox, Outbox
from pb_runtime.wire.structs import Doorbell, WireError

# Gets a doorbell's kind and token, and its message, which is empty if the host had no room for it.
OnMessage = Callable[[int, int, bytes], None]


class Letter(NamedTuple):
    kind: int
    token: int
    message: bytes
    pins: list[Any]  # they hold the blocks that the message names, until it is sent
    value: int = 0
    handle: int = 0  # of the block that the message lies in already, if it outgrows the outbox


class ClientChannel(Channel):
    def __init__(
        self,
        reactor: Reactor,
        welcome: Welcome,
        loans: Loans,
        peer: Peer,
        on_message: OnMessage,
        on_end: Callable[[], None],
    ) -> None:
        loans.map(welcome.outbox_id, welcome.outbox_fd)
        self.outbox = Outbox(loans.segments[welcome.outbox_id])
        self._loans = loans
        self._on_message = on_message
        self._letters: deque[Letter] = deque()
        super().__init__(reactor, welcome.socket, peer)
        self._slots = Mailbox(self.outbox.memory, is_host=False)
        self._slots_work = self._slots.usable
        self._coming_segment = 0
        self._recv = self._map_and_recv
        self.listen(self._slots, self._file, on_end)

    def post(self, letter: Letter) -> None:
        self._letters.append(letter)
        if len(self._letters) == 1:
            self._send_letters()

    def flush_releases(self) -> None:
        for _ in range(0, 0 if self._letters else len(self._loans.releases), doorbell.MAX_RELEASES):
            self.post(Letter(doorbell.RELEASE, 0, b"", []))

    def close(self) -> None:
        if self._open:
            super().close()
            self._letters.clear()
            del self._loans  # whose releases are to live only as long as some block does
            del self.outbox, self._slots  # or they would stay mapped until a full collection

    def _send_letters(self) -> None:
        while self._letters:
            kind, token, message, pins, value, handle = self._letters[0]
            if message and not (handle := handle or self.outbox.write(message)):
                return self.send(Doorbell.pack(doorbell.SYNC, 0, 0, 0, 0))
            self._letters.popleft()
            pins.clear()  # a block that is let go of here has one holder again when it arrives
            datagram = Doorbell.pack(kind, len(message), handle, token, value)
            if self._loans.releases and kind < doorbell.UNORDERED:
                datagram += self._loans.take_releases()
            self.send(datagram)

    def _file(self, datagram: bytes) -> bool:
        kind, size, handle, token, self.outbox.messages_read = Doorbell.unpack_from(datagram)
        loans = self._loans
        if kind == doorbell.SEGMENT and len(datagram) > Doorbell.size:
            loans.admit_slab(token, datagram)
        elif kind == doorbell.SEGMENT:
            # Its descriptor is the next datagram, and no doorbell may overtake that by mailbox.
            self._coming_segment, self._slots.usable = token, False
            return True
        elif kind == doorbell.RECALL:
            loans.recall_slab(token)
        elif kind == doorbell.WAKE:
            self._send_letters()
        else:
            message = b""
            if handle:
                start = handle & OFFSET_MASK
                message = loans.segments[handle >> OFFSET_BITS].memory[start : start + size]
                loans.releases.append(handle)
            self._on_message(kind, token, message)
            if self._open and len(loans.releases) >= doorbell.MAX_RELEASES:
                self.flush_releases()
        return len(self._reactor.awaited) > 1

    def _map_and_recv(self, size: int) -> bytes:
        if self._coming_segment:
            datagram, fds = receive(self._socket)
            if not datagram:
                return datagram
            if not fds:
                raise WireError("this process has no descriptor left for a segment of the arena")
            self._loans.map(self._coming_segment, fds[0])
            self._coming_segment, self._slots.usable = 0, self._slots_work
        return self._socket.recv(size)
