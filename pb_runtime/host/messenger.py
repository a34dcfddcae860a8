"""How messages and blocks cross between the host and one stub, whatever they mean.

A stub hears of a segment or a slab before any handle in it, and each block that
a message names is on loan before the doorbell rings.
"""

from __future__ import annotations

import struct
import sys
from collections import deque
from typing import Protocol

from pb_runtime.arena.arena import Arena
from pb_runtime.arena.block import Block
from pb_runtime.arena.segment import OFFSET_BITS, OFFSET_MASK, Segment
from pb_runtime.arena.slab import Slab
from pb_runtime.errors import ArenaFull, InferenceError
from pb_runtime.host.ledger import Ledger
from pb_runtime.wire import doorbell
from pb_runtime.wire.mailbox import ANSWER_BLOCK_AT, BATCH_BLOCK_AT, OUTBOX_AT, Mailbox
from pb_runtime.wire.structs import CALLERS_OWN, SHARED, Doorbell, SlabShm, WireError
from pb_runtime.wire.tensor import WireTensor

_HANDLE = struct.Struct("<Q")


class Send(Protocol):
    def __call__(self, datagram: bytes, fd: int = -1) -> None: ...


class Messenger:
    def __init__(self, arena: Arena, send: Send) -> None:
        self.ledger = Ledger()
        self.lent: list[Block] = []  # named by the message that is being encoded
        self.outbox = arena.open_outbox()
        self.mailbox = Mailbox(self.outbox.memory, is_host=True)
        self._arena = arena
        self._send = send
        self._closed = False
        self._messages_read = 0
        self._segments_sent = 0
        # A small message goes in a tray if the last one has let go of it: that needs no allocation.
        self._batch_block = self._fixed_block(BATCH_BLOCK_AT, ANSWER_BLOCK_AT)
        self._answer_block = self._fixed_block(ANSWER_BLOCK_AT, OUTBOX_AT)
        self._send_segment(self.outbox)

    def lend(self, tensor: WireTensor) -> int:
        """Note that the next message names a tensor's block; say if someone else holds it too."""
        shared = not tensor.is_sole_holder()
        assert isinstance(tensor.data, Block)
        self.lent.append(tensor.data)
        return shared and (CALLERS_OWN if tensor.data.may_alias else SHARED)

    def send_batch(self, message: bytes) -> Block:
        """Send a batch, or raise ArenaFull. The caller holds the block while it is in use."""
        is_free = sys.getrefcount(self._batch_block) == 2
        block = self._write(message, self._batch_block if is_free else None)
        self.ring(doorbell.EXECUTE, len(message), block.handle)
        return block

    def send(self, kind: int, token: int, message: bytes) -> None:
        """Send a message that the stub releases once it has read it, or raise ArenaFull."""
        is_free = sys.getrefcount(self._answer_block) == 2
        block = self._write(message, self._answer_block if is_free else None)
        self.ledger.lend(block)
        self.ring(kind, len(message), block.handle, token)

    def answer(self, kind: int, token: int, message: bytes) -> bool:
        """The stub is waiting, so it hears something even when the arena has no room."""
        if self._closed:
            self.lent.clear()
            return False
        try:
            self.send(kind, token, message)
        except ArenaFull:
            self.ring(kind, token=token)
            return False
        return True

    def ring(self, kind: int, size: int = 0, handle: int = 0, token: int = 0) -> None:
        segments = self._arena.segments
        while self._segments_sent < len(segments):
            self._send_segment(segments[self._segments_sent])
            self._segments_sent += 1
        self._send(Doorbell.pack(kind, size, handle, token, self._messages_read))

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
        for (handle,) in _HANDLE.iter_unpack(datagram[Doorbell.size :]):
            self.ledger.release(handle)

    def close(self) -> None:
        """The stub has exited, which ends its loans."""
        self._closed = True
        self.ledger.reclaim()
        self._arena.close_outbox(self.outbox)
        del (
            self.outbox,
            self._batch_block,
            self._answer_block,
            self.mailbox,
        )

    def _fixed_block(self, start: int, end: int) -> Block:
        return Block(self.outbox, self.outbox.base + start, end - start, deque(maxlen=0))

    def _write(self, message: bytes, block: Block | None) -> Block:
        if block is None or len(message) > block.size:
            try:
                block = self._arena.allocate(len(message), True)
            except InferenceError:
                self.lent.clear()
                raise
        block.segment.memory[block.offset : block.offset + len(message)] = message
        while self.lent:
            self.ledger.lend(lent := self.lent.pop())
            if type(lent.segment) is Slab and self.ledger.lend_slab(lent.segment):
                self._send_slab(lent.segment)
        return block

    def _send_segment(self, segment: Segment) -> None:
        # Two datagrams, so that the stub needs the slower recvmsg only for the second.
        self._send(Doorbell.pack(doorbell.SEGMENT, 0, 0, segment.id, self._messages_read))
        self._send(b"\0", segment.fd)

    def _send_slab(self, slab: Slab) -> None:
        slab.borrowers.add(self)
        if slab.staging is not None:
            self._send_segment(slab.staging)
        bell = Doorbell.pack(doorbell.SEGMENT, 0, 0, slab.id, self._messages_read)
        staged = slab.staging is not None
        self._send(bell + SlabShm.pack(slab.size, slab.pci_address, staged, slab.ipc_handle))
