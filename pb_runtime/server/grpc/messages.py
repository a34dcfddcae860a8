"""Requests, read field by field as their bytes come.

Protobuf would copy a tensor three times. So a ModelInferRequest's raw contents go from the socket's
chunks into the arena, and only its other fields are parsed. Those repeat, and go through a cache.
"""

from __future__ import annotations

from google.protobuf.message import DecodeError

from pb_runtime.request import Request
from pb_runtime.server.core import Core
from pb_runtime.server.grpc import fields
from pb_runtime.server.grpc.inbox import Message
from pb_runtime.server.grpc.plans import malformed, plan_of
from pb_runtime.server.inference import fetch, make_request
from pb_runtime.server.plan import RequestPlan
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import MANY, pause
from pb_runtime.server.uploads import receive
from pb_runtime.wire.tensor import INLINE_LIMIT, WireTensor

_ID = 3 << 3 | fields.SIZED
_RAW_INPUT = 7 << 3 | fields.SIZED
_MOST_FIELDS = 100_000


class InferReader:
    """If `read` fails, `request_id` still says which request did, provided that it had come."""

    __slots__ = ("request_id",)

    def __init__(self) -> None:
        self.request_id = ""

    async def read(self, core: Core, message: Message) -> tuple[RequestPlan, Request]:
        try:
            head, raws = await self._split(core, message)
        except (DecodeError, UnicodeDecodeError) as error:
            raise malformed(error) from None
        plan, model, version = await plan_of(head, tuple([raw.nbytes for raw in raws]))
        tensors: list[WireTensor] = []
        raws.reverse()
        for spec in plan.inputs:
            if len(tensors) > MANY:
                await pause()
            if spec.data is None and spec.place is None:
                tensors.append(tensor := raws.pop())
                tensor.name, tensor.dtype, tensor.shape = spec.name, spec.dtype, spec.shape
            else:
                tensors.append(await fetch(core, spec))
        request = await make_request(plan, model, version, tensors)
        request.request_id = self.request_id
        return plan, request

    async def _split(self, core: Core, message: Message) -> tuple[memoryview, list[WireTensor]]:
        """The fields that are to be parsed, and the raw contents as tensors with no layout yet."""
        head = bytearray()
        raws: list[WireTensor] = []
        depth = 0  # of groups, which only some later schema would have
        is_all_at_hand = message.is_all_at_hand()
        for count in range(1, _MOST_FIELDS + 2):
            if not is_all_at_hand:
                await message.extend(2 * fields.LONGEST_VARINT)
            data, at = message.data, message.at
            if at == len(data):
                return memoryview(head), raws
            tag, size, start = data[at], data[at + 1] if at + 1 < len(data) else 0x80, at + 2
            if tag & 0x87 == fields.SIZED and size < 0x80:
                end = start + size
            else:
                tag, start, end = fields.field_at(data, at)
                size = end - start
                depth += (tag & 7 == fields.GROUP) - (tag & 7 == fields.GROUP_END)
            if tag == _RAW_INPUT and not depth:
                if size <= INLINE_LIMIT and end <= len(data):
                    raws.append(WireTensor("", "", (), size, data[start:end]))
                    message.at = end
                else:
                    message.at = start
                    message.require(size)
                    raws.append(await receive(core.engine.arena, message, size))
            elif tag == _ID and not depth:
                message.at = start
                await message.append_to(text := bytearray(), size)
                self.request_id = text.decode()
            elif end <= len(data):
                head += data[at:end]
                message.at = end
            else:
                await message.append_to(head, end - at)
            if count > MANY:
                await pause()
        raise invalid(f"the request has more than {_MOST_FIELDS} inputs, outputs and parameters")
