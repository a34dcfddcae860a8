"""The embedding API."""

from __future__ import annotations

import atexit
import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from numbers import Real

from pb_runtime import log
from pb_runtime.arena.arena import SMALLEST_LIMIT
from pb_runtime.caller import Caller
from pb_runtime.engine import Engine, GivenConfig, Location
from pb_runtime.errors import Code, InferenceError
from pb_runtime.loop.threads import STOP_SECONDS, require_all
from pb_runtime.options import Options, check_model_options
from pb_runtime.profiling.report import Profile
from pb_runtime.repository.discovery import absolute
from pb_runtime.results import Result

__all__ = ["Profile", "Result", "Runtime"]

# How long a load may wait for prompt log handlers to see what it has logged.
_LOG_SECONDS = 1.0


class Runtime(Caller):
    """Runs models, each instance in a process of its own. Safe from any thread and event loop.

    Args:
        path: A model repository, one model's folder, a lone .py file, a bucket's URL, or a list
            of these. Without one, the runtime starts empty, and `add` gives it models.
        arena_limit: The most bytes of shared memory to use. By default, half of what the
            machine or its cgroup allows.
        cpu_fallback: Run `KIND_GPU` instances on the CPU where there is no GPU.
        backend_directory: Where `NAME/model.py` serves the models with `backend: "NAME"`.
        strict: Fail a response whose outputs contradict the config, in place of a warning.
        in_process: Run the models on threads of this process, for a debugger or a profiler.
        memory_limit: The most bytes of memory for the models' processes. To keep it, idle models
            whose PB_MIN_INSTANCES is 0 are put to sleep.
        model_options: `PB_*` parameters, for each model whose config does not set them.
        model_config_name: Use a model's `configs/NAME.pbtxt`, where it has one, as its config.
        spin: Poll briefly before sleeping, which speeds up small requests and costs CPU. By
            default it is on, unless a CPU quota is below the cores that this process can see.
        listen: The path of a socket, by which other processes can `connect` to this runtime.
        listen_users: The names or ids of those who may connect, besides this process's own user.

    Returns once every model is ready, or raises an InferenceError that names the one that failed.
    """

    _engine: Engine

    def __init__(
        self,
        path: Location | Iterable[Location] | None = None,
        *,
        arena_limit: int | None = None,
        cpu_fallback: bool = False,
        backend_directory: str | os.PathLike[str] | None = None,
        strict: bool = False,
        in_process: bool = False,
        memory_limit: float | None = None,
        model_options: Mapping[str, str | float | bool] | None = None,
        model_config_name: str | None = None,
        spin: bool | None = None,
        listen: str | os.PathLike[str] | None = None,
        listen_users: Iterable[int | str] = (),
    ) -> None:
        if memory_limit is not None and not (
            isinstance(memory_limit, Real) and SMALLEST_LIMIT <= float(memory_limit) < math.inf
        ):
            problem = f"is a number of bytes, and at least {SMALLEST_LIMIT}"
            raise ValueError(f"memory_limit {problem}; got {memory_limit!r}")
        if spin not in (None, True, False):
            raise ValueError(f"spin is True, False or None; got {spin!r}")
        options = Options(
            memory_limit=None if memory_limit is None else int(memory_limit),
            model_options=check_model_options(model_options or {}),
            model_config_name=model_config_name or "",
            cpu_fallback=cpu_fallback,
            shares_imports=True,
            strict=strict,
            spin=spin,
            in_process=in_process,
            backend_directory=None if backend_directory is None else absolute(backend_directory),
        )
        self._engine = engine = Engine(_locations(path), arena_limit, options)
        # Whether it is dropped or the program ends, models are finalized.
        self._closer = weakref.finalize(self, _close_soon, engine)
        self._closer.atexit = False
        atexit.register(engine.close)
        try:
            listener = None if listen is None else engine.listener(absolute(listen), listen_users)
            self._load_at_start()
            if listener is not None:
                listener.start()
            log.catch_up(None, _LOG_SECONDS)
        except BaseException:
            self.close()
            raise

    def add(self, name: str, model: object, *, config: GivenConfig = None) -> None:
        """Serve a function, a class or a folder under `name`. Blocks until it is ready.

        A function takes inputs by name, and returns or yields outputs by name. It may be async.
        A class is built in the stub; it is callable in the same way, or is a Triton model.
        `config` is a config.pbtxt's text, or the same as a dict. An ensemble's `model` is None.

        Adding a name again replaces its model without failing a request. If that fails, this
        raises, and the model that was there goes on serving.
        """
        self._engine.require_open()
        try:
            self._engine.add(name, model, config, self)
        finally:
            log.catch_up(None, _LOG_SECONDS)

    def load(self, name: str) -> None:
        """Load a model from the path, or reload it without failing a request.

        If that fails, this raises, and the model that was loaded before goes on serving.
        """
        self._engine.require_open()
        try:
            self._engine.load(name)
        finally:
            log.catch_up(None, _LOG_SECONDS)

    def unload(self, name: str) -> None:
        """Refuse new requests for a model, let the others finish, and stop its processes."""
        self._engine.require_open()
        if not self._engine.snapshot(name):
            raise InferenceError(f"there is no model '{name}' to unload", Code.NOT_FOUND)
        wait(self._engine.unload(name))
        log.catch_up(None, _LOG_SECONDS)

    def profile(self, name: str, seconds: float = 10) -> Profile:
        """Block for `seconds`, from 0.1 to 300, while a model's Python stacks are sampled.

        It covers every instance, and each step of an ensemble. Requests must come from other
        threads meanwhile. Print the result for the hottest lines, or `save` its flame graph.
        """
        return self._engine.profile(name, seconds)

    def close(self, timeout: float = STOP_SECONDS) -> None:
        """Let calls finish, cancel streams, finalize the models and end their processes.

        Whatever still runs after `timeout` seconds is killed. Results stay valid.
        """
        self._closer.detach()
        _close(self._engine, timeout)

    def _load_at_start(self) -> None:
        require_all(self._engine.load_all(self._engine.discover()))


def _locations(path: Location | Iterable[Location] | None) -> list[Location]:
    if path is None:
        return []
    return [path] if isinstance(path, (str, os.PathLike)) else list(path)


def _close(engine: Engine, timeout: float = STOP_SECONDS) -> None:
    engine.close(timeout)
    atexit.unregister(engine.close)


def _close_soon(engine: Engine) -> None:
    # A finalizer runs on any thread, perhaps one that `close` would wait for.
    threading.Thread(target=_close, args=(engine,), name="pb-close", daemon=True).start()
