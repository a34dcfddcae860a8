"""A model's exception, as the error that its caller and the log will see."""

from __future__ import annotations

import importlib
import logging
import os
import sys
import traceback
from contextlib import suppress

from pb_runtime.errors import ERROR_KINDS, InferenceError
from pb_runtime.wire import doorbell
from pb_runtime.wire.record import error_kind
from pb_stub.link import Link

_FOLDER = os.path.dirname(__file__) + os.sep
_OURS = (_FOLDER, "<frozen importlib", importlib.__file__)
# Python hides the frames of its own imports, but not of those that pass through ours.
_IMPORT_FRAMES = (
    *(f'  File "{_FOLDER}{name}.py"' for name in ("loader", "private_modules", "sources")),
    '  File "<frozen importlib',
)


def describe(exception: BaseException, prefix: str) -> InferenceError:
    """The traceback starts at the model's first frame. `sys.exit` is not an error: it exits."""
    if isinstance(exception, SystemExit):
        raise exception
    frames = exception.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OURS):
        frames = frames.tb_next
    lines = traceback.format_exception(type(exception), exception, frames)
    lines = [line for line in lines if not line.startswith(_IMPORT_FRAMES)]
    traceback.clear_frames(exception.__traceback__)  # their locals would pin arena blocks
    text = "".join(lines) if frames is not None or isinstance(exception, SyntaxError) else ""
    if isinstance(exception, InferenceError):
        kind = ERROR_KINDS[error_kind(exception)]  # a model's own subclass takes other arguments
        return kind(prefix + exception.message, exception.code, traceback=text)
    try:
        summary = f"{type(exception).__name__}: {exception}"
    except Exception:
        summary = type(exception).__name__
    if isinstance(exception, ModuleNotFoundError):
        summary += f" (the interpreter is {sys.executable})"
    return InferenceError(prefix + summary, traceback=text)


def log(link: Link, error: InferenceError, token: int = 0) -> None:
    """Put an error in the model's log, with its traceback."""
    record = {"level": logging.ERROR, "message": str(error), "token": token}
    with suppress(InferenceError):  # it is too large for a full arena
        link.post(doorbell.CALL, doorbell.pack_call("log", record))
