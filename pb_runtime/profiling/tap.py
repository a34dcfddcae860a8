"""The host's end of the socket on which one stub reports its samples.

The host sends msgpack [start, period, ticks], on the monotonic clock. The stub then sends these,
until it shuts the socket down:

    ["ticks", passed, busy]                         since the last of these
    ["site", file, function, line, source, is_own]  numbered from 0
    ["stack", thread, [site, ...], is_idle, ticks]
    ["failed", why]

Anything else ends this stub's part in the profile. The stub lives on: looking must do no harm.
"""

from __future__ import annotations

import socket
from time import monotonic
from typing import Any

import msgpack

from pb_runtime.host.stub import Stub
from pb_runtime.profiling.samples import PERIOD, CodeSite, ProfileData, SampledStack

_CHUNK = 64 * 1024
_LONGEST_TEXT = 300
_DEEPEST = 100
_MOST_SITES = 100_000
_MOST_BYTES_A_SECOND = 4 << 20


class Tap:
    def __init__(self, stub: Stub, model: str, gathered: ProfileData, end: float) -> None:
        """Call `open` next, under the lock."""
        self.stub = stub
        self.model = model
        self.heard = start = monotonic()
        self.unreported = self._ticks = max(round((end - start) / PERIOD), 1)
        self.is_open = True
        self._gathered = gathered
        self._sites: list[CodeSite] = []
        self._bytes_left = _MOST_BYTES_A_SECOND * (1 + end - start)
        self._unpacker = msgpack.Unpacker(max_buffer_size=2 * _CHUNK, max_array_len=_DEEPEST)
        self.socket, self._theirs = socket.socketpair()
        self.socket.setblocking(False)
        self.socket.send(msgpack.packb([start, PERIOD, self._ticks]))

    def open(self) -> None:
        """The lock keeps the stub's descriptors from being closed meanwhile."""
        with self._theirs:
            try:
                self.stub.send_descriptors((self._theirs.fileno(),))
            except OSError as error:
                self._give_up(f"it cannot be asked ({error.strerror})")

    def close(self) -> None:
        self.is_open = False
        self.socket.close()
        self._theirs.close()

    def read(self) -> None:
        try:
            data = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            return self.close()
        self.heard = monotonic()
        self._bytes_left -= len(data)
        try:
            self._unpacker.feed(data)
            is_sound = self._bytes_left >= 0 and all(map(self._take, self._unpacker))
        except (ValueError, msgpack.UnpackException):
            is_sound = False
        if not is_sound:
            self._give_up("it sent a corrupt report, or too long a one")

    def _take(self, record: Any) -> bool:
        gathered, sites = self._gathered, self._sites
        match record:
            case ["ticks", int(passed), int(busy)] if 0 <= busy <= passed <= self.unreported:
                self.unreported -= passed
                gathered.ticks[self.model] += passed
                gathered.busy_ticks[self.model] += busy
            case ["site", str(file), str(function), int(line), str(source), bool(is_own)] if (
                len(sites) < _MOST_SITES
            ):
                file, function, source = (text[:_LONGEST_TEXT] for text in (file, function, source))
                sites.append(gathered.keep(CodeSite(file, function, line, source, is_own)))
            case ["stack", str(thread), [_, *_] as numbers, bool(is_idle), int(ticks)] if (
                0 < ticks < 1 << 32 and all(type(n) is int and 0 <= n < len(sites) for n in numbers)
            ):
                path = tuple(sites[number] for number in numbers)
                gathered.add(SampledStack(self.model, thread[:_LONGEST_TEXT], path), ticks, is_idle)
            case ["failed", str(why)]:
                self._give_up(why[:_LONGEST_TEXT])
            case _:
                return False
        return True

    def _give_up(self, why: str) -> None:
        if self.is_open:
            self._gathered.note(f"{self.stub.name} could not be sampled: {why}")
        self.unreported = 0
        self.close()
