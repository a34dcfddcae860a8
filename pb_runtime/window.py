"""Back-pressure: a stream's sender is paused while too many of its responses are unread.

Where a pause could deadlock, or the sender cannot wait, responses pile up to a limit instead.
A stream that passes that limit is cancelled, and no other is harmed.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from pb_runtime.errors import Code, InferenceError
from pb_runtime.request import Request
from pb_runtime.wire.codec import Response
from pb_runtime.wire.tensor import WireTensor

MOST_RESPONSES = 256
MOST_BYTES = 16 << 20
# Of the heap, for a stream that cannot be paused. Its blocks count against the arena's own limit.
MOST_HELD_BYTES = 256 << 20
# What one stub's streams may send past their pauses, together.
MOST_BYTES_PAST_PAUSE = 64 << 20
OBJECT_BYTES = 256  # about what a response or a tensor takes besides its data


def heap_bytes(tensors: Iterable[WireTensor], parameters: str) -> int:
    inside = sum(OBJECT_BYTES + (t.nbytes if type(t.data) is bytes else 0) for t in tensors)
    return OBJECT_BYTES + inside + len(parameters)


def too_far_behind(model: str, limit: int) -> InferenceError:
    return InferenceError(
        f"a stream of model '{model}' was cancelled, because more than {limit:,} bytes of its"
        " responses were unread, and holding it back would have stalled other work",
        Code.CANCELLED,
    )


@dataclass
class Backlog:
    """The unread bytes of several windows. Past `most`, each is paused until it is empty."""

    most: float = math.inf
    size: int = 0


class Window:
    def __init__(self, request: Request, arena_limit: int) -> None:
        self._request = request
        self._most_bytes = min(MOST_BYTES, arena_limit // 8)
        self._sizes: deque[int] = deque()
        self._bytes = 0
        self._may_pause = True
        self._backlog = Backlog()

    def move_to(self, backlog: Backlog) -> None:
        self._backlog.size -= self._bytes
        self._backlog = backlog
        backlog.size += self._bytes

    def add(self, response: Response) -> None:
        if self._may_pause:
            size = sum(tensor.nbytes for tensor in response.outputs) + len(response.parameters)
        else:
            size = heap_bytes(response.outputs, response.parameters)
        self._sizes.append(size)
        self._bytes += size
        self._backlog.size += size
        if not self._may_pause:
            if self._bytes > MOST_HELD_BYTES:
                self._request.abort(too_far_behind(self._request.model_name, MOST_HELD_BYTES))
        elif len(self._sizes) >= MOST_RESPONSES or self._bytes > self._room():
            self._request.pause(True)

    def take(self, count: int = 1) -> None:
        for _ in range(min(count, len(self._sizes))):
            self._bytes -= (size := self._sizes.popleft())
            self._backlog.size -= size
        if 2 * len(self._sizes) <= MOST_RESPONSES and 2 * self._bytes <= self._room():
            self._request.pause(False)
        else:
            self._request.note_read()

    def _room(self) -> int:
        return 0 if self._backlog.size > self._backlog.most else self._most_bytes

    def lift(self) -> None:
        """Pause it no more."""
        if self._may_pause:
            self._may_pause = False
            self._sizes, self._bytes = deque([0] * len(self._sizes)), 0
            self._request.pause(False)
