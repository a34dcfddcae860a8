"""The life of `pb-runtime serve`: load, listen, drain, and exit.

Once SIGTERM or SIGINT has come, the process is gone within the exit timeout,
whatever its clients and its models do.
"""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import ssl
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import uvloop

from pb_runtime.engine import Engine, Location
from pb_runtime.errors import InferenceError
from pb_runtime.options import Options
from pb_runtime.server.core import Core, in_thread, outcome
from pb_runtime.server.crowding import Crowd, raise_descriptor_limit
from pb_runtime.server.heap import keep_while_busy, trim_when_idle
from pb_runtime.server.http.exchange import Serve
from pb_runtime.server.http.routes import Routes
from pb_runtime.server.listeners import grpc_port, http_port
from pb_runtime.server.logs import Logs
from pb_runtime.server.metrics import MetricSettings, metrics_route
from pb_runtime.server.ports import Address, Port
from pb_runtime.server.refusals import log, text_of
from pb_runtime.server.settings import Settings
from pb_runtime.server.tracer import Tracer, TraceSettings

# Shares of the exit timeout: when requests have had their time, and when the models have.
_DRAINED, _CLOSED, _FLUSHED = 0.7, 0.8, 0.85
_GONE = 0.95
_LEAST_SECONDS = 1.0  # even a timeout of 0 leaves the time to kill the stubs and remove files


@dataclass(frozen=True)
class Launch:
    roots: Sequence[Location]
    models: Sequence[str] | None  # to load at the start; None for all of them
    poll_seconds: float | None
    arena_limit: int | None
    options: Options
    settings: Settings
    http: Address | None
    grpc: Address | None
    metrics: Address | None
    listen: Path | None  # the socket for connected processes
    listen_users: Sequence[str]
    http_tls: ssl.SSLContext | None
    grpc_tls: ssl.SSLContext | None
    metric_settings: MetricSettings
    trace_settings: TraceSettings
    exit_on_error: bool
    exit_seconds: float


def serve(launch: Launch, logs: Logs) -> int:
    """Returns the exit status."""
    keep_while_busy()
    raise_descriptor_limit()
    engine = Engine(launch.roots, launch.arena_limit, launch.options)
    core = Core(engine, launch.settings, logs=logs, tracer=Tracer(launch.trace_settings))
    return uvloop.run(_Process(engine, core, launch).run())


class _Process:
    def __init__(self, engine: Engine, core: Core, launch: Launch) -> None:
        self._engine = engine
        self._core = core
        self._launch = launch
        self._listening: list[Port] = []
        self._crowd = Crowd(engine.arena, core.dropped_connections)
        self._signalled_at = 0.0
        self._poller = engine.poller(launch.poll_seconds) if launch.poll_seconds else None

    async def run(self) -> int:
        stopping = self._core.stopping
        self._catch_signals()
        signalled = asyncio.create_task(stopping.wait())
        serving = asyncio.create_task(self._serve())
        try:
            await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
            if not serving.cancel():
                serving.result()
        except InferenceError as error:
            log.error("%s", text_of(error))
            return 1
        finally:
            stopping.set()
            await self._stop()
        return 0

    def _catch_signals(self) -> None:
        """Not through the loop: the time runs from the signal, even if the loop is held up."""
        loop = asyncio.get_running_loop()
        deadlines: SimpleQueue[float] = SimpleQueue()  # unlike an Event, it is safe in a handler
        seconds = max(self._launch.exit_seconds, _LEAST_SECONDS) * _GONE

        def on_signal(*_: object) -> None:
            if not self._signalled_at:
                self._signalled_at = time.monotonic()
                deadlines.put(self._signalled_at + seconds)
                if not loop.is_closed():
                    loop.call_soon_threadsafe(self._core.stopping.set)

        def exit_at_deadline() -> None:
            time.sleep(max(deadlines.get() - time.monotonic(), 0))
            os._exit(0)  # without a word, since the log may be what is stuck; stubs follow us

        threading.Thread(target=exit_at_deadline, name="pb-exit", daemon=True).start()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, on_signal)

    async def _serve(self) -> None:
        ports, path = self._bind(), self._launch.listen
        listener = path and self._engine.listener(path, self._launch.listen_users)
        await self._load()
        if listener:
            listener.start()
            log.info("Other processes can connect at %s", path)
        if self._poller:
            self._poller.start()
        for name, port in ports.items():
            port.start()
            self._listening.append(port)
            log.info("Started %s at %s", name, port.where)
        gc.freeze()  # or each full collection walks every module, in the middle of some request
        gc.set_threshold(10_000)  # a few dozen open requests pass the usual one, and are no garbage
        await asyncio.gather(trim_when_idle(), self._crowd.drop_stalled())

    def _bind(self) -> dict[str, Port]:
        core, launch, crowd = self._core, self._launch, self._crowd
        ports: dict[str, Port] = {}
        if launch.grpc:
            ports["GRPCInferenceService"] = grpc_port(core, launch.grpc, crowd, launch.grpc_tls)
        if launch.http:
            serve: Serve = Routes(core).serve
            ports["HTTPService"] = http_port(core, serve, launch.http, crowd, launch.http_tls)
        if launch.metrics:
            serve = metrics_route(core, launch.metric_settings)
            ports["Metrics Service"] = http_port(core, serve, launch.metrics, crowd)
        return ports

    async def _load(self) -> None:
        found = list(await in_thread(partial(self._engine.discover, allow_empty=True)))
        if not found:
            log.warning("there is no model in %s", ", ".join(map(str, self._launch.roots)))
        names = found if self._launch.models is None else self._launch.models
        for load in self._engine.load_all(names):
            try:
                await outcome(load)
            except InferenceError as error:  # which the catalog has logged
                if self._launch.exit_on_error:
                    raise InferenceError(f"exiting, since '{error.model}' failed to load") from None

    async def _stop(self) -> None:
        started, seconds = self._signalled_at or time.monotonic(), self._launch.exit_seconds

        def until(share: float) -> float:
            return max(started + seconds * share - time.monotonic(), 0)

        log.info("stopping; open requests have %.3g s to finish", seconds * _DRAINED)
        drained = asyncio.gather(*(each.stop(until(_FLUSHED)) for each in self._listening))
        if self._poller:
            await in_thread(self._poller.stop)
        await asyncio.wait([drained], timeout=until(_DRAINED))
        # This fails what is still open, which the ports are still there to report.
        await in_thread(partial(self._engine.close, until(_CLOSED)))
        await asyncio.wait([drained], timeout=until(1))
        if self._core.tracer is not None:
            await in_thread(partial(self._core.tracer.close, time.monotonic() + until(_GONE)))
