"""One request in a stub, from its arrival to its last response.

Only the model's request and sender objects keep it once execute() has returned.
So if it is collected unfinished, nothing can ever answer, and it says so.
"""

from __future__ import annotations

import mmap
import weakref
from contextlib import suppress

from pb_runtime.errors import InferenceError
from pb_runtime.wire import doorbell
from pb_runtime.wire.structs import CANCELLED_AT, PAUSED_AT, RELEASE_ALL, RELEASE_RESCHEDULE
from pb_runtime.wire.tables import TensorEntry
from pb_runtime.wire.tensor import WireTensor
from pb_stub.answer import Answer
from pb_stub.link import Link
from pb_stub.pacing import Pacing
from triton_python_backend_utils import InferenceResponse, Tensor, TritonModelException


class InstanceState:
    """What the requests of one model instance share."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.pacing = Pacing(link)
        self.name = ""
        self.may_reschedule = False
        self.state_outputs: set[str] = set()  # which the host keeps for a sequence's next request
        # The requests that have outlived their execute(), by token.
        self.lingering = weakref.WeakValueDictionary[int, OpenRequest]()


class OpenRequest:
    __slots__ = (
        "__weakref__", "_flag_is_due", "_instance", "borrowed", "callers_own", "decoupled",
        "finished", "has_sender", "link", "memory", "past_pause", "release_flags", "start", "token",
    )  # fmt: skip

    def __init__(
        self, instance: InstanceState, token: int, decoupled: bool, memory: mmap.mmap, start: int
    ) -> None:
        self._instance = instance
        self.link = instance.link
        self.token = token
        self.decoupled = decoupled
        self.memory = memory
        self.start = start  # of its InferRequestShm
        self.release_flags = RELEASE_ALL
        self.finished = self.has_sender = self._flag_is_due = False
        self.past_pause = 0  # responses that it has sent since it was paused
        self.borrowed: list[weakref.ref[Tensor]] = []  # tensors that someone else holds too
        self.callers_own: tuple[TensorEntry, ...] = ()  # the inputs that are its caller's arrays
        if decoupled:
            instance.pacing.add(self)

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
        if self.decoupled:
            self._instance.pacing.before_send(self, self._instance.may_reschedule)
        answers = [Answer(self, response, last)]
        answers[0].place()
        if last:
            self.return_borrowed()
        try:
            self._post(answers, last)
        except InferenceError as error:
            answers[0].fail(error)
            self._post(answers, last)

    def pause_mark(self) -> int:
        return 0 if self.finished else self.memory[self.start + PAUSED_AT]

    def gets_back(self, output: WireTensor, handle: int) -> bool:
        for given in self.callers_own:
            span = given.span
            if given.handle == handle and span.start <= output.start <= span.stop - output.nbytes:
                return output.name not in self._instance.state_outputs
        return False

    def return_borrowed(self) -> None:
        """Once answered, the caller may reuse its arrays: what the model kept is copied now."""
        while self.borrowed:
            tensor = self.borrowed.pop()()
            if tensor is not None:
                tensor._keep()

    def _post(self, answers: list[Answer[OpenRequest]], last: bool) -> None:
        """The answer is in a list so that the link can let go of it, and so of its blocks."""
        record = answers[0].encode()
        with self.link.lock:
            if self.finished:
                raise _refused("Response sender has been closed.")
            self.link.post(doorbell.RESPONSES, record, 0, self.past_pause, answers)
            self.finished = last


def _refused(why: str) -> TritonModelException:
    return TritonModelException(f"Unable to send response. {why}")
