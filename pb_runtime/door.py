"""What a face asks of an engine, be it in this process or behind a connection.

Its methods are safe from any thread, and give out calls and plain snapshots.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pb_runtime.arena.source import BlockSource
from pb_runtime.calls import Call
from pb_runtime.errors import Code, InferenceError
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.threads import STOP_SECONDS
from pb_runtime.profiling.report import Profile
from pb_runtime.request import Request
from pb_runtime.snapshots import GpuUsage, ModelInfo, ModelSnapshot, StubUsage

if TYPE_CHECKING:
    import asyncio

    from pb_runtime.loop.event_loops import EventLoops


class Door(ABC):
    arena: BlockSource
    wait: Callable[[Call], None]  # blocks until the call has a response to take

    def _wait_with(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._calls: set[Call] = set()
        self.wait = reactor.wait
        self.__dict__.pop("_loops", None)

    @abstractmethod
    def require_open(self) -> None: ...

    @abstractmethod
    def close(self, timeout: float = STOP_SECONDS) -> None: ...

    # Requests.

    @abstractmethod
    def start(self, request: Request, timeout: float | None = None, gathers: bool = False) -> Call:
        """Submit a request, or raise InferenceError. Unless it is a stream's, a refusal may also
        come as its response.

        Use `wait` or `wait_async`, and then `call.take()`, until a response is the last.
        A caller that stops early must `call.close()`. One on an event loop may say that it
        `gathers`, so that a batch waits for the other requests of the loop's present turn.
        """

    def wait_async(self, call: Call) -> asyncio.Future[None]:
        """As `wait`, on the running event loop."""
        return self._loops.wait(call)

    def give_up(self, request: Request) -> None:
        """Close the call of `request`, if it has one. For a caller that never got hold of it."""
        with self._reactor.lock:
            for call in [call for call in self._calls if call.request is request]:
                call.close()

    # What there is.

    @abstractmethod
    def find(self, name: str, version: int = -1) -> ModelInfo:
        """The version that a request would go to, or InferenceError."""

    @abstractmethod
    def snapshot(self, name: str | None = None) -> dict[str, ModelSnapshot]:
        """Every model that has been loaded or tried, or only the one of this name."""

    @abstractmethod
    def snapshots(self) -> Iterator[ModelSnapshot]:
        """As `snapshot`, in the order of their names."""

    @abstractmethod
    def stub_usage(self) -> dict[int, StubUsage]:
        """By pid. Blocks while /proc is read."""

    @abstractmethod
    def gpu_usage(self) -> list[GpuUsage]:
        """With the memory of the stubs. Blocks while NVML is asked, which may be for long."""

    @abstractmethod
    def metric_pages(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The models' custom metrics, a few series of one family at a time."""

    @abstractmethod
    def memory(self) -> dict[str, int]:
        """The models' `limit`, and what they `used` at the latest weighing. Empty with no limit."""

    @abstractmethod
    def is_ready(self, name: str, version: int = -1) -> bool:
        """Whether a model, and each of its steps, can serve. Blocks for their `is_ready` hooks."""

    @abstractmethod
    def status(self) -> dict[str, Any]:
        """As `Runtime.status`. Blocks for the models' `is_ready` hooks."""

    @abstractmethod
    def profile(self, name: str, seconds: float) -> Profile:
        """Block while a model's stacks are sampled."""

    # Loading and unloading.

    @abstractmethod
    def discover(self, allow_empty: bool = False) -> Collection[str]:
        """The models that could be loaded now."""

    @abstractmethod
    def load(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        """Block until a model is loaded or reloaded, optionally from a JSON config and files."""

    @abstractmethod
    def unload(self, name: str, steps_too: bool = False) -> object:
        """Take a model out of service now."""

    @cached_property
    def _loops(self) -> EventLoops:
        from pb_runtime.loop.event_loops import EventLoops  # asyncio is slow to import

        return EventLoops(self._reactor)

    def _close_reactor(self) -> None:
        self._reactor.close()
        if "_loops" in self.__dict__:
            self._loops.close()

    def _abort_calls(self, error: Callable[[], InferenceError], streams_only: bool) -> None:
        for call in list(self._calls):
            if call.request.is_decoupled or not streams_only:
                call.abort(error())


class ParentsLock:
    """Takes a lock's place in a forked child, which must not reach what is its parent's."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __enter__(self) -> None:
        raise InferenceError(self._why, Code.UNAVAILABLE)

    def __exit__(self, *exception: object) -> None: ...
