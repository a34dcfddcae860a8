"""`batched`: an execute() that sees arrays, not requests.

Row i of every output belongs to whoever sent row i of the inputs. That is checked for a
lone request too, so a mistake shows in the first test and not under load.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.errors import InferenceError
from triton_python_backend_utils._errors import TritonError, TritonModelException
from triton_python_backend_utils._logger import Logger
from triton_python_backend_utils._request import InferenceRequest
from triton_python_backend_utils._response import InferenceResponse
from triton_python_backend_utils._tensor import Tensor, to_numpy


def batched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `def execute(self, X): return {"Y": X * 2}` into an ordinary `execute`.

    The function gets the inputs that it names, joined along their first axis, and returns
    outputs by name with as many rows. Give an optional input a default. Requests whose other
    dimensions differ are separate calls. It may be `async`. Triton has no such function.
    """
    # With a `self` before the requests, and without.
    signatures = [Signature.of(function, "a batched execute()", skipped=n) for n in (0, 1)]

    def execute(*arguments: Any) -> list[InferenceResponse]:
        batch = Groups(arguments[-1], signatures[len(arguments) - 1])
        for group in batch.groups:
            with batch.isolating(group):
                batch.answer(group, function(*arguments[:-1], **batch.join(group)))
        return batch.responses()

    async def execute_async(*arguments: Any) -> list[InferenceResponse]:
        batch = Groups(arguments[-1], signatures[len(arguments) - 1])
        for group in batch.groups:
            with batch.isolating(group):
                batch.answer(group, await function(*arguments[:-1], **batch.join(group)))
        return batch.responses()

    wrapper = execute_async if inspect.iscoroutinefunction(function) else execute
    wrapper.__doc__ = function.__doc__
    return wrapper


@dataclass(frozen=True)
class Signature:
    """How a function takes its inputs."""

    who: str  # as errors name it
    names: frozenset[str] | None  # None where it takes any
    required: frozenset[str]
    joins: bool  # or else each request is a call of its own, with any shapes
    refuses_others: bool  # or else it goes without the inputs that it does not name

    @staticmethod
    def of(
        function: Callable[..., Any],
        who: str,
        *,
        skipped: int = 0,
        joins: bool = True,
        refuses_others: bool = False,
    ) -> Signature:
        try:
            parameters = list(inspect.signature(function).parameters.values())[skipped:]
        except ValueError:  # a native function may not say
            parameters = [Parameter("inputs", Parameter.VAR_KEYWORD)]
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        names = None if takes_all else frozenset(each.name for each in named)
        required = frozenset(each.name for each in named if each.default is each.empty)
        return Signature(who, names, required, joins, refuses_others)


def _to_tensors(outputs: Any, returner: str) -> list[Tensor]:
    if not isinstance(outputs, Mapping):
        raise TritonModelException(
            f'{returner} must return outputs by name, as in {{"Y": array}},'
            f" not {type(outputs).__name__}"
        )
    return [_to_tensor(name, value) for name, value in outputs.items()]


def _to_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        return Tensor(name, value)
    if isinstance(value, Tensor):  # from a BLS call, say
        return Tensor(name, to_numpy(value))
    if getattr(value, "requires_grad", False) is True:
        value = value.detach()  # PyTorch exports no tensor that records gradients
    try:
        return Tensor(name, _to_array(value))
    except (TypeError, ValueError) as error:
        if hasattr(value, "__dlpack__"):  # in BF16, or on a GPU
            return Tensor.from_dlpack(name, value)
        raise TritonModelException(f"output '{name}' cannot be made an array: {error}") from None


def _to_array(value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        return np.array(value, object)  # NumPy's own string types would drop trailing NULs
    # Any other object would be sent as its `str`.
    if array.dtype == object and not all(isinstance(leaf, (str, bytes)) for leaf in array.flat):
        kinds = " and ".join(sorted({type(leaf).__name__ for leaf in array.flat}))
        raise TypeError(f"it holds {kinds}" if array.ndim else f"it is a {kinds}")
    return array


class Groups:
    """A group is a list of positions in the batch."""

    def __init__(self, requests: list[InferenceRequest], signature: Signature) -> None:
        self._signature = signature
        self._inputs: list[dict[str, Array]] = []
        self._rows: dict[int, int] = {}
        self._responses: dict[int, InferenceResponse] = {}
        who, names = signature.who, signature.names
        groups: dict[object, list[int]] = {}
        for position, request in enumerate(requests):
            given = request.inputs()
            tensors = [t for t in given if names is None or t.name() in names]
            self._inputs.append(arrays := {t.name(): t.as_numpy() for t in tensors})
            if missing := signature.required - arrays.keys():
                problem = f"{who} takes inputs by name, and needs '{min(missing)}'"
                self._refuse(position, f"{problem}, but the request has {_names(given)}")
            elif signature.refuses_others and len(tensors) < len(given):
                problem = f"{who} takes the inputs {sorted(names or ())}"
                self._refuse(position, f"{problem}, but the request has {_names(given)}")
            elif not signature.joins:
                groups[position] = [position]
            elif (rows := _rows_of(tensors or given)) is None:
                shapes = {tensor.name(): tensor.shape() for tensor in tensors}
                problem = f"a batched model's inputs share a first dimension, but came as {shapes}"
                self._refuse(position, problem)
            else:
                self._rows[position] = rows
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
        tensors = _to_tensors(outputs, self._signature.who)
        if not self._signature.joins:
            self._responses[group[0]] = InferenceResponse(tensors)
            return
        total = sum(self._rows[position] for position in group)
        for tensor in tensors:
            if tensor.shape()[:1] != [total]:
                raise TritonModelException(
                    f"output '{tensor.name()}' has the shape {tensor.shape()}, but its first"
                    f" dimension must be {total}, like that of the inputs"
                )
        start, arrays = 0, {tensor.name(): to_numpy(tensor) for tensor in tensors}
        for position in group:
            rows = slice(start, start := start + self._rows[position])
            # The function may refill its buffer for the next group, before this one is sent.
            take = np.asarray if group is self.groups[-1] else np.array
            parts = [Tensor(name, take(array[rows])) for name, array in arrays.items()]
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

    def take(self, position: int) -> InferenceResponse | None:
        """For a stream: what has been answered since the last time."""
        return self._responses.pop(position, None)

    def responses(self) -> list[InferenceResponse]:
        return [self._responses[position] for position in range(len(self._inputs))]


def _names(tensors: list[Tensor]) -> list[str]:
    return [tensor.name() for tensor in tensors]


def _rows_of(tensors: list[Tensor]) -> int | None:
    rows = {tuple(tensor.shape()[:1]) for tensor in tensors}
    return rows.pop()[0] if len(rows) == 1 and () not in rows else None
