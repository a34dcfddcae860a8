"""A function or class that serves as a model, on its way to a stub."""

from __future__ import annotations

import fcntl
import os
from dataclasses import dataclass

from pb_runtime.errors import Code, InferenceError


@dataclass(frozen=True, eq=False)
class KeptObject:
    """For a stub that is a thread of the host, and so uses the object itself."""

    value: object
    is_async: bool


class PickledObject:
    """Each stub inherits `fd`, a file in memory that `pb_stub/added/model.py` reads."""

    fd = -1

    def __init__(self, original: int) -> None:
        try:
            # Not below 3, where a stub would take it for a standard stream that the host lacks.
            self.fd = fcntl.fcntl(original, fcntl.F_DUPFD_CLOEXEC, 3)
        except OSError as error:
            raise InferenceError(f"cannot keep its pickle: {error}", Code.UNAVAILABLE) from None

    def copy(self) -> PickledObject:
        return PickledObject(self.fd)

    def close(self) -> None:
        """It may be as large as the model, so it is not left for the collector to find."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


ModelObject = KeptObject | PickledObject
