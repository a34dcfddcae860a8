"""The requests to one version of a model: once to see the answers, then again to measure."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from itertools import islice

from pb_runtime.arena.block import Array
from pb_runtime.arguments import CallOptions, make_request
from pb_runtime.cli.smoke.expectations import mismatch
from pb_runtime.cli.smoke.findings import Measurement, ModelFindings, Trial, ms_since, preview
from pb_runtime.cli.smoke.input_data import Content, InputStep
from pb_runtime.cli.smoke.inputs import make_inputs
from pb_runtime.cli.smoke.plan import SmokePlan
from pb_runtime.engine import Engine
from pb_runtime.errors import Code, DeadlineExceeded, InferenceError
from pb_runtime.linux import private_bytes
from pb_runtime.results import Result, Stream
from pb_runtime.snapshots import ModelInfo, ModelSnapshot, VersionSnapshot
from pb_runtime.wire.device_array import to_numpy

# Some streams never end.
MOST_RESPONSES = 1000
# Unless --repeat says otherwise.
_REPEAT_SECONDS = 0.05
_FEWEST_REPEATS, _MOST_REPEATS = 4, 100
_TOO_SLOW_TO_REPEAT_MS = 1000
_LEAK_BYTES = 1 << 20
# A stub's error says where it hung, so it goes first. The call's own is for a wait in a queue.
_CALL_GRACE_SECONDS = 3.0


@dataclass
class _Request:
    inputs: dict[str, Array]
    options: CallOptions
    expected: dict[str, Array | Content]


class Trials:
    def __init__(
        self, engine: Engine, model: ModelInfo, plan: SmokePlan, found: ModelFindings
    ) -> None:
        self.compared: set[str] = set()  # the expected outputs that this model answered for
        self._engine = engine
        self._model = model
        self._plan = plan
        self._found = found
        self._is_endless = False
        given = {*plan.given, *(name for step in plan.steps() for name in step.inputs)}
        self._given = given & set(model.inputs or given)
        self._is_addressed = bool(self._given or not given)

    def run(self) -> None:
        found = self._found
        try:
            requests = list(self._requests())
        except (MemoryError, ValueError) as error:
            problem = InferenceError(f"cannot make the inputs: {error}", Code.INVALID_ARG)
            return found.fail("infer", problem)
        started = time.perf_counter()
        for request in requests:
            try:
                self._try(request)
            except InferenceError as error:
                return self._explain(error, request)
        quick = ms_since(started) < _TOO_SLOW_TO_REPEAT_MS and not self._is_endless
        if found.passed and (quick if self._plan.repeats is None else self._plan.repeats):
            try:
                self._measure(requests)
            except InferenceError as error:
                found.fail("repeat", error)

    def _requests(self) -> Iterator[_Request]:
        plan, sequence_id = self._plan, _sequence_id(_steps(self._engine.snapshot(), self._model))
        # A start, a middle and an end each take their own branch in a model.
        made_up = [[InputStep()] * (3 if sequence_id else 1)]
        sequences = plan.sequences if self._is_addressed and plan.sequences else made_up
        for steps in sequences:
            for number, step in enumerate(steps, 1):
                options: CallOptions = {
                    "version": self._model.version,
                    "parameters": plan.parameters,
                }
                if sequence_id:
                    options["sequence_id"] = sequence_id
                    options["sequence_start"] = number == 1
                    options["sequence_end"] = number == len(steps)
                expected: dict[str, Array | Content] = dict(step.expected)
                if self._is_addressed and steps is sequences[-1] and number == len(steps):
                    expected |= plan.expected
                yield _Request(make_inputs(self._model, plan, step), options, expected)

    def _send(self, request: _Request) -> closing[Stream]:
        """A single response is a stream of length one."""
        engine = self._engine
        made, _ = make_request(engine, self._model.name, request.inputs, request.options)
        made.is_decoupled = self._model.decoupled
        seconds = self._plan.request_seconds
        call = engine.start(made, seconds and seconds + _CALL_GRACE_SECONDS)
        return closing(Stream(engine, engine, call, ()))

    def _try(self, request: _Request) -> None:
        self._found.requests.append(trial := Trial(self._model.version, preview(request.inputs)))
        parts: dict[str, list[Array]] = {name: [] for name in request.expected}
        started = time.perf_counter()
        try:
            limit = time_limit(self._engine, self._plan.request_seconds)
            with limit, self._send(request) as stream:
                for result in stream:
                    if len(trial.responses) == MOST_RESPONSES:
                        self._is_endless = True
                        self._note(f"The stream was cancelled at {MOST_RESPONSES} responses.")
                        break
                    self._keep(result, trial, parts)
        finally:
            trial.infer_ms = ms_since(started)
        for name, expected in request.expected.items():
            if parts[name] or name in self._model.outputs:
                self.compared.add(name)
                if problem := mismatch(parts[name], expected, self._plan):
                    number = len(self._found.requests)
                    error = InferenceError(f"request {number}: output '{name}' {problem}")
                    self._found.fail("expect", error)
                else:
                    trial.as_expected.append(name)

    def _keep(self, result: Result, trial: Trial, parts: dict[str, list[Array]]) -> None:
        arrays = {name: to_numpy(array) for name, array in result.items()}
        trial.responses.append(preview(arrays))
        for name in parts.keys() & arrays.keys():
            parts[name].append(arrays[name].copy())

    def _explain(self, error: InferenceError, request: _Request) -> None:
        self._found.fail("infer", error)
        if self._model.decoupled and isinstance(error, DeadlineExceeded):
            self._note("A stream ends only when the model sends the FINAL flag.")
        if not request.inputs:
            self._note("It declares no inputs, so it got none: pass --input NAME=FILE.npy.")
        elif made_up := [name for name in request.inputs if name not in self._given]:
            self._note(f"The values of {', '.join(made_up)} were made up; --input gives real ones.")
        if not self._plan.parameters and _reads_parameters(self._model, error):
            self._note("It reads the request's parameters; --parameter NAME=VALUE gives one.")

    def _note(self, text: str) -> None:
        if text not in self._found.notes:
            self._found.notes.append(text)

    def _measure(self, requests: list[_Request]) -> None:
        asked = self._plan.repeats
        deadline = time.perf_counter() + _REPEAT_SECONDS
        times: list[tuple[float, float, float]] = []
        pids = self._pids()
        memory = [self._memory(pids)]
        for repeat in range(1, (asked or _MOST_REPEATS) + 1):
            times += map(self._time, requests)
            memory.append(self._memory(pids))
            if not asked and repeat >= _FEWEST_REPEATS and time.perf_counter() > deadline:
                break
        total, model, queue = (statistics.median(column) for column in zip(*times, strict=True))
        queue = min(queue, total)
        model = min(model, total - queue)  # an ensemble's branches overlap
        measured = Measurement(self._model.version, repeat, round(total, 3), memory[-1] - memory[0])
        if not self._model.decoupled:  # a stream's work may be outside execute()
            measured.model_ms, measured.queue_ms = round(model, 3), round(queue, 3)
            measured.runtime_ms = round(total - model - queue, 3)
        self._found.measurements.append(measured)
        middle = memory[len(memory) // 2]
        if min(middle - memory[0], memory[-1] - middle) > _LEAK_BYTES:
            self._note("Its memory kept growing, as with a leak; a larger --repeat shows more.")

    def _time(self, request: _Request) -> tuple[float, float, float]:
        """Milliseconds in all, in execute(), and waiting for a batch."""
        before = self._clocks()
        with time_limit(self._engine, self._plan.request_seconds):
            started = time.perf_counter()
            with self._send(request) as stream:
                for _ in islice(stream, MOST_RESPONSES):
                    pass
            total = (time.perf_counter() - started) * 1e3
        model, queue = (
            (now - then) / 1e6 for now, then in zip(self._clocks(), before, strict=True)
        )
        return total, model, queue

    def _clocks(self) -> tuple[int, int]:
        models = _steps(self._engine.snapshot(), self._model)
        # Without a delay to wait out, a request's time in the queue is the runtime's own.
        return (
            sum(model.statistics.compute_ns for model in models),
            sum(model.statistics.queue_ns for model in models if _waits_for_batches(model.info)),
        )

    def _pids(self) -> set[int]:
        """The processes that may work for this model. One that is restarting grows by itself."""
        models = self._engine.snapshot().values()
        return {pid for model in models for version in model.versions for pid in version.ready_pids}

    def _memory(self, pids: set[int]) -> int:
        """Their private memory, and the arena."""
        return sum(map(private_bytes, pids)) + self._engine.arena.usage()["used"]


def time_limit(engine: Engine, seconds: float | None) -> AbstractContextManager[None]:
    return engine.time_limit(seconds, f"overran the --timeout of {seconds or 0:g} s")


def _reads_parameters(model: ModelInfo, error: InferenceError) -> bool:
    """A guess, from the lines that failed and the model's sources. Parameters come as JSON."""
    texts = [error.traceback]
    with suppress(OSError):
        files = model.directory.glob(f"{model.version}/*.py")
        texts += (file.read_text(errors="replace") for file in files)
    return any(re.search(r"loads\(.*\.parameters\(\)", text) for text in texts)


