"""One request in a stub, from its arrival to its last response.

Only the model's request and sender objects keep an exchange once execute() has
returned. So if it is collected unfinished, nothing can ever answer, and it says so.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Collection
from contextlib import suppress

from pb_runtime.arena.block import Block
from pb_runtime.errors import InferenceError
from pb_runtime.wire import codec, doorbell
from pb_runtime.wire import tensor as wire
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import CANCELLED_AT, PAUSED_AT, RELEASE_ALL, RELEASE_RESCHEDULE
from pb_stub import outgoing
from pb_stub.link import Link
from triton_python_backend_utils import InferenceResponse, Tensor, TritonModelException


class OpenRequest:
    __slots__ = (
        "__weakref__",
        "_flag_is_due",
        "_state_outputs",
        "borrowed",
        "callers_own",
        "decoupled",
        "finished",
        "has_sender",
        "link",
        "memory",
        "release_flags",
        "start",
        "token",
    )

    def __init__(
        self,
        link: Link,
        token: int,
        decoupled: bool,
        memory: mmap.mmap,
        start: int,
        state_outputs: Collection[str],
    ) -> None:
        self._state_outputs = state_outputs
        self.link = link
        self.token = token
        self.decoupled = decoupled
        self.memory = memory
        self.start = start  # of its InferRequestShm
        self.release_flags = RELEASE_ALL
        self.finished = self.has_sender = self._flag_is_due = False
        self.borrowed: list[weakref.ref[Tensor]] = []  # tensors that someone else holds too
        # The handle, start and end of each input that is its caller's own array.
        self.callers_own: tuple[tuple[int, int, int], ...] = ()

    def __del__(self) -> None:
        if not self.finished and self.release_flags != RELEASE_RESCHEDULE:
            with suppress(OSError):  # in a forked child
                self.link.ring(doorbell.DROPPED, self.token)

    def is_cancelled(self) -> bool:
        # Once it has finished, its struct belongs to some other request.
        return self.memory[self.start + CANCELLED_AT] != 0 and not self.finished

    def send(self, response: InferenceResponse | None, last: bool) -> None:
        if not self.decoupled:
            # Its one response ends the request, with the flag or ahead of it.
            if response is None and self._flag_is_due:
                self._flag_is_due = False
                return
            if response is None and not self.finished:
                raise _refused(
                    "Non-decoupled model cannot send complete final before sending a response."
                )
            self._flag_is_due, last = not (last or self.finished), True
        if self._is_paused():
            self.link.wait(lambda: not self._is_paused())
        pins: list[Response] = []
        try:
            self._post(self._pack(response, last, pins), last, pins)
        except InferenceError as error:
            # The response is lost, so the reader hears why in its place.
            lost = Response([], last, error, token=self.token)
            self._post(codec.encode_response(lost, outgoing.never_shared), last, pins)

    def stage(
        self, response: InferenceResponse, last: bool, unplaced: outgoing.Unplaced
    ) -> Response:
        """The response for the wire. Tensors that still need a block are added to `unplaced`."""
        staged = outgoing.stage_response(self.link, response, self.token, last, unplaced)
        for tensor in staged.outputs:
            block = tensor.data
            # A caller may change its array once its call has ended, so nobody else can have it.
            if type(block) is Block and block.may_alias and not self._gets_back(tensor, block):
                outgoing.copy_later(tensor, unplaced)
        return staged

    def return_borrowed(self) -> None:
        """Once answered, the caller may reuse its arrays: what the model kept is copied now."""
        while self.borrowed:
            tensor = self.borrowed.pop()()
            if tensor is not None:
                tensor._keep()

    def _gets_back(self, output: wire.WireTensor, block: Block) -> bool:
        """Whether `output` is part of an input of this request, and goes only to its caller."""
        return output.name not in self._state_outputs and any(
            handle == block.handle and start <= output.start <= end - output.nbytes
            for handle, start, end in self.callers_own
        )

    def _pack(self, response: InferenceResponse | None, last: bool, pins: list[Response]) -> bytes:
        """Encode a response, and add to `pins` what holds its blocks."""
        record = None
        if response is None:
            pins.append(Response([], empty=True, token=self.token))
        elif (record := outgoing.encode_small(response, self.token, last)) is None:
            unplaced: outgoing.Unplaced = []
            pins.append(self.stage(response, last, unplaced))
            outgoing.place(self.link, unplaced)
        if last:
            self.return_borrowed()
        return record or codec.encode_response(pins[0], outgoing.never_shared)

    def _post(self, record: bytes, last: bool, pins: list[Response]) -> None:
        with self.link.lock:
            if self.finished:
                raise _refused("Response sender has been closed.")
            self.link.post_locked(doorbell.RESPONSES, record, 0, 0, pins)
            self.finished = last

    def _is_paused(self) -> bool:
        return self.memory[self.start + PAUSED_AT] != 0 and not self.finished


def _refused(why: str) -> TritonModelException:
    return TritonModelException(f"Unable to send response. {why}")
