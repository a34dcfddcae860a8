"""Handing a doorbell to a peer that is spinning, with no system call on either side.

Each direction has a slot, and counts its ordered doorbells from 1.

    the receiver                     the sender of doorbell n
    sets `wanted` to n               if `wanted` is not n: uses the socket
    watches `number`                 writes the doorbell, then sets `number` to n
    sets `seen` to n                 watches `seen` for a few microseconds
    takes the doorbell               if it has not changed: sends a NUDGE down the socket

So each doorbell is either acknowledged or has a datagram behind it, and neither side waits
for the other. Only a receiver that has all earlier doorbells wants n, which keeps the order
and keeps the slot from being overwritten. This relies on x86's ordering of stores;
elsewhere, nothing is ever wanted.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Callable
from time import perf_counter

from pb_runtime.arena.allocator import ALIGNMENT
from pb_runtime.arena.segment import Segment
from pb_runtime.wire.doorbell import NUDGE, SEGMENT, UNORDERED

# A stub's segment: a slot for each direction, two fixed blocks for the host's messages, the outbox.
SLOT_SIZE = 192
BATCH_BLOCK_AT = 2 * SLOT_SIZE
ANSWER_BLOCK_AT = 16 * 1024
OUTBOX_AT = 20 * 1024

# A slot's 64-bit words. The sender writes its first two cache lines, and the receiver the third.
_NUMBER, _NO_SPINNING, _WANTED, _SEEN = 0, 15, 16, 17
_DOORBELL_AT, _LONGEST = 8, 96
_DOORBELL = struct.Struct(f"{_LONGEST + 1}p")
_NUDGE = bytes([NUDGE])

# Looks at a word: between two system calls that let go of the GIL, and for an acknowledgement.
_GLANCES = (None,) * 1000
_PATIENCE = (None,) * 150
# A NUDGE says that the receiver was off its core. It then gives way sooner, for some doorbells.
_FEW_GLANCES = (None,) * 100
_BRIEF_DOORBELLS = 16

_SPIN_SECONDS = 250e-6
_MOST_SKIPS = 255

Events = list[tuple[int, int]]


class Mailbox:
    def __init__(self, memory: mmap.mmap, is_host: bool) -> None:
        slots = [memoryview(memory)[at : at + SLOT_SIZE].cast("Q") for at in (0, SLOT_SIZE)]
        self._incoming, self._outgoing = slots if is_host else reversed(slots)
        self._sent = self._received = 0
        self._taken = 0  # the number of the last doorbell that came through the slot
        self._unheard = 0  # doorbells in a row that the peer wanted, and did not acknowledge
        self._brief_until = 0
        self.usable = os.uname().machine == "x86_64"
        self.spotted = False  # a doorbell is acknowledged, so no datagram will tell of it

    def forbid_spinning(self) -> None:
        """So the host's choice holds in its stubs, their forks and connected processes."""
        self._outgoing[_NO_SPINNING] = 1

    def is_spinning_forbidden(self) -> int:
        return self._incoming[_NO_SPINNING]

    def offer(self, datagram: bytes) -> bytes:
        """Call this for each ordered doorbell. Returns what to send down the socket, if any."""
        slot = self._outgoing
        self._sent = number = self._sent + 1
        # A segment's descriptor must be the very next datagram after its doorbell.
        if slot[_WANTED] != number or len(datagram) > _LONGEST or datagram[0] == SEGMENT:
            return datagram
        _DOORBELL.pack_into(slot, _DOORBELL_AT, datagram)
        slot[_NUMBER] = number
        for _ in _PATIENCE:
            if slot[_SEEN] == number:
                self._unheard = 0
                return b""
        self._unheard += 1
        return _NUDGE

    def is_in_the_way(self, sent: bytes) -> bool:
        """Given what `offer` returned: whether the peer seems to be waiting for this very core.

        It says so ever more rarely, in case there is no better place for either.
        """
        return sent is _NUDGE and self._unheard > 1 and self._unheard.bit_count() == 1

    def watch(self) -> bool:
        """Spin for some microseconds. True if there is a doorbell to `take`."""
        slot = self._incoming
        slot[_WANTED] = number = self._received + 1
        for _ in _GLANCES if number > self._brief_until else _FEW_GLANCES:
            if slot[_NUMBER] == number:
                self.spotted = True
                slot[_SEEN] = number
                return True
        return False

    def look_away(self) -> None:
        """Spare the sender its wait for an acknowledgement."""
        self._incoming[_WANTED] = 0

    def take(self) -> bytes:
        """The doorbell in the slot, unless it has been taken."""
        self.spotted = False
        # It need not be the next: a signal handler that logs can get ahead of the sender's NUDGE.
        if (number := self._incoming[_NUMBER]) == self._taken:
            return b""
        datagram: bytes = _DOORBELL.unpack_from(self._incoming, _DOORBELL_AT)[0]
        self._taken = number
        self._received += 1
        return datagram

    def open(self, datagram: bytes) -> bytes:
        """Call this for each datagram from the socket. Returns its doorbell, unless taken."""
        if datagram[0] < UNORDERED:
            self._received += 1
        elif datagram == _NUDGE:
            self._brief_until = self._received + _BRIEF_DOORBELLS
            return self.take()
        return datagram


class Spinner:
    """Polls a socket and a mailbox briefly before sleeping, for as long as that pays.

    Waking a sleeping process costs about as much as all the rest of a small request.
    A spin that finds nothing (a slow model, a quiet client, no free core for the
    peer) doubles the number of waits that go straight to sleep.
    """

    def __init__(self, is_wanted: bool = True) -> None:
        self.enabled = is_wanted and len(os.sched_getaffinity(0)) > 1
        self._penalty = 0
        self._skips = 0

    def spin(self, poll: Callable[[], Events], mailbox: Mailbox | None) -> Events | None:
        """Return the events of `poll`, or none if `mailbox` has a doorbell, or None to sleep."""
        if self._skips or not self.enabled or (mailbox and mailbox.is_spinning_forbidden()):
            self._skips = max(self._skips - 1, 0)
            return None
        deadline = perf_counter() + _SPIN_SECONDS
        while not (events := poll()):
            if mailbox is not None and mailbox.usable and mailbox.watch():
                break
            os.sched_yield()  # to the peer, if it shares this core
            if perf_counter() > deadline:
                if mailbox is not None:
                    mailbox.look_away()
                self._skips = self._penalty
                self._penalty = min(2 * self._penalty + 1, _MOST_SKIPS)
                return None
        self._penalty >>= 1
        return events


class Outbox:
    """The rest of the segment, where a stub or a connected process writes its messages.

    They go one after another. When the host has read them all, writing starts again from the top,
    so a request and its answer reuse warm bytes.
    """

    def __init__(self, segment: Segment) -> None:
        self.memory = segment.memory
        self.base = segment.base
        self.capacity = segment.size - OUTBOX_AT
        self.messages_read = 0  # as the host's latest doorbell has it
        self._messages_written = 0
        self._end = segment.size
        self._position = OUTBOX_AT

    def is_empty(self) -> bool:
        return self.messages_read == self._messages_written

    def write(self, message: bytes) -> int:
        """Returns the message's handle, or 0 if there is no room for it now."""
        start = OUTBOX_AT
        if self.messages_read != self._messages_written:
            start = self._position + -self._position % ALIGNMENT
        if (end := start + len(message)) > self._end:
            return 0
        self._messages_written += 1
        self._position = end
        self.memory[start:end] = message
        return self.base + start