def _steps(models: dict[str, ModelSnapshot], of: ModelInfo) -> list[VersionSnapshot]:
    """The versions that do a model's work: its own, or else those of its ensemble's steps."""
    if not models[of.name].steps:
        return [each for each in models[of.name].versions if each.info.version == of.version]
    parts = [version.info for name in models[of.name].steps for version in models[name].versions]
    return list({each.info: each for part in parts for each in _steps(models, part)}.values())


def _waits_for_batches(model: ModelInfo) -> bool:
    sequences = model.config.get("sequence_batching", {})
    batchers = (model.config.get("dynamic_batching"), *map(sequences.get, ("oldest", "direct")))
    return any(batcher and batcher["max_queue_delay_microseconds"] for batcher in batchers)


def _sequence_id(steps: list[VersionSnapshot]) -> int | str | None:
    """An id of the kind that the model, or a step of its ensemble, wants; if it wants one."""
    batchers = filter(None, (step.info.config.get("sequence_batching") for step in steps))
    # In an iterative sequence, one request is the whole sequence.
    batching = next((each for each in batchers if not each["iterative_sequence"]), None)
    if batching is None:
        return None
    controls = [each for tensor in batching["control_input"] for each in tensor["control"]]
    return "smoke" if any(each.get("data_type") == "TYPE_STRING" for each in controls) else 1
