"""How messages and blocks cross between the host and one stub, whatever they mean.

A stub hears of a segment or a slab before any handle in it, and each block that
a message names is on loan before the doorbell rings. Messages go in the order in which they were
sent: if one must wait for a worker to reserve its pages, the later ones wait behind it.
"""

from __future__ import annotations

import struct
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from pb_runtime.arena.arena import Arena
from pb_runtime.arena.block import Block
from pb_runtime.arena.segment import OFFSET_BITS, OFFSET_MASK, Segment
from pb_runtime.arena.slab import Slab
from pb_runtime.errors import InferenceError
from pb_runtime.host.ledger import Ledger
from pb_runtime.loop.workers import Offload
from pb_runtime.wire import doorbell
from pb_runtime.wire.mailbox import ANSWER_BLOCK_AT, BATCH_BLOCK_AT, OUTBOX_AT, Mailbox
from pb_runtime.wire.structs import CALLERS_OWN, SHARED, Doorbell, SlabShm, WireError
from pb_runtime.wire.tensor import WireTensor

_HANDLE = struct.Struct("<Q")


class Send(Protocol):
    def __call__(self, datagram: bytes, fd: int = -1) -> None: ...


# Gets the token of a message that could not go at once, and its block or why it found no room.
Late = Callable[[int, Block | InferenceError], None]


class _Waiting(NamedTuple):
    kind: int
    token: int
    message: bytes
    lent: list[Block]
    late: Late | None


class Messenger:
    def __init__(self, arena: Arena, outbox: Segment, send: Send, offload: Offload) -> None:
        self.arena = arena
        self.offload = offload
        self.ledger = Ledger()
        self.lent: list[Block] = []  # named by the message that is being encoded
        self.outbox = outbox
        self.mailbox = Mailbox(outbox.memory, is_host=True)
        self._send = send
        self._closed = False
        self._messages_read = 0
        self._segments_sent = 0
        self._waiting: deque[_Waiting] = deque()
        # Two fixed blocks in the stub's segment spare most messages an allocation.
        self._batch_block = self._fixed_block(BATCH_BLOCK_AT, ANSWER_BLOCK_AT)
        self._answer_block = self._fixed_block(ANSWER_BLOCK_AT, OUTBOX_AT)
        self._send_segment(outbox)

    def lend(self, tensor: WireTensor) -> int:
        """Note that the next message names a tensor's block; say if someone else holds it too."""
        shared = not tensor.is_sole_holder()
        assert isinstance(tensor.data, Block)
        self.lent.append(tensor.data)
        return shared and (CALLERS_OWN if tensor.data.may_alias else SHARED)

    def send(self, kind: int, token: int, message: bytes, late: Late | None = None) -> Block | None:
        """Send a message, and return its block. With None it waits, and `late` hears the rest.

        The caller holds a batch's block while it is in use. Any other is on loan until it is read.
        """
        if self._closed:
            self.lent.clear()
            return None
        if not self._waiting and (block := self._room_at_hand(kind, len(message))):
            self._write(kind, token, message, self.lent, block)
            return block
        lent, self.lent = self.lent, []
        self._waiting.append(_Waiting(kind, token, message, lent, late))
        if len(self._waiting) == 1:
            self._find_room()
        return None

    def ring(self, kind: int, size: int = 0, handle: int = 0, token: int = 0) -> None:
        segments = self.arena.segments
        while self._segments_sent < len(segments):
            self._send_segment(segments[self._segments_sent])
            self._segments_sent += 1
        self._send(Doorbell.pack(kind, size, handle, token, self._messages_read))

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def recall(self, slab: Slab) -> None:
        if not self._closed:
            self.ring(doorbell.RECALL, token=slab.id)

    def read(self, handle: int, size: int) -> bytes:
        """A copy of the stub's message."""
        start, outbox = handle & OFFSET_MASK, self.outbox
        if handle >> OFFSET_BITS != outbox.id:
            return self.ledger.resolve(handle, size).segment.memory[start : start + size]
        if start + size > outbox.size:
            raise WireError(f"{size} bytes at {handle:#x} run past the end of its outbox")
        self._messages_read += 1
        return outbox.memory[start : start + size]

    def apply_releases(self, datagram: bytes) -> None:
        if (len(datagram) - Doorbell.size) % _HANDLE.size:
            raise WireError("a doorbell ends inside a handle")
        for (handle,) in _HANDLE.iter_unpack(datagram[Doorbell.size :]):
            self.ledger.release(handle)

    def close(self) -> None:
        """The stub has exited, which ends its loans."""
        self._closed = True
        self._waiting.clear()
        self.ledger.reclaim()
        self.arena.close_outbox(self.outbox)
        del (
            self.outbox,
            self._batch_block,
            self._answer_block,
            self.mailbox,
        )

    def _fixed_block(self, start: int, end: int) -> Block:
        return Block(self.outbox, self.outbox.base + start, end - start, deque(maxlen=0))

    def _room_at_hand(self, kind: int, size: int) -> Block | None:
        is_batch = kind == doorbell.EXECUTE
        # With no holder but this object, the count is 2: the attribute, and the argument.
        if sys.getrefcount(self._batch_block if is_batch else self._answer_block) == 2:
            fixed = self._batch_block if is_batch else self._answer_block
            if size <= fixed.size:
                return fixed
        return self.arena.take(size, message=True)

    def _find_room(self) -> None:
        size = len(self._waiting[0].message)
        self.offload(partial(self.arena.allocate, size, message=True), self._send_waiting)

    def _send_waiting(self, room: Block | InferenceError | None) -> None:
        while self._waiting and room is not None:
            kind, token, message, lent, late = self._waiting[0]
            if isinstance(room, Block):
                self._write(kind, token, message, lent, room)
            elif kind not in (doorbell.EXECUTE, doorbell.CALL):
                self.ring(
                    kind, token=token
                )  # the stub is waiting, so it hears that there is no room
            if late is not None:
                late(token, room)
            self._waiting.popleft()  # only now, so that what `late` sends waits its turn
            if self._waiting:
                room = self._room_at_hand(self._waiting[0].kind, len(self._waiting[0].message))
        if self._waiting:
            self._find_room()

    def _write(self, kind: int, token: int, message: bytes, lent: list[Block], room: Block) -> None:
        room.segment.memory[room.offset : room.offset + len(message)] = message
        while lent:
            self.ledger.lend(block := lent.pop())
            if type(block.segment) is Slab and self.ledger.lend_slab(block.segment):
                self._send_slab(block.segment)
        if kind != doorbell.EXECUTE:
            self.ledger.lend(room)
        self.ring(kind, len(message), room.handle, token)

    def _send_segment(self, segment: Segment) -> None:
        # Two datagrams, so that the stub needs the slower recvmsg only for the second.
        self._send(Doorbell.pack(doorbell.SEGMENT, 0, 0, segment.id, self._messages_read))
        self._send(b"\0", segment.fd)

    def _send_slab(self, slab: Slab) -> None:
        slab.borrowers.add(self)
        if slab.staging is not None:
            self._send_segment(slab.staging)
        ring = Doorbell.pack(doorbell.SEGMENT, 0, 0, slab.id, self._messages_read)
        staged = slab.staging is not None
        self._send(ring + SlabShm.pack(slab.size, slab.gpu_key, staged, slab.ipc_handle))
