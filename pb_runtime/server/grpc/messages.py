"""Requests, read field by field as their bytes come.

Protobuf would copy a tensor three times. So a ModelInferRequest's raw contents go from the socket's
chunks into the arena, and only its other fields are parsed. Those repeat, and go through a cache.
Once little of a message is left, which for most is at once, protobuf splits the rest.
"""

from __future__ import annotations

from time import monotonic_ns

from google.protobuf.message import DecodeError

from pb_runtime.request import Request
from pb_runtime.server.core import Core
from pb_runtime.server.grpc import fields
from pb_runtime.server.grpc.inbox import Message
from pb_runtime.server.grpc.plans import malformed, plan_of
from pb_runtime.server.grpc.schema import Varying
from pb_runtime.server.inference import at_hand, check_all_strings, fetch, make_request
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

    __slots__ = ("began_ns", "request_id")

    def __init__(self) -> None:
        self.request_id = ""
        self.began_ns = monotonic_ns()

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
                tensors.append(at_hand(spec) or await fetch(core, spec))
        if plan.has_strings:
            await check_all_strings(tensors)
        return plan, make_request(plan, model, version, tensors, self.request_id)

    async def _split(self, core: Core, message: Message) -> tuple[bytearray, list[WireTensor]]:
        """The fields that are to be parsed, and the raw contents as tensors with no layout yet."""
        head = bytearray()
        raws: list[WireTensor] = []
        count = depth = 0  # of fields; of groups, which only some later schema would have
        while depth or (tail := message.short_tail(INLINE_LIMIT)) is None:
            if (count := count + 1) > MANY:
                await pause()
            await message.extend(2 * fields.LONGEST_VARINT)
            if message.at == len(message.data):
                return head, raws
            if count > _MOST_FIELDS:
                problem = f"more than {_MOST_FIELDS} inputs, outputs and parameters"
                raise invalid(f"the request has {problem}")
            tag, start, end = fields.field_at(message.data, message.at)
            depth += (tag & 7 == fields.GROUP) - (tag & 7 == fields.GROUP_END)
            if tag == _RAW_INPUT and not depth:
                message.at = start
                message.require(end - start)
                raws.append(await receive(core.engine.arena, message, end - start))
            elif tag == _ID and not depth:
                message.at = start
                await message.append_to(text := bytearray(), end - start)
                self.request_id = text.decode()
            else:
                await message.append_to(head, end - message.at)
        # Protobuf keeps the fields that a schema lacks as they are, and writes them out again.
        varying = Varying.FromString(tail)
        self.request_id = varying.id or self.request_id
        for raw in varying.raw_input_contents:
            raws.append(WireTensor("", "", (), len(raw), raw))
        varying.ClearField("id")
        varying.ClearField("raw_input_contents")
        head += varying.SerializeToString()
        return head, raws
