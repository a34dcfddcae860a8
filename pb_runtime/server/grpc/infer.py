"""ModelInfer and ModelStreamInfer.

On a stream, models that answer once do so in the order of their requests. A
decoupled model's responses go out as they come.
"""

from __future__ import annotations

import asyncio
from typing import Any

from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.server.core import Core
from pb_runtime.server.grpc import messages
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.grpc.transport import Rpc
from pb_runtime.server.inference import Inference, add_trace_context, forwarded
from pb_runtime.server.refusals import expected, text_of

# Beyond this many open requests, a stream is not read until one of them ends.
_MOST_OPEN = 10_000


async def infer(core: Core, rpc: Rpc) -> bytes:
    inference = await _start(core, messages.split(rpc.message or b""), rpc.headers, False)
    rpc.message = None  # its tensors are in the arena now
    try:
        await core.engine.wait_async(inference.call)
    except BaseException:
        inference.call.close()
        raise
    response = await inference.take()
    if response.error is not None:
        raise restate(response.error)
    return messages.encode(inference, response)


async def _start(
    core: Core, parts: messages.Parts, headers: dict[str, Any], streamed: bool
) -> Inference:
    plan, request = await messages.decode(core, parts)
    request.is_decoupled = streamed
    if "traceparent" in headers:
        add_trace_context(request, headers["traceparent"], headers.get("tracestate", ""))
    if pattern := core.settings.grpc.forward:
        texts = ((name, value.encode()) for name, value in headers.items() if type(value) is str)
        request.parameters = forwarded(plan, pattern, texts)
    return Inference(core, plan, request, "ModelInfer RPC")


async def stream_infer(core: Core, rpc: Rpc) -> None:
    await _CallStream(core, rpc).run()


class _CallStream:
    def __init__(self, core: Core, rpc: Rpc) -> None:
        self._core = core
        self._rpc = rpc
        self._open: dict[asyncio.Task[None], Inference | None] = {}
        self._room = asyncio.Semaphore(_MOST_OPEN)
        self._writing = asyncio.Lock()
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
            for task, inference in self._open.items():
                task.cancel()
                if inference is not None:
                    inference.call.close()

    async def _until(self, *events: asyncio.Future[Any]) -> None:
        await asyncio.wait([self._broken, *events], return_when=asyncio.FIRST_COMPLETED)

    async def _read(self) -> None:
        while await self._room.acquire():
            message = await self._rpc.read()
            if message is None:
                return
            await self._accept(message)
            del message  # or an idle stream would keep its last request

    async def _accept(self, message: bytes) -> None:
        request_id, inference, before = "", None, self._last_in_order
        try:
            parts = messages.split(message)
            request_id = parts[0]
            inference = await _start(self._core, parts, self._rpc.headers, True)
        except Exception as error:
            job = self._refuse(restate(expected(error)), request_id, before)
        else:
            job = self._answer(inference, None if inference.request.is_decoupled else before)
        task = asyncio.create_task(job)
        if inference is None or not inference.request.is_decoupled:
            self._last_in_order = task
        self._open[task] = inference
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._open[task]
        self._room.release()
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._break(expected(error))

    def _break(self, error: InferenceError) -> None:
        if not self._broken.done():
            self._broken.set_result(error)

    async def _answer(self, inference: Inference, before: asyncio.Task[None] | None) -> None:
        if before is not None:
            await before
        while True:
            await self._core.engine.wait_async(inference.call)
            response = await inference.take()
            if response.error is not None:
                await self._write_error(response.error, inference.request.request_id, response.last)
            elif not response.empty or inference.plan.empty_final_response:
                try:
                    await self._write(messages.encode(inference, response, streamed=True))
                except InferenceError as error:  # an output could not be copied from its GPU
                    await self._write_error(error, inference.request.request_id, response.last)
            if response.last:
                return

    async def _refuse(
        self, error: InferenceError, request_id: str, before: asyncio.Task[None] | None
    ) -> None:
        if before is not None:
            await before
        await self._write_error(error, request_id, True)

    async def _write_error(self, error: InferenceError, request_id: str, last: bool) -> None:
        if self._rpc.headers.get("triton_grpc_error") == "true":
            return self._break(error)
        text = text_of(error).encode(errors="replace").decode()
        # Clients tell an error from a response by its message not being empty.
        message = service_pb2.ModelStreamInferResponse(error_message=text or str(error.code))
        message.infer_response.id = request_id
        message.infer_response.parameters["triton_final_response"].bool_param = last
        await self._write(message.SerializeToString())

    async def _write(self, message: bytes) -> None:
        async with self._writing:
            if not self._broken.done() and not await self._rpc.write(message):
                self._break(InferenceError("the client has gone", Code.CANCELLED))
