"""`batched`: an execute() that sees arrays, not requests.

Row i of every output belongs to whoever sent row i of the inputs. That is checked for a
lone request too, so a mistake shows in the first test and not under load.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.errors import InferenceError
from triton_python_backend_utils._errors import TritonError, TritonModelException
from triton_python_backend_utils._logger import Logger
from triton_python_backend_utils._request import InferenceRequest
from triton_python_backend_utils._response import InferenceResponse
from triton_python_backend_utils._tensor import Tensor


def batched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `def execute(self, X): return {"Y": X * 2}` into an ordinary `execute`.

    The function gets the inputs that it names, joined along their first axis, and returns
    outputs by name with as many rows. Give an optional input a default. Requests whose other
    dimensions differ are separate calls. It may be `async`. Triton has no such function.
    """
    parameters = list(inspect.signature(function).parameters.values())

    def execute(*arguments: Any) -> list[InferenceResponse]:
        batch = _Batch(arguments[-1], parameters[len(arguments) - 1 :])
        for group in batch.groups:
            with batch.isolating(group):
                batch.answer(group, function(*arguments[:-1], **batch.join(group)))
        return batch.responses()

    async def execute_async(*arguments: Any) -> list[InferenceResponse]:
        batch = _Batch(arguments[-1], parameters[len(arguments) - 1 :])
        for group in batch.groups:
            with batch.isolating(group):
                batch.answer(group, await function(*arguments[:-1], **batch.join(group)))
        return batch.responses()

    wrapper = execute_async if inspect.iscoroutinefunction(function) else execute
    wrapper.__doc__ = function.__doc__
    return wrapper


def to_tensors(outputs: Any, returner: str) -> list[Tensor]:
    if not isinstance(outputs, Mapping):
        raise TritonModelException(
            f'{returner} must return outputs by name, as in {{"Y": array}},'
            f" not {type(outputs).__name__}"
        )
    return [Tensor(name, np.asarray(value)) for name, value in outputs.items()]


class _Batch:
    """A group is a list of positions in the batch."""

    def __init__(self, requests: list[InferenceRequest], parameters: list[Parameter]) -> None:
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        names = {each.name for each in named}
        required = {each.name for each in named if each.default is each.empty}
        self._inputs: list[dict[str, Array]] = []
        self._rows: list[int] = []
        self._responses: dict[int, InferenceResponse] = {}
        groups: dict[object, list[int]] = {}
        for position, request in enumerate(requests):
            tensors = request.inputs()
            tensors = [t for t in tensors if takes_all or t.name() in names]
            self._inputs.append(arrays := {t.name(): t.as_numpy() for t in tensors})
            rows = {tuple(tensor.shape()[:1]) for tensor in tensors or request.inputs()}
            self._rows.append(rows.pop()[0] if len(rows) == 1 and () not in rows else -1)
            if missing := required - arrays.keys():
                self._refuse(
                    position,
                    f"a batched execute() takes inputs by name, and needs '{min(missing)}', but"
                    f" the request has {[tensor.name() for tensor in request.inputs()]}",
                )
            elif self._rows[-1] < 0:
                shapes = {tensor.name(): tensor.shape() for tensor in tensors}
                problem = f"a batched model's inputs share a first dimension, but came as {shapes}"
                self._refuse(position, problem)
            else:
                layout = frozenset((name, a.dtype, a.shape[1:]) for name, a in arrays.items())
                groups.setdefault(layout, []).append(position)
        self.groups = list(groups.values())

    def _refuse(self, position: int, problem: str) -> None:
        error = TritonError(problem, TritonError.INVALID_ARG)
        self._responses[position] = InferenceResponse(error=error)

    def join(self, group: list[int]) -> dict[str, Array]:
        first = self._inputs[group[0]]
        if len(group) == 1:
            return first
        return {name: np.concatenate([self._inputs[i][name] for i in group]) for name in first}

    def answer(self, group: list[int], outputs: Any) -> None:
        tensors = to_tensors(outputs, "a batched execute()")
        total = sum(self._rows[position] for position in group)
        for tensor in tensors:
            if tensor.shape()[:1] != [total]:
                raise TritonModelException(
                    f"output '{tensor.name()}' has the shape {tensor.shape()}, but its first"
                    f" dimension must be {total}, like that of the inputs"
                )
        start = 0
        for position in group:
            rows = slice(start, start := start + self._rows[position])
            # The function may refill its buffer for the next group, before this one is sent.
            take = np.asarray if group is self.groups[-1] else np.array
            parts = [Tensor(tensor.name(), take(tensor.as_numpy()[rows])) for tensor in tensors]
            self._responses[position] = InferenceResponse(parts)

    @contextmanager
    def isolating(self, group: list[int]) -> Iterator[None]:
        """A shape that the function cannot take must not fail the requests of other groups."""
        try:
            yield
        except Exception as exception:
            if len(group) == len(self._inputs):
                raise
            import traceback

            error = TritonError(f"{type(exception).__name__}: {exception}")
            error._cause = InferenceError(error.message(), traceback=traceback.format_exc())
            Logger.log_error(str(error._cause))
            self._responses.update(dict.fromkeys(group, InferenceResponse(error=error)))

    def responses(self) -> list[InferenceResponse]:
        return [self._responses[position] for position in range(len(self._inputs))]
