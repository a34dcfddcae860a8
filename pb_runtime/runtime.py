"""The embedding API."""

from __future__ import annotations

import atexit
import math
import operator
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from pb_runtime import log
from pb_runtime.arena.arena import SMALLEST_LIMIT
from pb_runtime.arena.block import Array, Block
from pb_runtime.arguments import CallOptions, make_request
from pb_runtime.engine import STOP_SECONDS, Engine
from pb_runtime.errors import Code, InferenceError
from pb_runtime.loop.threads import require_all
from pb_runtime.options import Options, check_model_options
from pb_runtime.profiling.report import Profile
from pb_runtime.repository.discovery import absolute
from pb_runtime.request import Request
from pb_runtime.results import AsyncStream, Result, Stream, let_log_catch_up, to_result
from pb_runtime.tensors import empty_on_device
from pb_runtime.wire.device_array import DeviceArray
from pb_runtime.wire.tensor import check_empty

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["Profile", "Result", "Runtime"]

# How long a load may wait for prompt log handlers to see what it has logged.
_LOG_SECONDS = 1.0

AnyStream = TypeVar("AnyStream", Stream, AsyncStream)
Inputs = Mapping[str, Any]  # whatever NumPy can make an array of, or an array on a GPU


class Runtime:
    """Runs models, each instance in a process of its own. Safe from any thread and event loop.

    Args:
        path: A model repository, one model's folder, a lone .py file, or a bucket's URL.
        arena_limit: The most bytes of shared memory to use. By default, half of what the
            machine or its cgroup allows.
        cpu_fallback: Run `KIND_GPU` instances on the CPU where there is no GPU.
        backend_directory: Where `NAME/model.py` serves the models with `backend: "NAME"`.
        strict: Fail a response whose outputs contradict the config, in place of a warning.
        in_process: Run the models on threads of this process, for a debugger or a profiler.
        memory_limit: The most bytes of memory for the models' processes. To keep it, idle models
            whose PB_MIN_INSTANCES is 0 are put to sleep.
        model_options: `PB_*` parameters, for each model whose config does not set them.
        model_config_name: Use a model's `configs/NAME.pbtxt`, where it has one, as its config.

    Returns once every model is ready, or raises an InferenceError that names the one that failed.

    `infer`, `ainfer`, `stream` and `astream` take the same keywords:

        outputs: The names of the outputs to return; by default, all.
        version: The model's version; by default, the latest.
        request_id: A string that the model sees, and that comes back as `Result.id`.
        parameters: Booleans, numbers and strings by name, for the model.
        priority: The level in the model's queue; 1 goes first.
        timeout: Seconds for the whole call. Then it is cancelled, and raises DeadlineExceeded.
        sequence_id, sequence_start, sequence_end: The request's place in a sequence.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        arena_limit: int | None = None,
        cpu_fallback: bool = False,
        backend_directory: str | os.PathLike[str] | None = None,
        strict: bool = False,
        in_process: bool = False,
        memory_limit: float | None = None,
        model_options: Mapping[str, str | float | bool] | None = None,
        model_config_name: str | None = None,
    ) -> None:
        if memory_limit is not None and not (
            isinstance(memory_limit, Real) and SMALLEST_LIMIT <= float(memory_limit) < math.inf
        ):
            problem = f"is a number of bytes, and at least {SMALLEST_LIMIT}"
            raise ValueError(f"memory_limit {problem}; got {memory_limit!r}")
        options = Options(
            memory_limit=None if memory_limit is None else int(memory_limit),
            model_options=check_model_options(model_options or {}),
            model_config_name=model_config_name or "",
            cpu_fallback=cpu_fallback,
            strict=strict,
            in_process=in_process,
            backend_directory=None if backend_directory is None else absolute(backend_directory),
        )
        self._engine = engine = Engine([path], arena_limit, self._adjust(options))
        # Whether it is dropped or the program ends, models are finalized.
        self._closer = weakref.finalize(self, _close_soon, engine)
        self._closer.atexit = False
        atexit.register(engine.close)
        try:
            require_all(engine.load_all(engine.discover()))
            log.catch_up(None, _LOG_SECONDS)
        except BaseException:
            self.close()
            raise

    def infer(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> Result:
        """Run one request and return its outputs, or raise InferenceError."""
        request, aliased = make_request(self._engine, model, inputs, options)
        try:
            call = self._engine.start(request, request.timeout / 1e6 or None)
            self._engine.wait(call)
            response = call.take()
        except InferenceError:
            raise
        except BaseException:
            self._engine.give_up(request)
            raise
        if log.busy_logs:
            let_log_catch_up(request)
        return to_result(response, request.request_id, aliased)

    async def ainfer(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> Result:
        """As `infer`. Cancelling the task cancels the request."""
        request, aliased = make_request(self._engine, model, inputs, options)
        call = self._engine.start(request, request.timeout / 1e6 or None)
        try:
            await self._engine.wait_async(call)
        except BaseException:
            call.close()
            raise
        return to_result(call.take(), request.request_id, aliased)

    def stream(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> Stream:
        """Send a request now, and iterate over its results.

        Leaving the loop, or `close()` on an iterator that you keep, cancels the request.
        """
        return self._open(Stream, *make_request(self._engine, model, inputs, options))

    def astream(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> AsyncStream:
        """As `stream`, for `async for`, with `aclose()`."""
        return self._open(AsyncStream, *make_request(self._engine, model, inputs, options))

    @overload
    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = ..., *, device: None = ...
    ) -> Array: ...

    @overload
    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = ..., *, device: int
    ) -> DeviceArray: ...

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = np.float64,
        *,
        device: int | None = None,
    ) -> Array | DeviceArray:
        """An uninitialised array in the arena, which reaches a model without a copy.

        Leave it unchanged until the call has ended; after a timeout or a cancel, the model may
        still read it. If the model returns it, the result is a view of this same memory.
        With `device` it is on that GPU, and `cupy.from_dlpack` or `torch.from_dlpack` wraps it.
        """
        self._engine.require_open()
        shape, dtype = check_empty(shape, dtype)
        if device is not None:
            return empty_on_device(self._engine.arena, shape, dtype, operator.index(device))
        block = self._engine.arena.allocate(math.prod(shape) * dtype.itemsize)
        block.may_alias = True
        return block.view(dtype, shape)

    def load(self, name: str) -> None:
        """Load a model from the path, or reload it without failing a request.

        If that fails, this raises, and the model that was loaded before goes on serving.
        """
        self._engine.require_open()
        try:
            self._engine.load(name)
        finally:
            log.catch_up(None, _LOG_SECONDS)

    def unload(self, name: str) -> None:
        """Refuse new requests for a model, let the others finish, and stop its processes."""
        self._engine.require_open()
        if not self._engine.snapshot(name):
            raise InferenceError(f"there is no model '{name}' to unload", Code.NOT_FOUND)
        wait(self._engine.unload(name))
        log.catch_up(None, _LOG_SECONDS)

    def status(self) -> dict[str, Any]:
        """The `models`, `arena`, `memory`, `metrics` and `log`, as data that `json` can write."""
        return self._engine.status()

    def profile(self, name: str, seconds: float = 10) -> Profile:
        """Block for `seconds`, from 0.1 to 300, while a model's Python stacks are sampled.

        It covers every instance, and each step of an ensemble. Requests must come from other
        threads meanwhile. Print the result for the hottest lines, or `save` its flame graph.
        """
        return self._engine.profile(name, seconds)

    def close(self, timeout: float = STOP_SECONDS) -> None:
        """Let calls finish, cancel streams, finalize the models and end their processes.

        Whatever still runs after `timeout` seconds is killed. Results stay valid.
        """
        self._closer.detach()
        _close(self._engine, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _adjust(self, options: Options) -> Options:
        """For the pytest plugin, which has options that are not public."""
        return options

    def _open(self, kind: type[AnyStream], request: Request, aliased: list[Block]) -> AnyStream:
        engine, request.is_decoupled = self._engine, True
        try:
            return kind(self, engine, engine.start(request, request.timeout / 1e6 or None), aliased)
        except BaseException:  # after Ctrl-C, a stream that nobody reads would hold its instance
            engine.give_up(request)
            raise


def _close(engine: Engine, timeout: float = STOP_SECONDS) -> None:
    engine.close(timeout)
    atexit.unregister(engine.close)


def _close_soon(engine: Engine) -> None:
    # A finalizer runs on any thread, perhaps one that `close` would wait for.
    threading.Thread(target=_close, args=(engine,), name="pb-close", daemon=True).start()
