"""One loaded version of a model: the gate that each request and each response passes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic_ns

from pb_runtime.arena.arena import Arena
from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.instance import Instance, State
from pb_runtime.models.contract import Contract
from pb_runtime.models.statistics import Statistics
from pb_runtime.options import flag_option
from pb_runtime.repository import Config
from pb_runtime.request import Request, Sink
from pb_runtime.scheduling.base import Scheduler
from pb_runtime.tensors import move_to_cpu
from pb_runtime.wire.codec import Response
from pb_runtime.wire.tensor import WireTensor


class Model:
    """The loader makes it, and calls `configure` once the config is complete."""

    config: Config
    contract: Contract
    scheduler: Scheduler
    make_scheduler: Callable[[], Scheduler]  # an empty one, over the same instances
    decoupled: bool

    def __init__(self, name: str, version: int, directory: Path) -> None:
        self.name = name
        self.version = version
        self.directory = directory  # the model's own folder, above its versions
        self.instances: list[Instance] = []
        self.statistics = Statistics()
        self.callees: set[str] = set()  # the models that it has called
        self.closed = False
        self.cleanup = ExitStack()  # what to let go of once its stubs are gone
        # Where its inputs are moved to, if they can be on a GPU and it does not take them there.
        self.cpu_inputs: Arena | None = None

    def configure(self, config: Config, strict: bool) -> None:
        self.config = config
        self.contract = Contract(config, flag_option(config, "PB_STRICT", strict))
        self.decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._is_ensemble = "ensemble_scheduling" in config

    def submit(self, request: Request) -> None:
        """Accept a request, or raise. On the way in, `is_decoupled` says a stream is welcome."""
        if self.closed:
            raise self.stopped_error()
        if self.decoupled and not request.is_decoupled:
            how = "'decoupled=True'" if request.caller else "stream() or astream()"
            raise InferenceError(
                f"Model {self.name} is using the decoupled. This call doesn't support models with"
                f" decoupled transaction policy, which send any number of responses; use {how}",
                Code.UNSUPPORTED,
                model=self.name,
            )
        self.contract.admit(request)
        if self.cpu_inputs is not None:
            move_to_cpu(self.cpu_inputs, request.inputs)
        request.is_decoupled = self.decoupled
        request.model_version = self.version
        request.received_ns = monotonic_ns()
        sink = request.sink
        request.sink = partial(self._respond, request, sink)
        self.statistics.unanswered.add(request)
        try:
            self.scheduler.submit(request)
        except InferenceError as error:
            request.sink = sink
            error.model = error.model or self.name
            self.statistics.record_outcome(request, error, request.received_ns)
            raise

    def adapt(self, tensors: list[WireTensor]) -> None:
        self.contract.adapt(tensors, self.contract.inputs)

    def requires(self, names: Collection[str]) -> bool:
        declared = self.contract.inputs
        return any(name in declared and not declared[name].optional for name in names)

    def state(self) -> State:
        """That of its best instance."""
        states = {instance.state for instance in self.instances} or {State.READY}
        return next(state for state in (State.READY, *State) if state in states)

    def is_idle(self) -> bool:
        return not self.statistics.open and not self.scheduler.has_sequences()

    def close(self) -> None:
        """Fail the requests that are waiting, and let a load that is under way add nothing."""
        self.closed = True
        if hasattr(self, "scheduler"):
            self.scheduler.close(self.stopped_error())

    def stopped_error(self) -> InferenceError:
        return InferenceError(f"model '{self.name}' was stopped", Code.UNAVAILABLE)

    def _respond(self, request: Request, sink: Sink, response: Response) -> None:
        if response.error is None and not response.empty:
            if self._is_ensemble:
                self.contract.adapt(response.outputs, self.contract.outputs)
            self.contract.release(request, response, not self.decoupled)
        if response.error is not None and not response.error.model:
            response.error.model = self.name
        if response.last:
            self.statistics.record_outcome(request, response.error, monotonic_ns())
        sink(response)
