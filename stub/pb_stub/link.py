"""A stub's end of the doorbell socket, shared by all of its threads.

Whoever waits reads: one waiting thread at a time takes datagrams off the socket
and files them, for itself or for others. Filing never sends and never blocks.
Each other thread sleeps until a message on its own topic comes, or it is its turn to read.
"""

from __future__ import annotations

import gc
import itertools
import math
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from pb_runtime.arena.block import Block
from pb_runtime.arena.cores import leave_this_core
from pb_runtime.arena.segment import OFFSET_BITS, OFFSET_MASK
from pb_runtime.errors import ArenaFull, InferenceError, no_room, restate
from pb_runtime.wire import buffers, doorbell
from pb_runtime.wire.loans import Loans
from pb_runtime.wire.mailbox import Mailbox, Outbox, Spinner
from pb_runtime.wire.structs import Doorbell
from pb_runtime.wire.tables import ON_CPU, Memory
from pb_stub import last_words
from pb_stub.device_faults import leave_if_broken

_IDLE_SECONDS = 1.0

# Files a message, given its doorbell's token and handle. The message is None if it had no room.
Handler = Callable[[bytes | None, int, int], None]

# What a thread waits for: the answer to a token of the stub's, `unpausing(...)`, or one of these.
Topic = Hashable
JOBS, ANYTHING, NOTHING = "jobs", "anything", "nothing"


def unpausing(request_token: int) -> Topic:
    return doorbell.WAKE, request_token


def _topic_of(kind: int, token: int) -> Topic:
    if kind in (doorbell.EXECUTE, doorbell.CALL):
        return JOBS
    return unpausing(token) if kind == doorbell.WAKE else token


class _ParentsOutbox:
    """Takes the place of the lock in a forked child, which must not write to the outbox."""

    def __enter__(self) -> None:
        raise BrokenPipeError("a forked child cannot answer the requests of its parent")

    def __exit__(self, *exception: object) -> None: ...


