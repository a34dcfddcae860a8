"""The end of a stub whose CUDA is broken."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pb_runtime.errors import InferenceError
from pb_runtime.gpu import driver
from pb_runtime.wire import doorbell

if TYPE_CHECKING:
    from pb_stub.link import Link

_MOST_TEXT = 8000


def leave_if_broken(link: Link, error: InferenceError | None = None) -> None:
    """After a sticky CUDA error only a new process helps, so say why and exit."""
    if link.is_process and (fault := driver.current().fault()):
        arguments = {"fault": fault, "details": "" if error is None else str(error)[-_MOST_TEXT:]}
        link.leave(doorbell.pack_call("device_lost", arguments))
