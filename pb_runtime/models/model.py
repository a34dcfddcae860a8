"""One loaded version of a model: the gate that each request and each response passes.

On the way in it checks a request and hands it to its scheduler. On the way out it checks
each response, and counts the outcome.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from logging import DEBUG
from pathlib import Path
from time import monotonic_ns

from pb_runtime.arena.arena import Arena
from pb_runtime.errors import Code, DeadlineExceeded, InferenceError, NeedsStream, restate
from pb_runtime.host.batch import Batch
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.workers import Line
from pb_runtime.models.contract import Contract
from pb_runtime.models.latencies import LatencyLog
from pb_runtime.models.outcomes import logs_requests, note_outcome
from pb_runtime.options import flag_option
from pb_runtime.repository import Config
from pb_runtime.repository.labels import read_labels
from pb_runtime.request import COPYING, NEW, Request
from pb_runtime.scheduling.base import Scheduler
from pb_runtime.scheduling.deadlock import break_deadlock
from pb_runtime.scheduling.pool import InstancePool
from pb_runtime.snapshots import ModelInfo, Statistics, Tally
from pb_runtime.snapshots.histograms import configured_buckets
from pb_runtime.tensors import any_on_device, move_to_cpu
from pb_runtime.wire.codec import Response
from pb_runtime.wire.tensor import WireTensor


class Model:
    """The loader makes it, and calls `configure` once the config is complete."""

    info: ModelInfo
    config: Config
    contract: Contract
    scheduler: Scheduler
    make_scheduler: Callable[[], Scheduler]  # an empty one, over the same instances
    decoupled: bool

    def __init__(
        self, name: str, version: int, directory: Path, reactor: Reactor, arena: Arena
    ) -> None:
        self.name = name
        self.version = version
        self.directory = directory  # the model's own folder, above its versions
        self.pool = InstancePool(reactor)
        self.unanswered: set[Request] = set()  # accepted, and not answered in full
        self.statistics = Statistics()
        self.latencies = LatencyLog({}, False)
        self.load_ns = 0
        self.callees: set[str] = set()  # the models that it has called
        self.closed = False
        self.cleanup = ExitStack()  # what to let go of once its stubs are gone
        self._loading_since: int | None = monotonic_ns()
        self._streaming: set[Request] = set()  # those that have had a response, and not the last
        self._arena = arena
        self._copies = Line(reactor.offload)

    def configure(self, config: Config, strict: bool, takes_cpu_inputs_only: bool = False) -> None:
        """This reads the label files, so it does not run under the lock."""
        self.config = config
        self.contract = contract = Contract(config, flag_option(config, "PB_STRICT", strict))
        self.decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        self.info = ModelInfo(
            self.name, self.version, self.directory, config, self.decoupled,
            contract.max_batch_size, contract.inputs, contract.outputs,
            read_labels(config, self.directory), takes_cpu_inputs_only,
        )  # fmt: skip
        self.is_ensemble = "ensemble_scheduling" in config
        self.latencies = LatencyLog(configured_buckets(config), self.decoupled)
        if self.is_ensemble:  # it has nothing to start
            self._end_load()

    def reconfigure(self, config: Config) -> None:
        """As it takes over, and for a config that differs only in counts and version policy."""
        self.config, self.info = config, replace(self.info, config=config)
        self._end_load()

    def _end_load(self) -> None:
        if self._loading_since is not None:
            self.load_ns, self._loading_since = monotonic_ns() - self._loading_since, None

    def is_idle(self) -> bool:
        return not self.unanswered and not self.scheduler.has_sequences()

    def close(self) -> None:
        """Fail the requests that are waiting, and let a load that is under way add nothing."""
        self.closed = True
        if hasattr(self, "scheduler"):
            self.scheduler.close(self.stopped_error())

    def stopped_error(self) -> InferenceError:
        return InferenceError(f"model '{self.name}' was stopped", Code.UNAVAILABLE)

    # The way in.

    def submit(self, request: Request) -> None:
        """Accept a request, or raise. On the way in, `is_decoupled` says a stream is welcome."""
        if self.closed:
            raise self.stopped_error()
        if self.decoupled and not request.is_decoupled:
            how = "'decoupled=True'" if request.caller else "stream() or astream()"
            raise NeedsStream(
                f"Model {self.name} is using the decoupled. This call doesn't support models with"
                f" decoupled transaction policy, which send any number of responses; use {how}",
                model=self.name,
            )
        self.contract.admit(request)
        request.is_decoupled = self.decoupled
        request.model_version = self.version
        request.received_ns = monotonic_ns()
        request.gate = self
        self.unanswered.add(request)
        if self.info.takes_cpu_inputs_only and self._copy_inputs(request):
            return
        try:
            self.scheduler.submit(request)
        except InferenceError as error:
            request.gate = None
            error.model = error.model or self.name
            self._count_outcome(request, error, request.received_ns)
            raise

    def _copy_inputs(self, request: Request) -> bool:
        """Say whether it must wait for its inputs to leave a GPU, or for an earlier request's."""
        is_on_device = any_on_device(request.inputs)
        if not (is_on_device or (request.correlation_id and self._copies.waiting)):
            return False
        request.move_to(COPYING, self)
        copy = partial(move_to_cpu, self._arena, request.inputs) if is_on_device else None
        self._copies.add(partial(self._submit_copied, request), copy)
        return True

    def _submit_copied(self, request: Request, failure: InferenceError | None) -> None:
        if request.done:
            return
        request.move_to(NEW)
        if failure is not None or self.closed:
            return request.fail(failure or self.stopped_error())
        try:
            self.scheduler.submit(request)
        except InferenceError as error:
            return request.fail(restate(error))
        break_deadlock(request)

    # The holder of a request whose inputs are being copied.

    def cancel(self, request: Request) -> None:
        request.fail_cancelled()

    def throttle(self, request: Request) -> None:
        """It sends nothing yet."""

    def obstacles(self, request: Request) -> list[Collection[Request]]:
        return [()]

    # As a step of an ensemble.

    def adapt(self, tensors: list[WireTensor]) -> None:
        self.contract.adapt(tensors, self.contract.inputs)

    # The way out.

    def release(self, request: Request, response: Response) -> None:
        if response.error is None and not response.empty:
            if self.is_ensemble:
                self.contract.adapt(response.outputs, self.contract.outputs)
            self.contract.release(request, response, not self.decoupled)
        if response.error is not None and not response.error.model:
            response.error.model = self.name
        if self.decoupled:
            self._time_first_response(request, response)
        if response.last:
            self._count_outcome(request, response.error, monotonic_ns())

    def count_batch(self, batch: Batch) -> None:
        size, statistics = batch.size, self.statistics
        tally = statistics.batches.get(size) or statistics.batches.setdefault(size, Tally())
        tally.count += 1
        tally.ns += batch.compute_ns
        statistics.compute_ns += batch.compute_ns * len(batch.requests)
        for request in batch.requests:
            if request.batch_size:  # a sequence batcher's fillers have none
                self.latencies.compute.append(batch.compute_ns)

    def _time_first_response(self, request: Request, response: Response) -> None:
        if request not in self._streaming and response.error is None and not response.empty:
            self._streaming.add(request)
            self.latencies.first_response.append(monotonic_ns() - request.received_ns)
        if response.last:
            self._streaming.discard(request)

    def _count_outcome(self, request: Request, error: InferenceError | None, now_ns: int) -> None:
        self.unanswered.discard(request)
        statistics = self.statistics
        statistics.last_ns = now_ns
        request_ns = now_ns - request.received_ns
        if error is None:
            tally = statistics.success
            statistics.inferences += request.batch_size
            latencies, queue_ns = self.latencies, request.started_ns - request.received_ns
            if request.step_times is not None:
                queue_ns += request.step_times.queue_ns
                statistics.compute_ns += request.step_times.compute_ns
                latencies.compute.append(request.step_times.compute_ns)
            statistics.queue_ns += queue_ns
            latencies.request.append(request_ns)
            latencies.queue.append(queue_ns)
        else:
            tally = statistics.failure
            statistics.failures[_reason(request, error)] += 1
        tally.count += 1
        tally.ns += request_ns
        if request.trace is not None or logs_requests(DEBUG):
            note_outcome(request, error, now_ns)


def _reason(request: Request, error: InferenceError) -> str:
    if error.code is Code.CANCELLED:
        return "CANCELED"
    if request.started_ns:
        return "BACKEND"
    return "REJECTED" if isinstance(error, DeadlineExceeded) else "OTHER"
