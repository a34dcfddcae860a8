"""What this package asks of the process that it runs in.

A stub installs its own `Host`. A model that runs inside its host's process is known by
its context, or by its code on the stack. Anywhere else the `Host` below serves, so the
package can be imported, and a model unit-tested, with no runtime at all.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from triton_python_backend_utils._errors import TritonModelException

if TYPE_CHECKING:
    from pb_runtime.arena.block import Array
    from triton_python_backend_utils._request import InferenceRequest
    from triton_python_backend_utils._response import InferenceResponse


class WayBack(Protocol):
    """The way back to whoever sent one request."""

    release_flags: int
    has_sender: bool

    def is_cancelled(self) -> bool: ...

    def send(self, response: InferenceResponse | None, last: bool) -> None: ...


class PendingCall(Protocol):
    """A BLS call that has been sent."""

    def next(self) -> InferenceResponse | None:
        """Block for the next response. None follows the last one."""

    def wait(self) -> None:
        """Block until `next` would not."""

    async def wait_async(self) -> None: ...

    def cancel(self) -> None: ...


class Host:
    def __init__(self) -> None:
        self._series: dict[object, int] = {}
        self._values: dict[int, float] = {}

    def model_dir(self) -> str:
        """The folder of the nearest model.py on the stack, or else that of the caller's file."""
        files = [frame.f_code.co_filename for frame in _frames()]
        files = [file for file in files if os.path.dirname(file) != os.path.dirname(__file__)]
        file = next((file for file in files if os.path.basename(file) == "model.py"), files[0])
        return os.path.dirname(os.path.abspath(file))

    def log(self, level: int, message: str) -> None:
        import logging

        logging.getLogger("pb_runtime.model").log(level, "%s", message)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def way_back(self, method: str) -> WayBack:
        """For a request that was built here, and not received."""
        from triton_python_backend_utils._recording import Recording

        return Recording()

    def infer(self, request: InferenceRequest, decoupled: bool, blocking: bool) -> PendingCall:
        raise _needs_host(f"a BLS call to '{request._data.model_name}'")

    def call(self, method: str, **arguments: Any) -> Any:
        if method == "metric":
            key = (arguments["name"], frozenset(arguments["labels"].items()))
            return self._series.setdefault(key, len(self._series))
        if method == "metric_value":
            return self._values.get(arguments["series"], 0.0)
        if method != "metric_family":
            raise _needs_host(f"{method}()")

    def notify(self, method: str, **arguments: Any) -> None:
        """As `call`, without waiting for an answer."""
        series = arguments["series"]
        before = 0.0 if arguments["how"] == "set" else self._values.get(series, 0.0)
        self._values[series] = before + arguments["value"]


def _needs_host(what: str) -> TritonModelException:
    return TritonModelException(
        f"{what} needs a host: run this model with pb_runtime.Runtime(path), or in pytest with"
        " model_runtime(path, stand_ins={name: function})"
    )


# The name under which an in-process model's builtins hold its host.
BUILTIN = "__pb_host__"
of_context: ContextVar[Host | None] = ContextVar("host", default=None)
_installed: Host | None = None


def current() -> Host:
    """With no host, each call gets a new one, so that no test sees another's metrics."""
    return _installed or of_context.get() or _of_stack() or Host()


def install(host: Host) -> None:
    global _installed
    _installed = host


def _of_stack() -> Host | None:
    return next(filter(None, (frame.f_builtins.get(BUILTIN) for frame in _frames())), None)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
