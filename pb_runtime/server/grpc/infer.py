"""ModelInfer and ModelStreamInfer.

On a stream, models that answer once do so in the order of their requests. A
decoupled model's responses go out as they come.
"""

from __future__ import annotations

import asyncio
import itertools
from typing import Any

from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.request import Request
from pb_runtime.server.core import Core
from pb_runtime.server.grpc.inbox import Message
from pb_runtime.server.grpc.messages import InferReader
from pb_runtime.server.grpc.responses import encode, encode_error
from pb_runtime.server.grpc.rpc import Rpc
from pb_runtime.server.inference import Inference, forwarded
from pb_runtime.server.plan import RequestPlan
from pb_runtime.server.refusals import OverLimit, expected
from pb_runtime.server.traced import trace_request

_READ_IN_A_TURN = 64  # requests of one stream
# Beyond this many open requests, a stream is not read until one of them ends.
_MOST_OPEN = 10_000


async def infer(core: Core, rpc: Rpc) -> None:
    if rpc.is_short_of_room():
        await rpc.wait_for_room()
    message, reader = await rpc.read_one(), InferReader()
    inference = _start(core, rpc, reader, *await reader.read(core, message), False)
    del message
    try:
        await core.engine.wait_async(inference.call)
        response = await inference.take()
        if response.error is not None:
            raise restate(response.error)
        await rpc.send(encode(inference, response))
    finally:
        _finish(rpc, inference)


def _start(
    core: Core, rpc: Rpc, reader: InferReader, plan: RequestPlan, request: Request, streamed: bool
) -> Inference:
    request.is_decoupled = streamed
    if pattern := core.settings.grpc.forward:
        request.parameters = forwarded(plan, pattern, rpc.metadata())
    traced = trace_request(core.tracer, request, "GRPC", rpc.headers, reader.began_ns)
    try:
        inference = Inference(core, plan, request, "ModelInfer RPC", traced)
    except InferenceError as error:
        if traced is not None:
            traced.reply(error)
            traced.end()
        raise
    rpc.link.count_inference(1, plan.input_bytes)
    return inference


def _finish(rpc: Rpc, inference: Inference) -> None:
    rpc.link.count_inference(-1, inference.plan.input_bytes)
    if inference.call.ready or not inference.request.done:
        inference.call.close()
    if inference.traced is not None:
        if inference.request.cancelled:
            inference.traced.reply(inference.request.cancellation())
        inference.traced.end()


async def stream_infer(core: Core, rpc: Rpc) -> None:
    await _CallStream(core, rpc).run()


class _CallStream:
    def __init__(self, core: Core, rpc: Rpc) -> None:
        self._core = core
        self._rpc = rpc
        self._open: dict[asyncio.Task[None], Inference | None] = {}
        self._room = asyncio.Semaphore(_MOST_OPEN)
        self._last_in_order: asyncio.Task[None] | None = None
        # Its result is the error that ends the stream at once.
        self._broken: asyncio.Future[InferenceError] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        reading = asyncio.create_task(self._read())
        stopping = asyncio.create_task(self._core.stopping.wait())
        try:
            await self._until(reading, stopping)
            was_cut = reading.cancel()
            while self._open and not self._broken.done():
                await self._until(next(iter(self._open)))
            if self._broken.done():
                raise restate(self._broken.result())
            if was_cut:
                raise InferenceError("the server is shutting down", Code.UNAVAILABLE)
            reading.result()
        finally:
            reading.cancel()
            stopping.cancel()
            for task in self._open:
                task.cancel()
            # A task keeps its error, whose frames lead back here, and that cycle would pin blocks.
            del reading
            self._last_in_order = None

    async def _until(self, *events: asyncio.Future[Any]) -> None:
        await asyncio.wait([self._broken, *events], return_when=asyncio.FIRST_COMPLETED)

    async def _read(self) -> None:
        rpc = self._rpc
        for count in itertools.count(1):
            await self._room.acquire()
            if not count % _READ_IN_A_TURN:
                await asyncio.sleep(0)
            if rpc.is_short_of_room():
                await rpc.wait_for_room()
            if (message := await rpc.read()) is None:
                return
            await self._accept(message)
            del message  # or an idle stream would keep its last request

    async def _accept(self, message: Message) -> None:
        core, reader, before = self._core, InferReader(), self._last_in_order
        inference = refusal = None
        try:
            inference = _start(core, self._rpc, reader, *await reader.read(core, message), True)
        except Exception as error:
            refusal = restate(expected(error))
        if inference is not None:
            inference.call.share_window(self._rpc.link.backlog)
            job = self._answer(inference, None if inference.request.is_decoupled else before)
        else:
            assert refusal is not None
            await message.skip()
            job = self._write_error(refusal, reader.request_id, True, before)
        task = asyncio.create_task(job)
        if inference is None or not inference.request.is_decoupled:
            self._last_in_order = task
        self._open[task] = inference
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        if (inference := self._open.pop(task)) is not None:
            _finish(self._rpc, inference)
        self._room.release()
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._break(restate(expected(error)))

    def _break(self, error: InferenceError) -> None:
        if not self._broken.done():
            self._broken.set_result(error)
            for task in self._open:  # now, or the next response would come before the status
                task.cancel()

    async def _answer(self, inference: Inference, before: asyncio.Task[None] | None) -> None:
        """A response is taken as soon as it is there, so that it counts as unsent."""
        request_id = inference.request.request_id
        while True:
            await self._core.engine.wait_async(inference.call)
            response = await inference.take()
            error = response.error
            if error is None and (not response.empty or inference.plan.empty_final_response):
                try:
                    await self._rpc.stream(encode(inference, response, streamed=True), before)
                except OverLimit:
                    raise
                except InferenceError as failure:  # an output could not be copied from its GPU
                    error = restate(failure)
            if error is not None:
                await self._write_error(error, request_id, response.last, before)
            if response.last:
                return await before if before is not None else None

    async def _write_error(
        self, error: InferenceError, request_id: str, last: bool, before: asyncio.Task[None] | None
    ) -> None:
        if self._rpc.headers.get(b"triton_grpc_error") != b"true":
            self._core.count_refusal(error)
            return await self._rpc.stream(encode_error(error, request_id, last), before)
        if before is not None:
            await before
        self._break(error)
