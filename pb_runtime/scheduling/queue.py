"""The requests that wait for a model, by priority and then by age.

Each timeout has its own timer, so it fires even while every instance is busy.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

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


class _Policy:
    """A `ModelQueuePolicy`, read once."""

    __slots__ = ("delays", "is_sized", "may_override", "most", "timeout")

    def __init__(self, given: Config, limit: int) -> None:
        self.is_sized = bool(given.get("max_queue_size"))
        self.most: int = given.get("max_queue_size") or limit
        self.timeout: int = given.get("default_timeout_microseconds", 0)
        self.may_override: bool = given.get("allow_timeout_override", False)
        self.delays = given.get("timeout_action") == "DELAY"


class RequestQueue:
    def __init__(
        self, settings: Config, limit: int, timers: Timers, on_change: Callable[[], None]
    ) -> None:
        """`settings` is a `dynamic_batching` block; `limit` holds where no policy sets a size."""
        self._levels: int = settings.get("priority_levels", 0)
        self._default_level: int = settings.get("default_priority_level", 0)
        self._default_policy = _Policy(settings.get("default_queue_policy", {}), limit)
        self._policies = {
            int(level): _Policy(policy, limit)
            for level, policy in settings.get("priority_queue_policy", {}).items()
        }
        self._timers = timers
        self._on_change = on_change
        self._lines: dict[_Key, OrderedDict[Request, Timer | None]] = defaultdict(OrderedDict)
        self.places: dict[Request, _Key] = {}

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable([self._lines[key] for key in sorted(self._lines)])

    def push(self, request: Request) -> None:
        level = self._level(request) if request.priority else self._default_level
        policy = self._policies.get(level, self._default_policy)
        if len(self.places) >= policy.most:
            waiting = sum(len(self._lines.get((level, late), ())) for late in (False, True))
            if waiting >= policy.most:
                raise queue_full(request, waiting, policy.is_sized)
        timer = self._time(request, policy) if policy.timeout or policy.may_override else None
        self.places[request] = key = (level, False)
        self._lines[key][request] = timer

    def put_back(self, requests: list[Request]) -> None:
        """Return requests to the front, in their order."""
        for request in reversed(requests):
            self._rejoin(request, False).move_to_end(request, last=False)

    def remove(self, *requests: Request) -> None:
        for request in requests:
            line = self._lines[key := self.places.pop(request)]
            if timer := line.pop(request):
                timer.cancel()
            if not line:
                del self._lines[key]

    def _level(self, request: Request) -> int:
        return request.priority if 0 < request.priority <= self._levels else self._default_level

    def _rejoin(self, request: Request, is_late: bool) -> OrderedDict[Request, Timer | None]:
        self.places[request] = key = (self._level(request), is_late)
        self._lines[key][request] = None
        return self._lines[key]

    def _time(self, request: Request, policy: _Policy) -> Timer | None:
        timeout = policy.timeout
        if request.timeout and policy.may_override:
            timeout = min(timeout or request.timeout, request.timeout)
        expire = partial(self._expire, request, policy.delays, timeout)
        return self._timers.call_later(timeout / 1e6, expire) if timeout else None

    def _expire(self, request: Request, delays: bool, timeout: int) -> None:
        self.remove(request)
        if delays:
            self._rejoin(request, True)
        else:
            request.fail(
                DeadlineExceeded(
                    f"Request timeout expired after {timeout} us in the queue"
                    f" of model '{request.model_name}'"
                )
            )
        self._on_change()
