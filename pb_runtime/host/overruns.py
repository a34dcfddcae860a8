"""What one stub has sent for streams that are paused.

Some responses are on their way when a pause begins. A stub may also send past a pause on
purpose, so as not to stall its other streams (see `pb_stub/pacing.py`), and then says so.
"""

from __future__ import annotations

from collections import Counter

from pb_runtime.request import Request
from pb_runtime.window import MOST_BYTES_PAST_PAUSE, OBJECT_BYTES, too_far_behind
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import WireError

# An outbox holds fewer responses than this, so they cannot all have been on their way.
_MOST_UNAWARE = 4096


class Overruns:
    def __init__(self, arena_limit: int) -> None:
        self._limit = min(MOST_BYTES_PAST_PAUSE, arena_limit // 4)
        self._unaware: Counter[int] = Counter()  # responses, by token
        self._bytes: dict[int, tuple[Request, int]] = {}
        self._total = 0

    def count(self, request: Request, response: Response, number: int) -> None:
        """`number` says how many the stub has knowingly sent past this pause, if any."""
        token = response.token
        if not number:
            self._unaware[token] += 1
            if self._unaware[token] > _MOST_UNAWARE:
                raise WireError(f"it goes on answering request {token}, which is paused")
        elif number > 1:  # the first is free, so that one huge response cancels nothing
            size = sum(OBJECT_BYTES + tensor.nbytes for tensor in response.outputs)
            size += OBJECT_BYTES + len(response.parameters)
            self._bytes[token] = (request, self._bytes.get(token, (request, 0))[1] + size)
            self._total += size
            if self._total > self._limit:
                worst = max(self._bytes, key=lambda token: self._bytes[token][1])
                victim = self._bytes[worst][0]
                self.forget(worst)
                victim.abort(too_far_behind(victim.model_name, self._limit))

    def forget(self, token: int) -> None:
        """Its reader has caught up, or it has ended."""
        self._unaware.pop(token, None)
        if token in self._bytes:
            self._total -= self._bytes.pop(token)[1]
