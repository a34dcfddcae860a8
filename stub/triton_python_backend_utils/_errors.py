"""The two ways for a model to report a failure: raise one, or answer with one."""

from __future__ import annotations

import enum

from triton_python_backend_utils._convert import Text, any_text


class TritonModelException(Exception):
    """Raised by a model to fail every request of the batch, and by this module on misuse."""

    def message(self) -> str:
        return str(self)


class ErrorCode(enum.IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """The failure of one request: `InferenceResponse(error=TritonError("why"))`."""

    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    def __init__(self, message: Text | Exception, code: int = ErrorCode.INTERNAL) -> None:
        if not isinstance(message, Text | Exception):
            raise TypeError(f"TritonError takes a message, not {type(message).__name__}")
        self._message = any_text(message)
        self._code = ErrorCode(code)
        # A BLS callee's own error: if it is passed on, its class and traceback go with it.
        self._cause: Exception | None = None

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"
