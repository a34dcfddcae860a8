"""The errors that a caller can see. Each one can cross the arena and arrive as itself."""

from __future__ import annotations

import enum


class Code(str, enum.Enum):
    """Triton's error codes, in the order of their numeric values."""

    UNKNOWN = "UNKNOWN"
    INTERNAL = "INTERNAL"
    NOT_FOUND = "NOT_FOUND"
    INVALID_ARG = "INVALID_ARG"
    UNAVAILABLE = "UNAVAILABLE"
    UNSUPPORTED = "UNSUPPORTED"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    CANCELLED = "CANCELLED"

    def __str__(self) -> str:
        return self.value


CODES = tuple(Code)


class InferenceError(Exception):
    """A request or a load failed.

    Attributes:
        message: What went wrong, in one paragraph.
        code: One of Triton's code names; it compares equal to the plain string.
        model: The name of the model concerned, or "".
        traceback: The model's own traceback, or "".
    """

    _default_code = Code.INTERNAL

    def __init__(
        self, message: str, code: Code | str | None = None, *, model: str = "", traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = self._default_code if code is None else Code(code)
        self.model = model
        self.traceback = traceback

    def __str__(self) -> str:
        text = self.message
        if self.model and f"'{self.model}" not in text:
            text = f"model '{self.model}': {text}"
        return f"{text}\n\n{self.traceback.rstrip()}" if self.traceback else text


class StubCrashed(InferenceError):
    """The model's process died while it had the request."""


class DeadlineExceeded(InferenceError):
    """The request ran out of time."""

    _default_code = Code.UNAVAILABLE


class ArenaFull(InferenceError):
    """The shared-memory budget has no room for a tensor."""

    _default_code = Code.UNAVAILABLE


# The kinds below are internal. A face that words a refusal in its own way knows it by its class.


class NeedsStream(InferenceError):
    """A decoupled model was asked for a single response."""

    _default_code = Code.UNSUPPORTED


class QueueFull(InferenceError):
    _default_code = Code.UNAVAILABLE


class MissingInput(InferenceError):
    _default_code = Code.INVALID_ARG


class NotInRepository(InferenceError):
    _default_code = Code.NOT_FOUND


# An error's kind crosses between processes as its place in this tuple.
ERROR_KINDS = (
    *(InferenceError, StubCrashed, DeadlineExceeded, ArenaFull),
    *(NeedsStream, QueueFull, MissingInput, NotInRepository),
)


def no_room() -> ArenaFull:
    return ArenaFull("the arena has no room for the host's answer; raise arena_limit")


def restate(error: InferenceError, message: str = "", model: str = "") -> InferenceError:
    """Copy `error`, without the frames of its raise: they would pin arena blocks."""
    return type(error)(
        message or error.message, error.code, model=error.model or model, traceback=error.traceback
    )
