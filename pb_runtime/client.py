"""The API of a process that uses another one's runtime."""

from __future__ import annotations

import os
import threading
import weakref
from numbers import Real

from pb_runtime.arena.block import Block
from pb_runtime.arguments import CallOptions, make_request
from pb_runtime.caller import Caller, Inputs
from pb_runtime.connections.remote import RemoteEngine, patient_for
from pb_runtime.door import Door
from pb_runtime.loop.threads import STOP_SECONDS
from pb_runtime.repository.discovery import absolute
from pb_runtime.request import Request


class Connection(Caller):
    """A runtime that runs in another process. Safe from any thread and event loop, and across fork.

    If the host dies, open calls raise InferenceError, results stay valid, and the next call
    connects again.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._engine = RemoteEngine(absolute(path))
        self._closer = weakref.finalize(self, _close_soon, self._engine)
        self._closer.atexit = False  # the host sees the process end

    def close(self, timeout: float = STOP_SECONDS) -> None:
        """Let calls finish for up to `timeout` seconds, and cancel streams. Results stay valid."""
        self._closer.detach()
        self._engine.close(timeout)

    @staticmethod
    def _make_request(
        engine: Door, model: str, inputs: Inputs, options: CallOptions
    ) -> tuple[Request, list[Block]]:
        """It may ask the host for blocks, and a call's timeout holds for those questions too."""
        seconds = options.get("timeout")
        if not (isinstance(seconds, Real) and seconds > 0):
            return make_request(engine, model, inputs, options)
        with patient_for(model, float(seconds)):
            engine.require_open()
            return make_request(engine, model, inputs, options)


def connect(path: str | os.PathLike[str]) -> Connection:
    """Use the runtime that has `listen=path`, or raise InferenceError if there is none."""
    return Connection(path)


def _close_soon(engine: Door) -> None:
    # A finalizer runs on any thread, perhaps one that `close` would wait for.
    threading.Thread(target=engine.close, name="pb-close", daemon=True).start()
