"""The one way in which a model's response becomes a ResponseShm record.

    Answer(...)   takes the small arrays' bytes at once, and stages the other tensors
    place()       gives a block to each staged tensor that needs one
    encode()      builds the record

Between the first two steps the stub drops its own references to the model's objects, so that
`place` can see which arrays the model has kept. An answer holds the blocks that its record names,
so it must live until the record has been sent.
"""

from __future__ import annotations

from typing import Any, Generic, Protocol, TypeVar

from pb_runtime.errors import CODES, InferenceError, restate
from pb_runtime.wire import codec
from pb_runtime.wire.dtypes import PLAIN
from pb_runtime.wire.tensor import INLINE_LIMIT, MAX_RANK, WireTensor
from pb_stub import outgoing
from pb_stub.device_faults import leave_if_broken
from pb_stub.link import Link
from triton_python_backend_utils import InferenceResponse, Tensor, TritonError


class Recipient(Protocol):
    """The request that is answered."""

    link: Link
    token: int

    def gets_back(self, output: WireTensor, handle: int) -> bool:
        """Whether `output`, which lies in a caller's own array, goes only to that caller."""


AnyRecipient = TypeVar("AnyRecipient", bound=Recipient)


class Answer(Generic[AnyRecipient]):
    __slots__ = (
        "_data", "_described", "_is_empty", "_last", "_parameters", "_staged", "_unplaced",
        "error", "request",
    )  # fmt: skip

    def __init__(
        self, request: AnyRecipient, given: InferenceResponse | InferenceError | None, last: bool
    ) -> None:
        """With None, it is the FINAL flag alone."""
        self.request = request
        self.error: InferenceError | None = None
        self._last, self._is_empty, self._parameters = last, given is None, ""
        # For each output, its entry in the record's table and the bytes that travel inside.
        self._described: list[tuple[Any, ...]] = []
        self._data: list[bytes] = []
        self._staged: list[tuple[int, WireTensor]] = []  # with their places in those two lists
        self._unplaced: outgoing.Unplaced = []
        if not isinstance(given, InferenceResponse):
            self.error = given
            return
        self._parameters = given._parameters
        if given._error is not None:
            self.error = _to_error(given._error)
            leave_if_broken(request.link, self.error)
            return
        try:
            for tensor in given._outputs:
                array = tensor._array
                if (
                    array is not None
                    and (dtype := PLAIN.get(array.dtype))
                    and array.nbytes <= INLINE_LIMIT
                    and array.ndim <= MAX_RANK
                ):
                    self._described.append((tensor._name, dtype, array.shape, array.nbytes))
                    self._data.append(array.tobytes())
                else:
                    self._stage(tensor)
        except InferenceError as error:
            self.fail(error)

    def place(self) -> None:
        if self._unplaced:
            try:
                outgoing.place(self.request.link, self._unplaced)
            except InferenceError as error:
                self.fail(error)

    def fail(self, error: InferenceError) -> None:
        """The response is lost, so the reader hears why in its place."""
        self.error, self._parameters = restate(error), ""
        self._described, self._data, self._staged, self._unplaced = [], [], [], []

    def encode(self) -> bytes:
        for index, tensor in self._staged:
            entries, self._data[index] = codec.describe([tensor], outgoing.never_shared)
            self._described[index] = entries[0]
        return codec.pack_response(
            self.request.token, tuple(self._described), b"".join(self._data),
            self._last, self._is_empty, self.error, self._parameters,
        )  # fmt: skip

    def _stage(self, tensor: Tensor) -> None:
        staged = outgoing.stage_other(self.request.link, tensor, self._unplaced)
        # A caller may change its array once its call has ended, so nobody else can have it.
        block = outgoing.callers_block(staged)
        if block and not self.request.gets_back(staged, block.handle):
            outgoing.copy_later(staged, self._unplaced)
        self._staged.append((len(self._data), staged))
        self._described.append(())
        self._data.append(b"")


def _to_error(error: TritonError) -> InferenceError:
    if isinstance(error._cause, InferenceError):
        return error._cause
    return InferenceError(error.message(), CODES[error.code()])
