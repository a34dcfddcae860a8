"""How a stub ends when our own code fails: at once, and with the cause in the host's hands.

A stub that went on without one of its threads or messages would hang while it reports ready.
"""

from __future__ import annotations

import os
import traceback
from typing import NoReturn

from pb_runtime.wire.structs import REASON

# The file that the host reads once the stub has exited. A forked child has only standard error.
_file = 2


def write_to(fd: int) -> None:
    global _file
    _file = fd


def exit_after(error: BaseException) -> NoReturn:
    try:
        summary = " ".join(traceback.format_exception_only(error)[0].split())
        text = f"{REASON}the runtime's own code raised {summary}\n"
        text += "".join(traceback.format_exception(error))
        os.write(_file, text.encode(errors="backslashreplace"))
    finally:
        os._exit(1)
