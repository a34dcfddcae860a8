"""The inputs that the sequence batcher adds to a request: controls, and implicit state."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from pb_runtime import tensors
from pb_runtime.arena.arena import Arena
from pb_runtime.errors import Code, InferenceError
from pb_runtime.loop.workers import Line
from pb_runtime.repository import Config
from pb_runtime.request import Request
from pb_runtime.scheduling.samples import read_sample
from pb_runtime.scheduling.slots import Sequence
from pb_runtime.wire import dtypes
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import SEQUENCE_END, SEQUENCE_START
from pb_runtime.wire.tensor import WireTensor, prepare

_FLAG_TYPES = {"int32_false_true": np.int32, "fp32_false_true": np.float32, "bool_false_true": bool}
_CORRID = "CONTROL_SEQUENCE_CORRID"


class Controls:
    def __init__(self, config: Config) -> None:
        self._shape = (1, 1) if config["max_batch_size"] else (1,)
        self._flags: dict[str, list[WireTensor]] = {}  # by kind: the tensors for false and for true
        self._id: tuple[str, str] | None = None  # the name and type of the CORRID input
        for entry in config["sequence_batching"]["control_input"]:
            for control in entry["control"]:
                if control["kind"] == _CORRID:
                    self._id = (entry["name"], dtypes.from_config(control["data_type"]))
                for field, dtype in _FLAG_TYPES.items():
                    if control[field]:
                        self._flags[control["kind"]] = [
                            prepare(entry["name"], np.full(self._shape, value, dtype))[0]
                            for value in control[field]
                        ]

    def check(self, request: Request) -> None:
        """Refuse an id that the CORRID input cannot hold."""
        if self._id is None:
            return
        dtype, value = self._id[1], request.correlation_id
        if dtype == "BYTES":
            fits = len(str(value).encode(errors="replace")) <= 1024
        else:
            fits = isinstance(value, int) and value <= np.iinfo(dtypes.to_numpy(dtype)).max
        if not fits:
            raise InferenceError(
                f"sequence id {value!r} does not fit the {dtype} control input"
                f" '{self._id[0]}' of model '{request.model_name}'",
                Code.INVALID_ARG,
            )

    def inputs(self, request: Request, ready: bool) -> list[WireTensor]:
        values = {
            "CONTROL_SEQUENCE_START": bool(request.flags & SEQUENCE_START),
            "CONTROL_SEQUENCE_END": bool(request.flags & SEQUENCE_END),
            "CONTROL_SEQUENCE_READY": ready,
        }
        inputs = [pair[values[kind]].alias(pair[0].name) for kind, pair in self._flags.items()]
        if self._id is not None:
            name, dtype = self._id
            value = request.correlation_id or ("" if dtype == "BYTES" else 0)
            inputs.append(prepare(name, np.full(self._shape, value, dtypes.to_numpy(dtype)))[0])
        return inputs


class States:
    """A sequence's state is a dict of tensors, by the name under which the model receives each."""

    def __init__(self, config: Config, directory: Path, arena: Arena, cpu_only: bool) -> None:
        self._cpu_arena = arena if cpu_only else None
        declared = config["sequence_batching"]["state"]
        batch = (1,) if config["max_batch_size"] else ()
        self.input_of = {state["output_name"]: state["input_name"] for state in declared}
        self._published = {output["name"] for output in config["output"]}
        self.initial: dict[str, WireTensor] = {}
        for state in declared:
            name, dtype = state["input_name"], dtypes.from_config(state["data_type"])
            (initial,) = state["initial_state"] or [state]
            shape = (*batch, *(1 if dim < 0 else dim for dim in initial["dims"]))
            if file := initial.get("data_file"):
                path = directory / "initial_state" / file
                self.initial[name] = read_sample(arena, path, name, dtype, shape)
            else:
                self.initial[name] = tensors.zeros(arena, name, dtype, shape)

    def take(self, response: Response) -> list[WireTensor]:
        """The outputs that are state, under their input names. Only the caller's stay behind."""
        outputs, input_of = response.outputs, self.input_of
        response.outputs = [
            t for t in outputs if t.name not in input_of or t.name in self._published
        ]
        return [
            tensor.alias(input_of[tensor.name]) for tensor in outputs if tensor.name in input_of
        ]

    def copy_for(self, state: list[WireTensor]) -> Callable[[], None] | None:
        """The slow work that must come before the model can get this state again, if any."""
        if self._cpu_arena is None or not tensors.any_on_device(state):
            return None
        return partial(tensors.move_to_cpu, self._cpu_arena, state)


class StateKeeper:
    """Stores the state in each of one sequence's responses, and sends the rest back."""

    def __init__(self, states: States, sequence: Sequence, line: Line) -> None:
        self._states = states
        self._sequence = sequence
        self._line = line

    def keep(self, request: Request, response: Response) -> None:
        taken = self._states.take(response)
        self._line.add(partial(self._store, request, response, taken), self._states.copy_for(taken))

    def _store(
        self,
        request: Request,
        response: Response,
        taken: list[WireTensor],
        failure: InferenceError | None,
    ) -> None:
        """If the state cannot be brought from its GPU, the sequence keeps the one that it had."""
        if failure is None:
            self._sequence.state.update((tensor.name, tensor) for tensor in taken)
        else:
            response.outputs, response.error = [], failure
        if request.order is not None:
            request.order.hold(request, response)
        else:
            request.deliver(response)
