"""What a caller gets back: one result, or a stream of them."""

from __future__ import annotations

import json
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pb_runtime import log
from pb_runtime.arena.block import Array, Block
from pb_runtime.calls import Call
from pb_runtime.door import Door
from pb_runtime.errors import restate
from pb_runtime.request import Request
from pb_runtime.wire import device
from pb_runtime.wire.codec import Response
from pb_runtime.wire.device_array import DeviceArray

_LOG_SECONDS = 0.2


class Result(Mapping[str, Array]):
    """A model's outputs by name. Each is a writable array that stays valid while it is referenced.

    One on a GPU has `shape` and `dtype`, and `cupy.from_dlpack` or `torch.from_dlpack` wraps it.
    `pb_runtime.to_numpy` copies it to the CPU.

    Attributes:
        id: The request's `request_id`.
        parameters: The response's parameters.
    """

    __slots__ = ("_arrays", "id", "parameters")

    def __init__(self, arrays: dict[str, Array], id: str, parameters: dict[str, Any]) -> None:
        self._arrays = arrays
        self.id = id
        self.parameters = parameters

    def __getitem__(self, name: str) -> Array:
        try:
            return self._arrays[name]
        except KeyError:
            raise KeyError(f"no output {name!r}; the result has {list(self._arrays)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Result({self._arrays!r})"


def let_log_catch_up(request: Request) -> None:
    """A blocking call returns after its model's log lines, unless that would take long."""
    if not request.cancelled:
        left = request.timeout / 1e6 - (time.monotonic_ns() - request.received_ns) / 1e9
        log.catch_up(
            request.model_name, min(left, _LOG_SECONDS) if request.timeout else _LOG_SECONDS
        )


def to_result(response: Response, request_id: str, aliased: Collection[Block]) -> Result:
    """A view of each block that nobody else holds, or that is the caller's own; else a copy."""
    if response.error is not None:
        raise restate(response.error)
    arrays: dict[str, Any] = {}
    for tensor in response.outputs:
        if isinstance(tensor.data, bytes):
            arrays[tensor.name] = tensor.to_array()
            continue
        is_own = tensor.data in aliased
        copy = not (is_own or (tensor.is_sole_holder() and not tensor.shared))
        if not (is_own or copy):
            tensor.data.may_alias = False  # whoever made it with `empty` has let go of it
        if tensor.slab() is None:
            arrays[tensor.name] = tensor.to_array(copy)
        else:
            arrays[tensor.name] = DeviceArray(device.view(tensor, copy))
        tensor.data = b""  # a later output may have the same block, and then needs no copy
    return Result(
        arrays, request_id, json.loads(response.parameters) if response.parameters else {}
    )


class _Stream:
    """Cancels its request when it is closed or dropped before the end."""

    _ended = True  # until it has a call, which Ctrl-C may keep it from getting

    def __init__(self, owner: object, engine: Door, call: Call, aliased: Collection[Block]) -> None:
        self._owner = owner  # a runtime stays open while it has a stream
        self._engine = engine
        self._call = call
        self._aliased = aliased
        self._ended = False

    def __del__(self) -> None:
        if not self._ended:
            self._call.close_soon()

    def _close(self) -> None:
        if not self._ended:
            self._call.close()
            self._ended = True

    def _after_last(self) -> None: ...

    def _take(self) -> Result | None:
        response = self._call.take()
        self._ended |= response.last
        if response.last:
            self._after_last()
        if response.empty:
            return None
        return to_result(response, self._call.request.request_id, self._aliased)


class Stream(_Stream):
    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Result:
        try:
            while not self._ended:
                if not self._call.ready:
                    self._engine.wait(self._call)
                if (result := self._take()) is not None:
                    return result
        except BaseException:
            self._close()
            raise
        raise StopIteration

    def close(self) -> None:
        self._close()

    def _after_last(self) -> None:
        let_log_catch_up(self._call.request)


class AsyncStream(_Stream):
    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Result:
        try:
            while not self._ended:
                if not self._call.ready:
                    await self._engine.wait_async(self._call)
                if (result := self._take()) is not None:
                    return result
        except BaseException:
            self._close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._close()
