"""`preserve_ordering`: responses leave in the order in which their requests were started."""

from __future__ import annotations

from collections import OrderedDict, deque

from pb_runtime.request import Request
from pb_runtime.window import MOST_HELD_BYTES, heap_bytes, too_far_behind
from pb_runtime.wire.codec import Response


class Ordering:
    def __init__(self) -> None:
        self._held: OrderedDict[Request, deque[Response]] = OrderedDict()
        self._bytes: dict[Request, int] = {}  # of each stream that waits behind another

    def enlist(self, request: Request) -> None:
        # A BLS call is exempt: the request ahead of it may be the one that waits for it.
        # One that a dead stub never saw keeps its place.
        if not request.caller and request not in self._held:
            self._held[request] = deque()
            request.order = self

    def hold(self, request: Request, response: Response) -> None:
        self._held[request].append(response)
        if request is not next(iter(self._held)):
            return self._count(request, response)
        while self._held:
            first, responses = next(iter(self._held.items()))
            self._bytes.pop(first, None)
            if not responses:
                return
            response = responses.popleft()
            if response.last:
                del self._held[first]
            first.deliver(response)

    def _count(self, request: Request, response: Response) -> None:
        """It cannot be paused, because the request ahead of it may need the same instance."""
        size = self._bytes.get(request, 0) + heap_bytes(response.outputs, response.parameters)
        self._bytes[request] = size
        if size > MOST_HELD_BYTES and not response.last:
            request.abort(too_far_behind(request.model_name, MOST_HELD_BYTES))
