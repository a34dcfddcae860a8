"""Ensembles: each step is an ordinary request, and tensors pass between them by handle.

Every reader of a tensor gets its own alias, so a tensor with two readers is
shared, and neither can see the other's writes. A step runs once for each set of
inputs (see `ensemble_inbox.py`), one run at a time, which keeps a stream in order.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache, partial
from time import monotonic_ns
from typing import Protocol

from pb_runtime.errors import Code, InferenceError, restate
from pb_runtime.repository import Config
from pb_runtime.request import RUNNING, Request, StepTimes
from pb_runtime.scheduling.base import Scheduler
from pb_runtime.scheduling.ensemble_inbox import Inbox, Origin, Value
from pb_runtime.scheduling.ensemble_plan import EnsemblePlan, PlannedStep, make_plan, steps_of
from pb_runtime.window import MOST_HELD_BYTES, too_far_behind
from pb_runtime.wire.codec import Response
from pb_runtime.wire.tensor import WireTensor

# A step is held back while this many of its results wait for a reader that is busy.
_MOST_BACKLOG = 8


class Member(Protocol):
    """The model that serves a step."""

    decoupled: bool

    def adapt(self, tensors: list[WireTensor]) -> None:
        """Add or drop a batch dimension of 1 where only one side of a connection batches."""


class StepRouter(Protocol):
    def find(self, name: str, version: int) -> Member: ...

    def submit(self, request: Request) -> None: ...


class Ensemble(Scheduler):
    def __init__(self, config: Config, router: StepRouter) -> None:
        self.name: str = config["name"]
        self.router = router
        self.runs: set[Run] = set()
        self._steps = steps_of(config)
        self._plan = lru_cache(64)(partial(make_plan, self._steps))

    def is_decoupled(self) -> bool:
        return any(self._decoupled_steps())

    def submit(self, request: Request) -> None:
        try:
            decoupled = self._decoupled_steps()
        except InferenceError as error:
            raise self.blame(error) from None
        if any(decoupled) and not request.is_decoupled:
            message = f"a step of ensemble '{self.name}' has become decoupled; reload the ensemble"
            raise InferenceError(message, Code.UNAVAILABLE)
        Run(self, self._plan(decoupled, request.outputs), request).start()

    def close(self, error: InferenceError) -> None:
        for run in list(self.runs):
            run.finish(Response([], error=restate(error)))

    def blame(self, error: InferenceError) -> InferenceError:
        return restate(error, f"in ensemble '{self.name}', {error.message}")

    def _decoupled_steps(self) -> tuple[bool, ...]:
        find = self.router.find
        return tuple([find(step.model_name, step.model_version).decoupled for step in self._steps])


class Run:
    """One request's way through an ensemble."""

    def __init__(self, ensemble: Ensemble, plan: EnsemblePlan, request: Request) -> None:
        self._ensemble = ensemble
        self._plan = plan
        self._request = request
        self._inboxes = [Inbox(step) for step in plan.steps]
        self._children: dict[int, Request] = {}
        self._responses = [0] * len(plan.steps)  # how many each step has given
        self._times = request.step_times = StepTimes()
        self._advancing = False

    def start(self) -> None:
        request = self._request
        request.move_to(RUNNING, self)
        request.started_ns = request.received_ns
        self._ensemble.runs.add(self)
        self._distribute(request.inputs, self._plan.inputs, Origin())
        self._advance()

    def finish(self, response: Response) -> None:
        if not self._request.done:
            self._ensemble.runs.discard(self)
            self._inboxes.clear()
            self._request.respond(response)
            for child in list(self._children.values()):
                child.cancel()

    def cancel(self, request: Request) -> None:
        self.finish(Response([], error=request.cancellation()))

    def throttle(self, request: Request) -> None:
        self._advance()
        for child in list(self._children.values()):
            child.note_read()

    def obstacles(self, request: Request) -> list[Collection[Request]]:
        return [list(self._children.values())]

    def _distribute(self, tensors: list[WireTensor], names: dict[str, str], origin: Origin) -> None:
        """Take `tensors` away from their owner, and give each to its readers."""
        by_name = {tensor.name: tensor for tensor in tensors}
        tensors.clear()
        for given_name, name in names.items():
            tensor = by_name.get(given_name)
            for index, own_name in self._plan.readers.get(name, ()):
                value = Value(tensor and tensor.alias(own_name), origin)
                self._inboxes[index].put(own_name, value)

    def _pass_on(self, index: int, origin: Origin, response: Response) -> None:
        """Distribute what a step has made of the inputs that came from `origin`."""
        step = self._plan.steps[index]
        if step.is_decoupled:
            origin = replace(origin, responses=origin.responses | {index: self._responses[index]})
        if response.parameters:
            origin = Origin(origin.responses, response.parameters, step.rank)
        self._responses[index] += 1
        self._distribute(response.outputs, step.outputs, origin)

    def _advance(self) -> None:
        if self._advancing:  # a step was answered while it was being submitted
            return
        self._advancing = True
        try:
            while not self._request.done and self._run_one():
                pass
        finally:
            self._advancing = False
        if not self._children and not self._request.paused:
            self.finish(Response([], empty=True))
        for index, child in list(self._children.items()):
            if child.is_decoupled and not self._request.done:
                child.pause(self._is_ahead(index) and not self._is_awaited(child))

    def _run_one(self) -> bool:
        for index, step in enumerate(self._plan.steps):
            if index in self._children or not self._inboxes[index].is_ready():
                continue
            if not self._is_ahead(index):
                (self._call if step.model_name else self._answer)(index, step)
                return True
        return False

    def _is_ahead(self, index: int) -> bool:
        step = self._plan.steps[index]
        if not step.model_name:
            return self._request.paused
        # A reader that starves on another input does not count, or a join could deadlock.
        return any(
            len(self._inboxes[reader].waiting[own_name]) >= _MOST_BACKLOG
            and self._inboxes[reader].is_ready()
            for name in step.outputs.values()
            for reader, own_name in self._plan.readers.get(name, ())
        )

    def _is_awaited(self, child: Request) -> bool:
        """Whether another step needs the instance that `child` would hold on to if paused."""
        return any(
            other is not child and other.model_name == child.model_name and not other.started_ns
            for other in self._children.values()
        )

    def _answer(self, index: int, step: PlannedStep) -> None:
        inputs = self._inboxes[index].take()
        response = Response(inputs.tensors, not step.streamed, parameters=inputs.origin.parameters)
        if response.last:
            self.finish(response)
        elif inputs.has_news:
            self._request.respond(response)

    def _call(self, index: int, step: PlannedStep) -> None:
        parent, router = self._request, self._ensemble.router
        inputs = self._inboxes[index].take()
        if inputs.omitted and inputs.omitted >= step.streamed - step.reused:
            # The stream's response has nothing for this step, and passes it by.
            return self._pass_on(index, inputs.origin, Response([]))
        child = self._children[index] = Request(
            step.model_name,
            inputs.tensors,
            tuple(step.outputs),
            model_version=step.model_version,
            timeout=parent.timeout,
            flags=parent.flags,
            is_decoupled=True,
            request_id=parent.request_id,
            correlation_id=parent.correlation_id,
            parameters=parent.parameters,
            trace_context=parent.trace_context,
            priority=parent.priority,
            caller=parent.caller and self._ensemble.name,
            sink=partial(self._collect, index, inputs.origin, self._responses[index]),
        )
        try:
            router.find(step.model_name, step.model_version).adapt(child.inputs)
            if parent.trace is not None:
                child.follow(parent.trace)
            router.submit(child)
        except InferenceError as error:
            child.fail(restate(error))

    def _collect(self, index: int, origin: Origin, earlier: int, response: Response) -> None:
        """`earlier` is the number of responses that the step gave before this run."""
        if response.last:
            self._times.add(self._children.pop(index), monotonic_ns())
        if self._request.done:
            return
        if response.error is not None:
            return self.finish(Response([], error=self._ensemble.blame(response.error)))
        # Within a stream, a run that sends nothing counts as one response that omits everything.
        was_silent = self._responses[index] == earlier and self._plan.steps[index].streamed
        if not response.empty or was_silent:
            self._pass_on(index, origin, response)
        # A stream is not paused while its reader waits for another input, so its values pile up.
        if any(inbox.heap_bytes > MOST_HELD_BYTES for inbox in self._inboxes):
            error = too_far_behind(self._plan.steps[index].model_name, MOST_HELD_BYTES)
            return self.finish(Response([], error=self._ensemble.blame(error)))
        self._advance()
