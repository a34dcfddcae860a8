"""What the faces of one server share. It is used from one event loop."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from pb_runtime.door import Door
from pb_runtime.errors import InferenceError
from pb_runtime.loop.threads import in_background
from pb_runtime.server.refusals import LIMITS
from pb_runtime.server.regions import Regions
from pb_runtime.server.settings import Settings
from pb_runtime.snapshots import ModelInfo

if TYPE_CHECKING:
    from pb_runtime.server.logs import Logs
    from pb_runtime.server.tracer import Tracer

T = TypeVar("T")


class Core:
    def __init__(
        self,
        engine: Door,
        settings: Settings,
        owner: object = None,
        logs: Logs | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        self.engine = engine
        self.settings = settings
        self.regions = Regions(
            settings.no_shared_memory,
            "shared-memory" in {**settings.http.restricted, **settings.grpc.restricted},
        )
        self.logs = logs  # None where logging belongs to someone else's app
        self.tracer = tracer  # and the same for tracing
        self.stopping = asyncio.Event()
        self.declined: set[str] = set()  # models that a client asked for, and was refused
        self.dropped_connections = Counter(descriptors=0, stalled=0, protocol=0)  # by reason
        self.refusals = Counter(dict.fromkeys(LIMITS.values(), 0))  # by limit
        self._owner = owner  # a Runtime closes when it is dropped

    def count_refusal(self, error: InferenceError) -> None:
        """Call it with each error that a client is sent."""
        if limit := LIMITS.get(type(error)):
            self.refusals[limit] += 1

    def model(self, name: str, version: int = -1) -> ModelInfo:
        self.engine.require_open()
        return self.engine.find(name, version)


async def in_thread(job: Callable[[], T]) -> T:
    """On a thread of its own: in a pool, slow loads would keep health checks waiting."""
    return await outcome(in_background(job))


async def outcome(job: Future[T]) -> T:
    """If the waiter is cancelled the job goes on, and nobody hears of its failure."""
    wrapped = asyncio.wrap_future(job)
    wrapped.add_done_callback(asyncio.Future.exception)
    await asyncio.wait([wrapped])
    return wrapped.result()
