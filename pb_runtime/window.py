"""Back-pressure: a stream's sender is paused while too many of its responses are unread."""

from __future__ import annotations

from collections import deque

from pb_runtime.request import Request
from pb_runtime.wire.codec import Response

MOST_RESPONSES = 256
MOST_BYTES = 16 << 20


class Window:
    def __init__(self, request: Request, arena_limit: int) -> None:
        self._request = request
        self._most_bytes = min(MOST_BYTES, arena_limit // 8)
        self._sizes: deque[int] = deque()
        self._bytes = 0
        self._bounded = True

    def add(self, response: Response) -> None:
        size = sum(tensor.nbytes for tensor in response.outputs)
        self._sizes.append(size)
        self._bytes += size
        if self._bounded and (len(self._sizes) >= MOST_RESPONSES or self._bytes > self._most_bytes):
            self._request.pause(True)

    def take(self, count: int = 1) -> None:
        for _ in range(min(count, len(self._sizes))):
            self._bytes -= self._sizes.popleft()
        if 2 * len(self._sizes) <= MOST_RESPONSES and 2 * self._bytes <= self._most_bytes:
            self._request.pause(False)

    def lift(self) -> None:
        self._bounded = False
        self._request.pause(False)
