"""The requests that wait for a model, by priority and then by age.

Each timeout has its own timer, so it fires even while every instance is busy.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from pb_runtime.errors import DeadlineExceeded, QueueFull
from pb_runtime.loop.timers import Timer, Timers
from pb_runtime.repository import Config
from pb_runtime.request import Request

# A line is known by its priority level, and by whether its requests were put back for timing out.
_Key = tuple[int, bool]


def queue_full(request: Request, size: int, is_configured: bool = False) -> QueueFull:
    limit = "its config's max_queue_size" if is_configured else "the server's --max-queue-size"
    return QueueFull(
        f"{request.label}Exceeds maximum queue size: {size} requests are waiting"
        f" for model '{request.model_name}'; see {limit}"
    )


class RequestQueue:
    def __init__(
        self, settings: Config, limit: int, timers: Timers, on_change: Callable[[], None]
    ) -> None:
        """`settings` is a `dynamic_batching` block; `limit` holds where no policy sets a size."""
        self._levels: int = settings.get("priority_levels", 0)
        self._default_level: int = settings.get("default_priority_level", 0)
        self._default_policy: Config = settings.get("default_queue_policy", {})
        self._policies: dict[int, Config] = {
            int(level): policy
            for level, policy in settings.get("priority_queue_policy", {}).items()
        }
        self._limit = limit
        self._timers = timers
        self._on_change = on_change
        self._lines: dict[_Key, OrderedDict[Request, None]] = defaultdict(OrderedDict)
        self.places: dict[Request, tuple[_Key, Timer | None]] = {}

    def __iter__(self) -> Iterator[Request]:
        for key in sorted(self._lines):
            yield from self._lines[key]

    def push(self, request: Request) -> None:
        level = self._level(request)
        policy = self._policies.get(level, self._default_policy)
        if len(self.places) >= (most := policy.get("max_queue_size") or self._limit):
            waiting = sum(len(self._lines.get((level, late), ())) for late in (False, True))
            if waiting >= most:
                raise queue_full(request, waiting, bool(policy.get("max_queue_size")))
        timeout = policy.get("default_timeout_microseconds", 0)
        if request.timeout and policy.get("allow_timeout_override"):
            timeout = min(timeout or request.timeout, request.timeout)
        timer = None
        if timeout:
            expire = partial(self._expire, request, policy["timeout_action"], timeout)
            timer = self._timers.call_later(timeout / 1e6, expire)
        self._join(request, (level, False), timer)

    def put_back(self, requests: list[Request]) -> None:
        """Return requests to the front, in their order."""
        for request in reversed(requests):
            key = (self._level(request), False)
            self._join(request, key, None)
            self._lines[key].move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        key, timer = self.places.pop(request)
        if timer is not None:
            timer.cancel()
        line = self._lines[key]
        del line[request]
        if not line:
            del self._lines[key]

    def _level(self, request: Request) -> int:
        return request.priority if 0 < request.priority <= self._levels else self._default_level

    def _join(self, request: Request, key: _Key, timer: Timer | None) -> None:
        self._lines[key][request] = None
        self.places[request] = (key, timer)

    def _expire(self, request: Request, action: str, timeout: int) -> None:
        self.remove(request)
        if action == "DELAY":
            self._join(request, (self._level(request), True), None)
        else:
            request.fail(
                DeadlineExceeded(
                    f"Request timeout expired after {timeout} us in the queue"
                    f" of model '{request.model_name}'"
                )
            )
        self._on_change()
