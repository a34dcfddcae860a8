"""A stub's main thread: it runs the host's calls and batches, in the order they came.

    load -> [auto_complete] -> initialize -> [after_fork] -> execute ... -> finalize

The hooks all run on this thread. An async execute() runs on this thread's event
loop, which stands still only while another hook runs.
"""

from __future__ import annotations

import gc
import inspect
import json
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn

from pb_runtime.errors import Code, InferenceError
from pb_runtime.wire import doorbell
from pb_stub import failures, profiler
from pb_stub.execution import Execution
from pb_stub.link import JOBS, Link
from pb_stub.loader import Program
from pb_stub.open_request import InstanceState
from pb_stub.sources import Sources
from pb_stub.stacks import ModelThreads
from pb_stub.stub_host import StubHost, current_execution
from triton_python_backend_utils import ModelConfig

if TYPE_CHECKING:
    import asyncio

_HOOKS = ("auto_complete_config", "is_ready", "sequence_expired")
_LONGEST_COLLECTION_GAP = 32  # idle seconds

# A doorbell's kind, message, token and handle.
Job = tuple[int, bytes, int, int]
# From a program to what has the hooks.
Load = Callable[[Program], Any]


class Worker:
    def __init__(self, link: Link, host: StubHost, sources: Sources, load: Load) -> None:
        self._sources = sources
        self._load = load
        self._link = link
        self._host = host
        self._jobs: deque[Job] = deque()
        self._instance = InstanceState(link)
        self._model: Any = None
        self._is_async = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wake: Callable[[], object] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle_seconds = 0
        self._finalized = False
        link.handlers[doorbell.EXECUTE] = self._filer(doorbell.EXECUTE)
        link.handlers[doorbell.CALL] = self._filer(doorbell.CALL)
        link.on_idle = self._find_dropped_senders

    def serve(self) -> None:
        jobs = self._jobs
        has_job = jobs.__len__
        while not self._finalized:
            if self._is_async:
                self._event_loop().run_until_complete(self._serve_async())
            else:
                self._link.wait(has_job, JOBS)
            kind, message, token, handle = jobs.popleft()
            if kind == doorbell.EXECUTE:
                self._execute(Execution(self._instance, message, handle))
            else:
                self._answer(message, token)

    def interrupt(self) -> None:
        """From another thread: make `serve` leave its event loop, because the host has gone."""
        with suppress(RuntimeError):  # the loop is closed
            self._filer(doorbell.CALL)(doorbell.pack_call("hangup", {}), 0, 0)

    def close(self) -> None:
        """End what an exit would have ended, in a process that goes on."""
        if self._loop is not None and not self._loop.is_closed():
            import asyncio

            if tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            self._loop.close()

    def _filer(self, kind: int) -> Callable[[bytes | None, int, int], None]:
        def file(message: bytes | None, token: int, handle: int) -> None:
            self._jobs.append((kind, message or b"", token, handle))
            self._idle_seconds = 0
            if wake := self._wake:
                wake()

        return file

    # Batches.

    def _execute(self, execution: Execution) -> None:
        context = None
        if execution.open_requests[0].decoupled:  # its threads may be working for earlier batches
            context = current_execution.set(execution)
        else:
            self._host.only_execution = execution
        try:
            execution.accept(self._settle(self._model.execute(execution.take_requests())))
        except BaseException as exception:
            execution.fail(exception)
        self._host.only_execution = None
        if context is not None:
            current_execution.reset(context)
        execution.finish()

    async def _serve_async(self) -> None:
        """Start each batch as a task. Return when the next job is a call."""
        import asyncio

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(arrived.set)
        self._link.keep_reading()
        while not self._jobs or self._jobs[0][0] == doorbell.EXECUTE:
            if self._jobs:
                _, message, _, handle = self._jobs.popleft()
                task = loop.create_task(
                    self._execute_async(Execution(self._instance, message, handle))
                )
                self._tasks.add(task)
                task.add_done_callback(self._task_done)
            else:
                await arrived.wait()
                arrived.clear()

    async def _execute_async(self, execution: Execution) -> None:
        current_execution.set(execution)
        try:
            running = self._model.execute(execution.take_requests())
            if execution.open_requests[0].decoupled:
                running = self._instance.pacing.paced(running)
                self._pace_new_tasks()
            execution.accept(await running)
        except BaseException as exception:
            execution.fail(exception)
        execution.finish()

    def _pace_new_tasks(self) -> None:
        """Have the tasks that an execute() starts, as with `gather`, held back as its own is."""
        import asyncio

        async def paced(work: Any) -> Any:
            return await self._instance.pacing.paced(work)

        def create(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
            if not (isinstance(work, CoroutineType) and current_execution.get(None)):
                return asyncio.Task(work, loop=loop, **options)
            task = asyncio.Task(paced(work), loop=loop, **options)
            task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
            return task

        if (loop := asyncio.get_running_loop()).get_task_factory() is None:
            loop.set_task_factory(create)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        """The model's exceptions have become answers, so any that is left is our own."""
        self._tasks.discard(task)
        if task.cancelled():
            return
        if isinstance(error := task.exception(), Exception):
            self._link.give_up(error)

    def _settle(self, returned: Any) -> Any:
        """Run a coroutine that a hook returned."""
        if type(returned) is not list and inspect.isawaitable(returned):
            return self._event_loop().run_until_complete(returned)
        return returned

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None or self._loop.is_closed():
            import asyncio

            self._loop = self._new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop

    def _new_event_loop(self) -> asyncio.AbstractEventLoop:
        import asyncio

        return asyncio.new_event_loop()

    def _find_dropped_senders(self) -> None:
        """A sender caught in a reference cycle is found only by a collection."""
        self._idle_seconds += 1
        gap = self._idle_seconds
        due = gap & (gap - 1) == 0 or gap % _LONGEST_COLLECTION_GAP == 0
        if due and self._owes_responses():
            gc.collect()

    def _owes_responses(self) -> bool:
        """Whether execute() has returned from a request that is still open. For any thread."""
        requests = (reference() for reference in self._instance.lingering.valuerefs())
        return any(request and not request.finished for request in requests)

    # Calls.

    def _answer(self, message: bytes, token: int) -> None:
        method, arguments = doorbell.unpack_call(message)
        try:
            reply = doorbell.pack_reply(getattr(self, f"_on_{method}")(**arguments))
        except BaseException as exception:
            reply = doorbell.pack_reply(failures.describe(exception, ""))
        self._link.post(doorbell.REPLY, reply, token)

    def _hook(self, name: str, *arguments: Any) -> Any:
        hook = getattr(self._model, name, None)
        return None if hook is None else self._settle(hook(*arguments))

    def _on_load(self, version_dir: str, **program: Any) -> list[str]:
        """Returns the hooks that the host needs to know of."""
        self._host.directory = version_dir
        self._sources.begin_boot(program["file"])
        self._model = model = self._load(Program(**program))
        execute = "async execute" if inspect.iscoroutinefunction(model.execute) else "execute"
        return [execute, *(name for name in _HOOKS if callable(getattr(model, name, None)))]

    def _on_auto_complete_config(self, config: str) -> str:
        completed = self._hook("auto_complete_config", ModelConfig(config))
        if not isinstance(completed, ModelConfig):
            raise InferenceError(
                "auto_complete_config must return the pb_utils.ModelConfig that it was given,"
                f" not {type(completed).__name__}",
                Code.INVALID_ARG,
            )
        return str(completed)

    def _on_initialize(self, args: dict[str, str]) -> None:
        self._start_with("initialize", args)

    def _on_after_fork(self, args: dict[str, str]) -> None:
        self._start_with("after_fork", args)

    def _start_with(self, hook: str, args: dict[str, str]) -> None:
        self._instance.name = args["model_instance_name"]
        sequences = json.loads(args["model_config"]).get("sequence_batching", {})
        self._instance.may_reschedule = sequences.get("iterative_sequence", False)
        self._instance.state_outputs = {each["output_name"] for each in sequences.get("state", ())}
        is_async = inspect.iscoroutinefunction(self._model.execute)
        if is_async:
            self._event_loop()  # so that initialize() finds the loop that execute() will run on
        if inspect.isclass(self._model):
            self._model = self._model()
        self._hook(hook, args)
        self._sources.end_boot()
        self._begin_serving(is_async)

    def _begin_serving(self, is_async: bool) -> None:
        self._instance.pacing.start(self._jobs if is_async else ())
        if is_async:
            self._is_async, self._host.loop_thread = True, threading.get_ident()
        if (fork_socket := self._host.fork_socket) is not None:
            guest = None if self._link.is_process else self._host
            threads = ModelThreads(threading.get_ident(), self._tasks, self._owes_responses, guest)
            profiler.stand_by(fork_socket, threads)

    def _on_is_ready(self) -> bool:
        ready = self._hook("is_ready")
        if not isinstance(ready, bool):
            raise InferenceError(f"is_ready() must return a bool, not {type(ready).__name__}")
        return ready

    def _on_sequence_expired(self, correlation_id: int | str) -> None:
        try:
            self._hook("sequence_expired", correlation_id)
        except Exception as exception:  # nobody waits for this answer
            failures.log(self._link, failures.describe(exception, "sequence_expired() raised "))

    def _on_hangup(self) -> NoReturn:
        raise SystemExit(1)

    def _on_finalize(self) -> None:
        self._finalized = True
        self._hook("finalize")


def exit_code(exit: SystemExit) -> int:
    if isinstance(exit.code, str):
        print(exit.code, file=sys.stderr)
    return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
