"""`preserve_ordering`: responses leave in the order in which their requests were started."""

from __future__ import annotations

from collections import OrderedDict, deque
from functools import partial

from pb_runtime.request import Request, Sink
from pb_runtime.wire.codec import Response


class Ordering:
    def __init__(self) -> None:
        self._held: OrderedDict[Request, tuple[Sink, deque[Response]]] = OrderedDict()

    def enlist(self, request: Request) -> None:
        # A BLS call is exempt: the request ahead of it may be the one that waits for it.
        # One that a dead stub never saw keeps its place.
        if not request.caller and request not in self._held:
            responses: deque[Response] = deque()
            self._held[request] = (request.sink, responses)
            request.sink = partial(self._hold, responses)

    def _hold(self, responses: deque[Response], response: Response) -> None:
        responses.append(response)
        while self._held:
            sink, first = next(iter(self._held.values()))
            if not first:
                return
            response = first.popleft()
            if response.last:
                self._held.popitem(last=False)
            sink(response)
