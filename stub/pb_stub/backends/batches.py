"""How every built-in backend serves a batch: its requests are joined, run once and split.

A lone request's inputs are not copied. No request's answer depends on its neighbours: where a
batch cannot run as one, each of its requests runs alone, and only those at fault fail.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pb_stub.backends import ragged
from pb_stub.backends.settings import Config
from triton_python_backend_utils import InferenceRequest, InferenceResponse, Tensor, TritonError

# Takes a batch's inputs and the names of the outputs that are wanted, and gives at least those.
Forward = Callable[[dict[str, Any], list[str]], Mapping[str, Any]]


class ArrayLibrary:
    """NumPy. A backend overrides these methods to compute on other arrays, or on a device.

    Besides them, an array needs only `shape`, `reshape(shape)` and slices of its first axis.
    """

    def read(self, tensor: Tensor) -> Any:
        """A request's input, where it lies. An exception fails only that request."""
        return tensor.as_numpy(copy=False)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """A `batch_input`, which is computed on the CPU."""
        return array

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return np.concatenate(arrays)

    def write(self, name: str, array: Any) -> Tensor:
        """One request's part of an output."""
        return Tensor(name, np.atleast_1d(array))


def describe_failure(error: Exception) -> TritonError:
    """A ValueError is the caller's fault, and any other is the model's."""
    code = TritonError.INVALID_ARG if isinstance(error, ValueError) else TritonError.INTERNAL
    return TritonError(str(error), code)


@dataclass
class _Member:
    """One request of a batch."""

    inputs: dict[str, Any]
    wanted: set[str]
    response: InferenceResponse | None = None

    @property
    def rows(self) -> int:
        return int(next(iter(self.inputs.values())).shape[0])

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise ValueError(f"input '{name}' is needed, as a source_input in the config")
        return tuple(self.inputs[name].shape)


class BatchRunner:
    """Turns a backend's `forward` into a model's `execute`.

    `forward` gets the requests' inputs, a sequence's controls and state among them, and each
    `batch_input`. A ragged input comes flat. The outputs of implicit state are always wanted.

    Pass `repeatable=False` if `forward` remembers its calls. A batch that fails then fails whole,
    since a second run would count a request twice, and put it in another's row.
    """

    def __init__(
        self,
        config: Config,
        forward: Forward,
        library: ArrayLibrary | None = None,
        *,
        describe: Callable[[Exception], TritonError] = describe_failure,
        repeatable: bool = True,
    ) -> None:
        self._forward = forward
        self._library = library or ArrayLibrary()
        self._describe = describe
        self._repeatable = repeatable
        self._ragged = ragged.flat_inputs(config)
        self._batch_inputs = ragged.batch_inputs(config)
        self._batch_outputs = ragged.batch_outputs(config)
        states = config.get("sequence_batching", {}).get("state", ())
        self._states = {state["output_name"] for state in states}

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse | None]:
        members = [self._read(request) for request in requests]
        readable = [member for member in members if member.response is None]
        if len(readable) < len(members) and not self._repeatable:
            error = TritonError("the batch did not run: another of its requests cannot be read")
            _fail(readable, error)
        elif readable:
            self._answer(readable)
        return [member.response for member in members]

    def _read(self, request: InferenceRequest) -> _Member:
        member = _Member({}, request.requested_output_names() | self._states)
        try:
            member.inputs = {each.name(): self._library.read(each) for each in request.inputs()}
        except Exception as error:
            _fail([member], self._describe(error))
        return member

    def _answer(self, batch: list[_Member]) -> None:
        try:
            self._run(batch)
            return
        except Exception as error:  # the libraries' errors have no common base
            if len(batch) == 1 or not self._repeatable:
                _fail(batch, self._describe(error))
                return
        # This is outside the handler, whose traceback would keep the joined inputs in memory.
        for member in batch:
            self._answer([member])

    def _run(self, batch: list[_Member]) -> None:
        wanted = sorted(set().union(*(member.wanted for member in batch)))
        outputs = self._forward(self._join(batch), wanted)
        parts = {name: self._split(name, outputs[name], batch) for name in wanted}
        write = self._library.write
        for index, member in enumerate(batch):
            tensors = [write(name, parts[name][index]) for name in wanted if name in member.wanted]
            member.response = InferenceResponse(tensors)

    def _join(self, batch: list[_Member]) -> dict[str, Any]:
        names = batch[0].inputs.keys()
        if any(member.inputs.keys() != names for member in batch):
            raise ValueError("the requests of a batch must have the same inputs")
        joined = {}
        for name in names:
            arrays = [member.inputs[name] for member in batch]
            if name in self._ragged:
                arrays = [array.reshape((-1,)) for array in arrays]
            joined[name] = arrays[0] if len(arrays) == 1 else self._library.concatenate(arrays)
        for name, extra in self._batch_inputs.items():
            values = extra.values([member.shape(extra.source) for member in batch])
            joined[name] = self._library.from_numpy(values)
        return joined

    def _split(self, name: str, array: Any, batch: list[_Member]) -> list[Any]:
        if output := self._batch_outputs.get(name):
            shapes = [output.shape(member.shape(output.source)) for member in batch]
            counts = ragged.element_counts(shapes)
            flat = array.reshape((-1,))
            if flat.shape[0] != sum(counts):
                raise RuntimeError(
                    f"output '{name}' has {flat.shape[0]} elements, but its batch_output needs"
                    f" {sum(counts)}, to follow the shape of input '{output.source}'"
                )
            pieces = _cut(flat, counts)
            return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        if len(batch) == 1:
            return [array]
        rows = [member.rows for member in batch]
        if tuple(array.shape[:1]) != (sum(rows),):
            raise RuntimeError(
                f"output '{name}' has the shape {list(array.shape)},"
                f" but the batch has {sum(rows)} rows"
            )
        return _cut(array, rows)


def _cut(array: Any, lengths: list[int]) -> list[Any]:
    return [array[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _fail(batch: list[_Member], error: TritonError) -> None:
    for member in batch:
        member.response = InferenceResponse(error=error)
