"""One call of execute(): its requests going in, and whatever it returns or raises coming out.

Whatever the model does, each request ends up answered, rescheduled, or in the
hands of a sender, and the host hears DONE exactly once.
"""

from __future__ import annotations

import weakref
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from pb_runtime.arena.segment import OFFSET_BITS, OFFSET_MASK
from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.wire import codec, doorbell
from pb_runtime.wire.structs import (
    RECEIVED_AT,
    RELEASE_ALL,
    RELEASE_FLAGS_AT,
    RELEASE_RESCHEDULE,
)
from pb_stub import failures, outgoing
from pb_stub.answer import Answer
from pb_stub.device_faults import leave_if_broken
from pb_stub.open_request import InstanceState, OpenRequest
from triton_python_backend_utils import InferenceRequest, InferenceResponse, Tensor

_SHORT_TEXT = 1000


class Execution:
    __slots__ = (
        "_answers",
        "_instance",
        "_link",
        "_requests",
        "_started",
        "_thread",
        "only_token",
        "open_requests",
    )

    def __init__(self, instance: InstanceState, message: bytes, handle: int) -> None:
        self._instance = instance
        self._link = link = instance.link
        self._requests: list[InferenceRequest] = []
        self._answers: list[Answer[OpenRequest]] = []
        self.open_requests: list[OpenRequest] = []
        memory, base = link.segments[handle >> OFFSET_BITS].memory, handle & OFFSET_MASK
        offset, end = 0, len(message)
        while offset < end:
            token, _, head, record = codec.read_request(message, offset)
            start = base + offset
            memory[start + RECEIVED_AT] = 1
            request = instance.lingering.get(token) if head.strings else None
            if request is None:
                request = OpenRequest(instance, token, head.is_decoupled, memory, start)
            else:  # rescheduled, and the model has kept its sender
                request.memory, request.start, request.release_flags = memory, start, 0
            inputs = []
            for entry in head.inputs:
                inputs.append(tensor := Tensor._read(record, entry, link.resolve))
                if entry.shared and tensor._wire is not None:
                    request.borrowed.append(weakref.ref(tensor))
                    if outgoing.note_owner(tensor._wire):
                        request.callers_own += (entry,)
            self.open_requests.append(request)
            self._requests.append(InferenceRequest._received(head, record, inputs, request))
            offset += head.size
        self.only_token = token if len(self._requests) == 1 else 0  # whose lines the model logs

    def take_requests(self) -> list[InferenceRequest]:
        """Hand the requests over: a reference kept here would turn every move into a copy."""
        requests, self._requests = self._requests, []
        self._started, self._thread = perf_counter_ns(), get_ident()
        return requests

    def parent_of_calls(self) -> OpenRequest | None:
        """The request that a BLS call is made for, as far as the stub can tell."""
        for request in self.open_requests:
            if not request.finished:
                return request
        return self.open_requests[0] if self.open_requests else None

    def waits_for_this_thread(self) -> bool:
        """Whether no request can be answered while the calling thread is blocked."""
        return (
            self._thread == get_ident()
            and not self._instance.lingering
            and not any(request.has_sender for request in self.open_requests)
        )

    def accept(self, returned: Any) -> None:
        """Take what execute() returned. Raises InferenceError if it is the wrong thing."""
        self._check_return(returned)
        for index, response in enumerate(returned or ()):
            request = self.open_requests[index]
            if (
                type(response) is InferenceResponse and request.release_flags == RELEASE_ALL
            ) or _is_due(request, response):
                self._answers.append(Answer(request, response, True))

    def _check_return(self, returned: Any) -> None:
        if self.open_requests[0].decoupled:
            if returned is not None:
                raise InferenceError(
                    f"Python model '{self._instance.name}' is using the decoupled mode and the"
                    " execute function must return None. Answer with get_response_sender()."
                )
        elif not isinstance(returned, list):
            if returned is not None or not all(map(_needs_no_response, self.open_requests)):
                raise InferenceError(
                    f"Expected a list in the execute return, found type '{type(returned)}'."
                    " Return one InferenceResponse for each request."
                )
        elif len(returned) != len(self.open_requests):
            raise InferenceError(
                "Number of InferenceResponse objects do not match the number of InferenceRequest"
                f" objects. execute() got {len(self.open_requests)} and returned {len(returned)}."
            )

    def fail(self, exception: BaseException) -> None:
        prefix = f"Failed to process the request(s) for model '{self._instance.name}', message: "
        error = failures.describe(exception, prefix)
        leave_if_broken(self._link, error)
        failures.log(self._link, error, self.only_token)
        self._answers = [Answer(request, error, True) for request in self.open_requests]
        for request in self.open_requests:
            request.release_flags = 0

    def finish(self) -> None:
        elapsed = perf_counter_ns() - self._started
        link, token = self._link, self.open_requests[0].token
        if len(self._answers) < len(self.open_requests):
            for request in self.open_requests:
                if request.release_flags == RELEASE_RESCHEDULE:
                    self._reschedule(request)
        self._place()
        with link.lock:
            records = self._claim()
            try:
                link.post(doorbell.DONE, b"".join(records), token, elapsed, self._answers)
            except InferenceError as error:
                self._post_singly(restate(error))
                link.post(doorbell.DONE, b"", token, elapsed, self._answers)
        for request in self.open_requests:
            if not request.finished:
                self._instance.lingering[request.token] = request
        self.open_requests = []

    def _reschedule(self, request: OpenRequest) -> None:
        if request.is_cancelled():
            error = InferenceError("the request was cancelled", Code.CANCELLED)
        elif not self._instance.may_reschedule:
            error = InferenceError(
                "rescheduling a request needs sequence_batching { iterative_sequence: true }",
                Code.INVALID_ARG,
            )
        else:
            request.memory[request.start + RELEASE_FLAGS_AT] = RELEASE_RESCHEDULE
            return
        self._answers.append(Answer(request, error, True))

    def _place(self) -> None:
        for answer in self._answers:
            answer.place()
            if answer.request.borrowed:
                answer.request.return_borrowed()

    def _claim(self) -> list[bytes]:
        """Encode the answers, and drop those whose requests a sender has finished meanwhile."""
        records = []
        for answer in self._answers.copy():
            if answer.request.finished:
                self._answers.remove(answer)
            else:
                answer.request.finished = True
                records.append(answer.encode())
        return records

    def _post_singly(self, refusal: InferenceError) -> None:
        """Together they fit neither the outbox nor the arena."""
        for answer in self._answers:
            try:
                self._link.post(doorbell.RESPONSES, answer.encode())
            except InferenceError:
                error = answer.error or refusal
                answer.fail(type(error)(error.message[:_SHORT_TEXT], error.code))
                self._link.post(doorbell.RESPONSES, answer.encode())


def _needs_no_response(request: OpenRequest) -> bool:
    return request.has_sender or request.release_flags == RELEASE_RESCHEDULE


def _is_due(request: OpenRequest, response: Any) -> bool:
    """Whether an unusual entry of the returned list is to be sent. Raises if it is wrong."""
    if response is None and _needs_no_response(request):
        return False
    if request.release_flags == RELEASE_RESCHEDULE:
        raise InferenceError(
            "Expected a None object in the execute function return list for reschduled request,"
            f" found type '{type(response)}'."
        )
    if not isinstance(response, InferenceResponse):
        raise InferenceError(
            "Expected an 'InferenceResponse' object in the execute function return list,"
            f" found type '{type(response)}'."
        )
    return True
