"""The host's end of one doorbell socket. It never blocks: what does not fit waits in a queue."""

from __future__ import annotations

import socket
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from pb_runtime import linux
from pb_runtime.log import log
from pb_runtime.loop.reactor import NOTHING_EXPECTED, Reactor
from pb_runtime.wire.doorbell import MAX_DATAGRAM, UNORDERED
from pb_runtime.wire.mailbox import Mailbox
from pb_runtime.wire.structs import WireError

_MOST_READS = 64
# Well above a full request queue, which an async model that holds the GIL can leave unread.
MOST_UNSENT = 250_000


def socket_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    """The host's end and the stub's, each closed by its own stack."""
    host_end, stub_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    return ours.enter_context(host_end), theirs.enter_context(stub_end)


class Peer(Protocol):
    def stopped_reading(self) -> None: ...

    def talked_nonsense(self, error: WireError) -> None: ...

    def interrupted(self) -> None:
        """An exception that is not the stub's fault has left a datagram lost or half handled."""


class Channel:
    def __init__(self, reactor: Reactor, sock: socket.socket, peer: Peer) -> None:
        sock.setblocking(False)
        self._peer = peer
        self._reactor = reactor
        self._socket = sock
        self._recv: Callable[[int], bytes] = sock.recv
        self._unsent: deque[tuple[bytes, int]] = deque()
        self._mailbox: Mailbox | None = None
        self._expectation = NOTHING_EXPECTED
        self._open = True
        self._last_unread = 0  # bytes in the socket, at the last look; see `is_being_read`
        reactor.watch(sock.fileno(), self._on_ready)

    def listen(
        self, mailbox: Mailbox, on_datagram: Callable[[bytes], bool], on_end: Callable[[], None]
    ) -> None:
        """Call this before releasing the lock. `on_datagram` says if more may be waiting."""
        self._mailbox = mailbox
        if not self._reactor.spins:
            mailbox.forbid_spinning()
        self._on_datagram = on_datagram
        self._on_end = on_end
        self._expectation = (mailbox, [(self._socket.fileno(), 0)])
        self._reactor.chores.add(self._take_what_was_left)

    def send(self, datagram: bytes, fd: int = -1) -> None:
        if not self._open:
            return
        if fd < 0 and self._mailbox is not None and datagram[0] < UNORDERED:
            self._reactor.expected = self._expectation
            if not (datagram := self._mailbox.offer(datagram)):
                return
        if self._unsent or not self._try_send(datagram, fd):
            if not self._unsent:
                self._reactor.watch_writable(self._socket.fileno(), True)
            self._unsent.append((datagram, fd))
            if len(self._unsent) > MOST_UNSENT:
                self._peer.stopped_reading()

    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def is_being_read(self) -> bool:
        """Whether the peer has read all that it was sent, or some of it since the last look."""
        before, self._last_unread = self._last_unread, linux.unread_bytes(self._socket.fileno())
        return self._last_unread < max(before, 1)

    def drain(self) -> None:
        """Handle all that a dead peer had sent."""
        self._take_what_was_left()
        try:
            while self._open and (datagram := self._read()):
                self._deliver(datagram)
        except WireError as error:
            self._peer.talked_nonsense(error)
        except Exception as error:  # its requests must get their outcomes all the same
            log.exception("internal error while reading a stub that has exited", error)

    def close(self) -> None:
        self._open = False
        self._reactor.chores.discard(self._take_what_was_left)
        if self._socket.fileno() >= 0:
            self._reactor.unwatch(self._socket.fileno())
            self._reactor.expected = NOTHING_EXPECTED
        self.close_descriptor()
        self._unsent.clear()
        self._mailbox, self._expectation = None, NOTHING_EXPECTED

    def close_descriptor(self) -> None:
        self._socket.close()

    def _on_ready(self) -> None:
        try:
            mailbox = self._mailbox
            if mailbox is not None and mailbox.spotted and (datagram := mailbox.take()):
                self._on_datagram(datagram)
            else:
                self._serve_socket()
        except WireError as error:
            self._peer.talked_nonsense(error)
        except BaseException:
            self._peer.interrupted()
            raise

    def _take_what_was_left(self) -> None:
        """Ctrl-C can stop a spinner between acknowledging a doorbell and taking it."""
        if self._mailbox is not None and self._mailbox.spotted:
            self._on_ready()

    def _serve_socket(self) -> None:
        if self._unsent:
            while self._unsent and self._try_send(*self._unsent[0]):
                self._unsent.popleft()
                self._last_unread = sys.maxsize
            self._reactor.watch_writable(self._socket.fileno(), bool(self._unsent))
        for _ in range(_MOST_READS):
            datagram = self._read()
            if datagram == b"":
                self.close()
                self._on_end()
            if not (datagram and self._deliver(datagram) and self._open):
                return

    def _deliver(self, datagram: bytes) -> bool:
        assert self._mailbox is not None
        return bool(doorbell := self._mailbox.open(datagram)) and self._on_datagram(doorbell)

    def _read(self) -> bytes | None:
        while True:
            try:
                return self._recv(MAX_DATAGRAM)
            except BlockingIOError:
                return None
            except ConnectionResetError:
                continue  # replies sent just before the crash are still queued

    def _try_send(self, datagram: bytes, fd: int) -> bool:
        try:
            if fd < 0:
                self._socket.send(datagram, socket.MSG_NOSIGNAL)
            else:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))
                self._socket.sendmsg([datagram], [rights], socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno is None:  # not the system's: a signal handler's TimeoutError, say
                raise
            # The peer is dead or has missed a message. Either way, reading now finds the end.
            self._socket.shutdown(socket.SHUT_RDWR)
        return True