class Link:
    is_process = True

    def __init__(self, sock: socket.socket, on_end: Callable[[], object]) -> None:
        """`on_end` is called when the host has gone, and must not return."""
        sock.setblocking(True)
        self.lock: Any = threading.RLock()  # orders what is sent
        self._loans = loans = Loans(partial(leave_if_broken, self))
        self.releases, self.segments, self.resolve = loans.releases, loans.segments, loans.resolve
        self.tokens = itertools.count(1)
        self.handlers: dict[int, Handler] = {
            doorbell.REPLY: self._file_reply,
            doorbell.BUFFERS: self._file_buffers,
            doorbell.RECALL: lambda message, token, handle: loans.recall_slab(token),
            doorbell.WAKE: lambda message, token, handle: None,
        }
        self.on_idle: Callable[[], object] = lambda: None
        self._socket = sock
        self._on_end = on_end
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        self._peek = partial(self._poller.poll, 0)
        self._spinner = Spinner()
        self._reading = threading.Lock()
        self._sleepers: dict[Topic, list[SimpleQueue[None]]] = {}
        self._registering = threading.RLock()
        self._has_reader = False
        self._replies: dict[int, Any] = {}
        self._map(outbox_id := Doorbell.unpack(self._recv())[3])
        self._outbox = Outbox(self.segments[outbox_id])
        self._mailbox = Mailbox(self._outbox.memory, is_host=False)

    # Sending.

    def post(
        self,
        kind: int,
        message: bytes,
        token: int = 0,
        value: int = 0,
        pins: list[Any] | None = None,
    ) -> None:
        """Send a message, or raise ArenaFull if it outgrows both the outbox and the arena.

        `pins` holds the blocks that the message names. It is emptied under the lock,
        so their releases can ride on this doorbell and cannot overtake it.
        """
        with self.lock:
            handle = (self._outbox.write(message) or self._write_later(message)) if message else 0
            if pins:
                pins.clear()
            datagram = Doorbell.pack(kind, len(message), handle, token, value)
            if self.releases:
                datagram += self._loans.take_releases()
            if datagram := self._mailbox.offer(datagram):
                self._send(datagram)
                if self._mailbox.is_in_the_way(datagram) and self.is_process:
                    leave_this_core()
            if len(self.releases) >= doorbell.MAX_RELEASES:
                self._flush_releases()

    def ring(self, kind: int, token: int = 0, value: int = 0) -> None:
        """Send a bare doorbell. It takes no lock, so a finalizer may."""
        self._send(Doorbell.pack(kind, 0, 0, token, value))

    def leave(self, call: bytes) -> None:
        """Send a last CALL, and exit. The host takes back the loans only once that is done."""
        with self.lock:
            self.releases = deque()
            self.post(doorbell.CALL, call)
            self._on_end()

    def ask(self, kind: int, message: bytes) -> Any:
        """Send a message and block for its answer, which may be an InferenceError."""
        token = next(self.tokens)
        self.post(kind, message, token)
        self.wait(lambda: token in self._replies, token)
        return self._replies.pop(token)

    def allocate(self, sizes: list[int], memories: list[Memory] | None = None) -> list[Block]:
        """Borrow new blocks from the host, or raise its reason for refusing."""
        wanted = list(zip(sizes, memories or [ON_CPU] * len(sizes), strict=True))
        answer = self.ask(doorbell.ALLOCATE, buffers.encode_wanted(wanted))
        if isinstance(answer, ArenaFull):
            gc.collect()  # cycles and tracebacks pin leases
            answer = self.ask(doorbell.ALLOCATE, buffers.encode_wanted(wanted))
        if isinstance(answer, InferenceError):
            raise restate(answer)  # raising a local makes a cycle, which pins our callers' blocks
        blocks: list[Block] = answer
        return blocks

    def _write_later(self, message: bytes) -> int:
        if len(message) > self._outbox.capacity:
            return self._overflow(message)
        self.ring(doorbell.SYNC)
        self.wait(self._outbox.is_empty, ANYTHING)
        return self._outbox.write(message)

    def _overflow(self, message: bytes) -> int:
        """Write a message in a borrowed block, whose release then rides on its own doorbell."""
        (block,) = self.allocate([len(message)])
        block.segment.memory[block.offset : block.offset + len(message)] = message
        return block.handle

    def _flush_releases(self) -> None:
        # Counted, since a release that the device holds up comes back.
        for _ in range(0, len(self.releases), doorbell.MAX_RELEASES):
            self.post(doorbell.RELEASE, b"")

    def _send(self, datagram: bytes) -> None:
        try:
            self._socket.send(datagram, socket.MSG_NOSIGNAL)
        except ConnectionError:
            self._on_end()

    # Receiving.

    def wait(self, ready: Callable[[], object], topic: Topic, seconds: float = math.inf) -> None:
        """Block until `ready()`, or for `seconds`. Only a message on `topic` may make it true."""
        deadline = monotonic() + seconds
        try:
            while not ready() and seconds > 0:
                if self._reading.acquire(False):
                    try:
                        while not ready() and seconds > 0:
                            self._receive(seconds)
                            seconds = deadline - monotonic()
                        return
                    finally:
                        self._reading.release()
                self._sleep(ready, topic, seconds)
                seconds = deadline - monotonic()
        finally:
            if self._sleepers and not self._reading.locked():
                with self._registering:  # wake one, which takes over the reading
                    self._wake(next(iter(self._sleepers), NOTHING))

    def _sleep(self, ready: Callable[[], object], topic: Topic, seconds: float) -> None:
        gate: SimpleQueue[None] = SimpleQueue()
        with self._registering:
            self._sleepers.setdefault(topic, []).append(gate)
        try:
            if self._reading.locked() and not ready():
                gate.get(timeout=None if seconds == math.inf else seconds)
        except Empty:
            pass
        finally:
            with self._registering:
                if gate in (gates := self._sleepers.get(topic, [])):
                    gates.remove(gate)
                    if not gates:
                        del self._sleepers[topic]

    def _wake(self, *topics: Topic) -> None:
        with self._registering:
            for topic in topics:
                for gate in self._sleepers.pop(topic, ()):
                    gate.put(None)

    def keep_reading(self) -> None:
        """Start a thread that reads for event loops, which cannot block in `wait`."""
        if not self._has_reader:
            self._has_reader = True
            threading.Thread(target=self._read, name="pb-link", daemon=True).start()

    def give_up(self, error: BaseException) -> None:
        """End the stub, because our own code has failed and some request would wait for ever."""
        last_words.exit_after(error)

    def _read(self) -> None:
        try:
            self.wait(bool, NOTHING)
        except BaseException as error:
            self.give_up(error)

    def disown(self) -> None:
        """In a forked child: this link is the parent's."""
        self._socket.close()
        self.lock = _ParentsOutbox()
        self._mailbox.usable = False  # or a wait here could acknowledge the parent's doorbell

    def _receive(self, seconds: float) -> None:
        mailbox = self._mailbox
        events = self._spinner.spin(self._peek, mailbox)
        if not mailbox.spotted or not (datagram := mailbox.take()):
            if not (events or self._poller.poll(1000 * min(seconds, _IDLE_SECONDS))):
                return self._idle() if seconds >= _IDLE_SECONDS else None
            if not (datagram := mailbox.open(self._recv())):
                return
        try:
            self._file(datagram)
        except Exception as error:  # the message is lost, whichever thread was reading
            self.give_up(error)
            raise

    def _file(self, datagram: bytes) -> None:
        kind, size, handle, token, self._outbox.messages_read = Doorbell.unpack_from(datagram)
        if kind == doorbell.SEGMENT:
            if len(datagram) > Doorbell.size:
                self._loans.admit_slab(token, datagram)
            else:
                self._map(token)
        else:
            message = None
            if handle:
                start = handle & OFFSET_MASK
                message = self.segments[handle >> OFFSET_BITS].memory[start : start + size]
                if kind != doorbell.EXECUTE:  # a batch's block is not a loan
                    self.releases.append(handle)
            self.handlers[kind](message, token, handle)
        if self._sleepers:
            self._wake(_topic_of(kind, token), ANYTHING)

    def _idle(self) -> None:
        self.on_idle()
        # A thread that holds the lock may be waiting for this one to read.
        if self.lock.acquire(False):
            try:
                self._flush_releases()
            finally:
                self.lock.release()

    def _recv(self) -> bytes:
        try:
            datagram = self._socket.recv(doorbell.MAX_DATAGRAM)
        except ConnectionError:
            datagram = b""
        if not datagram:
            self._on_end()
        return datagram

    def _map(self, segment_id: int) -> None:
        datagram, fds, _, _ = socket.recv_fds(self._socket, doorbell.MAX_DATAGRAM, 1)
        if not datagram:
            self._on_end()
        for fd in fds:
            self._loans.map(segment_id, fd)
        # A signal handler that closes the runtime can get in ahead of the descriptor.
        if not fds and (datagram := self._mailbox.open(datagram)):
            self._file(datagram)

    def _file_reply(self, message: bytes | None, token: int, handle: int) -> None:
        self._replies[token] = doorbell.unpack_reply(message) if message else no_room()

    def _file_buffers(self, message: bytes | None, token: int, handle: int) -> None:
        self._replies[token] = (
            buffers.decode_buffers(message, self.resolve) if message else no_room()
        )
