"""What a `Runtime` and a `Connection` have in common: making calls."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from pb_runtime import log
from pb_runtime.arena.block import Array, Block
from pb_runtime.arguments import CallOptions, make_request
from pb_runtime.door import Door
from pb_runtime.errors import InferenceError
from pb_runtime.loop.threads import STOP_SECONDS, in_background
from pb_runtime.request import Request
from pb_runtime.results import AsyncStream, Result, Stream, let_log_catch_up, to_result
from pb_runtime.tensors import empty_on_device
from pb_runtime.wire.device_array import DeviceArray
from pb_runtime.wire.tensor import check_empty

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

AnyStream = TypeVar("AnyStream", Stream, AsyncStream)
Inputs = Mapping[str, Any]  # whatever NumPy can make an array of, or an array on a GPU


class Caller(ABC):
    """`infer`, `ainfer`, `stream` and `astream` take the same keywords:

    outputs: The names of the outputs to return; by default, all.
    version: The model's version; by default, the latest.
    request_id: A string that the model sees, and that comes back as `Result.id`.
    parameters: Booleans, numbers and strings by name, for the model.
    priority: The level in the model's queue; 1 goes first.
    timeout: Seconds for the whole call. Then it is cancelled, and raises DeadlineExceeded.
    sequence_id, sequence_start, sequence_end: The request's place in a sequence.
    """

    _engine: Door
    _make_request = staticmethod(make_request)

    def infer(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> Result:
        """Run one request and return its outputs, or raise InferenceError."""
        request, aliased = self._make_request(self._engine, model, inputs, options)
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
        request, aliased = self._make_request(self._engine, model, inputs, options)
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
        return self._open(Stream, *self._make_request(self._engine, model, inputs, options))

    def astream(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> AsyncStream:
        """As `stream`, for `async for`, with `aclose()`."""
        return self._open(AsyncStream, *self._make_request(self._engine, model, inputs, options))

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

        Leave it unchanged until the call has ended; after an error, such as a timeout, a model
        may still read it. If the model returns it, the result is a view of this same memory.
        With `device` it is on that GPU, and `cupy.from_dlpack` or `torch.from_dlpack` wraps it.
        """
        self._engine.require_open()
        shape, dtype = check_empty(shape, dtype)
        if device is not None:
            return empty_on_device(self._engine.arena, shape, dtype, operator.index(device))
        block = self._engine.arena.allocate(math.prod(shape) * dtype.itemsize)
        block.may_alias = True
        return block.view(dtype, shape)

    def status(self) -> dict[str, Any]:
        """The `models`, `arena`, `memory`, `connections`, `metrics` and `log`, as plain data."""
        return self._engine.status()

    @abstractmethod
    def close(self, timeout: float = STOP_SECONDS) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """On a thread, so that the loop's other tasks can finish their calls."""
        import asyncio

        await asyncio.shield(asyncio.wrap_future(in_background(self.close)))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} stays in its process; a model calls others with"
            " pb_utils.InferenceRequest, and another process with pb_runtime.connect"
        )

    def _open(self, kind: type[AnyStream], request: Request, aliased: list[Block]) -> AnyStream:
        engine, request.is_decoupled = self._engine, True
        try:
            return kind(self, engine, engine.start(request, request.timeout / 1e6 or None), aliased)
        except BaseException:  # after Ctrl-C, a stream that nobody reads would hold its instance
            engine.give_up(request)
            raise
