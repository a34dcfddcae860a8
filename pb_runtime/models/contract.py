"""What a config promises about a model's tensors, and the checks that hold both sides to it.

Messages start with the phrases that Triton's clients match on. A model that
declares no inputs accepts any, and one that declares no outputs returns any.
Verdicts are cached by layout, since traffic repeats itself.
"""

from __future__ import annotations

import math
from typing import Any

from pb_runtime.errors import Code, InferenceError, MissingInput
from pb_runtime.log import log
from pb_runtime.repository import Config
from pb_runtime.request import Request
from pb_runtime.snapshots import Declared, Shape
from pb_runtime.wire import dtypes
from pb_runtime.wire.cache import bounded_cache
from pb_runtime.wire.codec import Response
from pb_runtime.wire.tensor import WireTensor

Layout = tuple[tuple[str, str, Shape], ...]

_MOST_WARNINGS = 256
_LONGEST_WARNED_NAME = 1024


# The outputs that are due, the batch size, what a batch must agree on, and the inputs' new shapes.
_Verdict = tuple[tuple[str, ...], int, object, tuple[tuple[int, Shape], ...]]


class _Refusal(Exception):
    def __init__(
        self, message: str, kind: type[InferenceError] = InferenceError, has_label: bool = True
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.has_label = has_label  # Triton starts most refusals with the request's id


class Contract:
    def __init__(self, config: Config, strict: bool) -> None:
        self.name: str = config["name"]
        self.max_batch_size: int = config["max_batch_size"]
        self.inputs = {entry["name"]: self._declare(entry) for entry in config["input"]}
        self.outputs = {entry["name"]: self._declare(entry) for entry in config["output"]}
        self._strict = strict
        self._warned: set[tuple[str, str]] = set()
        self._judge_request = bounded_cache(_layout_bytes)(self._judge_request_uncached)
        self._judge_response = bounded_cache(_layout_bytes)(self._judge_response_uncached)

    def admit(self, request: Request) -> None:
        """Check a request and fill in what the config implies, or raise InferenceError."""
        layout = []
        for tensor in request.inputs:
            layout.append((tensor.name, tensor.dtype, tensor.shape))
        try:
            request.outputs, request.batch_size, request.shapes, reshaped = self._judge_request(
                tuple(layout), request.outputs
            )
        except _Refusal as refusal:
            message = (request.label if refusal.has_label else "") + str(refusal)
            raise refusal.kind(message, Code.INVALID_ARG, model=self.name) from None
        for index, shape in reshaped:
            request.inputs[index].shape = shape

    def release(self, request: Request, response: Response, complete: bool) -> None:
        """Keep the outputs that were asked for. `complete` says that all of them are due now."""
        outputs, layout = response.outputs, []
        for tensor in outputs:
            layout.append((tensor.name, tensor.dtype, tensor.shape))
        try:
            kept = self._judge_response(tuple(layout), request.outputs, complete)
        except _Refusal as refusal:
            response.outputs, response.error = [], InferenceError(str(refusal))
            return
        if kept is not None:
            for index, shape in kept:
                outputs[index].shape = shape
            outputs[:] = [outputs[index] for index, _ in kept]

    def adapt(self, tensors: list[WireTensor], declared: dict[str, Declared]) -> None:
        """Add or drop a batch dimension of 1 where only one side of a connection batches."""
        for tensor in tensors:
            entry = declared.get(tensor.name)
            if entry is not None and len(tensor.shape) != len(entry.outer):
                batched = self.max_batch_size > 0
                shape = (1, *tensor.shape) if batched else tensor.shape[1:]
                if (batched or tensor.shape[:1] == (1,)) and _fits(shape, entry.outer):
                    tensor.shape = shape

    def _declare(self, entry: Config) -> Declared:
        batch = (-1,) if self.max_batch_size else ()
        inner = entry["reshape"]["shape"] if "reshape" in entry else entry["dims"]
        return Declared(
            dtypes.from_config(entry["data_type"]),
            (*batch, *entry["dims"]),
            (*batch, *inner),
            entry.get("optional", False),
            entry.get("allow_ragged_batch", False),
        )

    def _judge_request_uncached(self, layout: Layout, outputs: tuple[str, ...]) -> _Verdict:
        for name in outputs:
            if self.outputs and name not in self.outputs:
                raise self._unexpected("output", name, self.outputs)
        self._check_names([name for name, _, _ in layout])
        batch_size = self._batch_size(layout)
        reshaped, shapes = [], []
        for index, (name, dtype, shape) in enumerate(layout):
            entry = self.inputs.get(name)
            shapes.append((name, None if entry and entry.ragged else shape[1:]))
            if entry is None:
                continue
            if dtype != entry.dtype:
                raise _Refusal(
                    f"inference input '{name}' data-type is '{dtype}',"
                    f" but model '{self.name}' expects '{entry.dtype}'"
                )
            if not _fits(shape, entry.outer):
                note = "The first dimension is the batch." if self.max_batch_size else ""
                raise _Refusal(
                    f"unexpected shape for input '{name}' for model '{self.name}'."
                    f" Expected {_show(entry.outer)}, got {_show(shape)}. {note}"
                )
            if entry.inner != entry.outer:
                reshaped.append((index, to_inner(entry, shape)))
        wanted = tuple(dict.fromkeys(outputs or self.outputs))
        return wanted, batch_size, frozenset(shapes), tuple(reshaped)

    def _check_names(self, names: list[str]) -> None:
        given: set[str] = set()
        for name in names:
            if name in given:
                raise _Refusal(f"input '{name}' already exists in request")
            given.add(name)
        if not self.inputs:
            return
        required = [name for name, entry in self.inputs.items() if not entry.optional]
        missing = [name for name in required if name not in given]
        unknown = [name for name in names if name not in self.inputs]
        fewest, most = len(required), len(self.inputs)
        if unknown and fewest <= len(names) <= most:
            raise self._unexpected("input", unknown[0], self.inputs)
        if missing or unknown:
            count = f"{most} inputs"
            if fewest < most:
                count = f"number of inputs between {fewest} and {most}"
            problem = f"missing required input(s) {_show(missing)}"
            raise _Refusal(
                f"expected {count} but got {len(names)} inputs for model '{self.name}'. Got"
                f" input(s) {_show(names)}, but "
                + (problem if missing else f"the model has no input(s) {_show(unknown)}")
                + ".",
                MissingInput if missing else InferenceError,
            )

    def _batch_size(self, layout: Layout) -> int:
        if not self.max_batch_size or not layout:
            return 1
        for name, _, shape in layout:
            if not shape:
                problem = "has no shape but model requires batch dimension"
            elif shape[0] != layout[0][2][0]:
                problem = "batch size does not match other inputs"
            elif shape[0] == 0:
                problem = "has a batch size of 0, which must be at least 1"
            else:
                continue
            raise _Refusal(f"input '{name}' {problem} for '{self.name}'")
        name, _, shape = layout[0]
        if shape[0] > self.max_batch_size:
            raise _Refusal(
                f"inference request batch-size must be <= {self.max_batch_size} for '{self.name}',"
                f" but input '{name}' has the shape {_show(shape)}, whose first dimension is"
                " the batch"
            )
        return shape[0]

    def _unexpected(self, side: str, name: str, declared: dict[str, Declared]) -> _Refusal:
        return _Refusal(
            f"unexpected inference {side} '{name}' for model '{self.name}';"
            f" it has {_show(list(declared))}",
            has_label=False,
        )

    def _judge_response_uncached(
        self, layout: Layout, wanted: tuple[str, ...], complete: bool
    ) -> tuple[tuple[int, Shape], ...] | None:
        """Each output to keep and its shape, or None to keep them all as they are."""
        kept: dict[str, tuple[int, Shape]] = {}
        for index, (name, dtype, shape) in enumerate(layout):
            entry = self.outputs.get(name)
            if entry is None and self.outputs:
                self._object(name, "undeclared", f"is not among {_show(list(self.outputs))}")
            elif name in kept:
                self._object(name, "repeated", "came twice in one response")
            elif name in wanted or not wanted:
                kept[name] = (index, shape if entry is None else self._conform(name, dtype, shape))
        for name in wanted if complete else ():
            if name not in kept:
                self._object(name, "missing", "was requested, but did not come")
        unchanged = [(index, shape) for index, (_, _, shape) in enumerate(layout)]
        return None if list(kept.values()) == unchanged else tuple(kept.values())

    def _conform(self, name: str, dtype: str, shape: Shape) -> Shape:
        entry = self.outputs[name]
        if dtype != entry.dtype:
            self._object(name, "dtype", f"is declared {entry.dtype}, but came as {dtype}")
        if _fits(shape, entry.inner):
            return _reshape(shape, entry.inner, entry.outer)
        self._object(name, "shape", f"is declared {_show(entry.inner)}, but came as {_show(shape)}")
        return shape

    def _object(self, name: str, kind: str, problem: str) -> None:
        """Real models contradict their configs, and Triton lets them."""
        message = f"output '{name}' of model '{self.name}' {problem}"
        if self._strict:
            raise _Refusal(message)
        name = name[:_LONGEST_WARNED_NAME]
        if (name, kind) not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add((name, kind))
            log.warning("%s", message)


def to_inner(declared: Declared, shape: Shape) -> Shape:
    """The shape that the model sees, after the config's `reshape`."""
    return (
        _reshape(shape, declared.outer, declared.inner) if _fits(shape, declared.outer) else shape
    )


def _layout_bytes(arguments: tuple[Any, ...], verdict: object) -> int:
    layout, names = arguments[:2]
    return sum(64 + len(name) + 8 * len(shape) for name, _, shape in layout) + sum(
        8 + len(name) for name in names
    )


def _fits(shape: Shape, pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(
        allowed in (-1, size) for size, allowed in zip(shape, pattern, strict=True)
    )


def _reshape(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Variable dimensions carry over in order."""
    variable = (size for size, allowed in zip(shape, source, strict=True) if allowed == -1)
    result = tuple(next(variable, 1) if size == -1 else size for size in target)
    return result if math.prod(result) == math.prod(shape) else shape


def _show(items: Shape | list[str]) -> str:
    return "[" + ",".join(map(repr, items)) + "]"
