"""A function as a model: it takes inputs by name, and returns or yields outputs by name.

Where the scheduler makes batches, one call gets the joined rows of all requests that have the same
layout, as with `pb_utils.batched`, and each of them gets its own rows of whatever comes back.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial, partialmethod
from typing import Any

import numpy as np

import triton_python_backend_utils as pb_utils
from triton_python_backend_utils._batched import Groups, Signature

Requests = list[pb_utils.InferenceRequest]
_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_PYTHON_NUMBERS = (list, tuple, bool, int, float)


def as_model(added: Any, is_async: bool) -> Any:
    """What has the hooks."""
    if callable(getattr(added, "execute", None)):
        return added
    if isinstance(added, partial) and _is_triton_class(added.func):
        kind: Any = added.func
        build = partialmethod(kind.__init__, *added.args, **added.keywords)
        return type(kind.__name__, (kind,), {"__init__": build})
    return (AsyncFunctionModel if is_async else FunctionModel)(added)


class _Function:
    def __init__(self, added: Callable[..., Any]) -> None:
        self._function = added
        # Only the hooks that exist are declared, since the host acts on their being there.
        for hook in ("after_fork", "is_ready", "sequence_expired", "finalize"):
            if callable(getattr(_unwrapped(added), hook, None)):
                setattr(self, hook, partial(self._forward, hook))

    def initialize(self, args: dict[str, str]) -> None:
        if inspect.isclass(_unwrapped(self._function)):
            self._function = self._function()
        config = json.loads(args["model_config"])
        self._name = f"model '{config['name']}'"
        self._streams = pb_utils.using_decoupled_model_transaction_policy(config)
        self._types = {
            output["name"]: pb_utils.triton_string_to_numpy(output["data_type"])
            for output in config["output"]
            if output["data_type"] != "TYPE_BF16"
        }
        has_sequences = "sequence_batching" in config
        self._signature = Signature.of(
            self._function,
            self._name,
            joins=config["max_batch_size"] > 0 and (has_sequences or "dynamic_batching" in config),
            refuses_others=not (config["input"] or has_sequences),
        )

    def _forward(self, hook: str, *arguments: Any) -> Any:
        return getattr(self._function, hook)(*arguments)

    def _answer(self, batch: Groups, group: list[int], outputs: Any) -> None:
        if type(outputs) is not dict and (problem := self._problem_with(outputs)):
            if inspect.iscoroutine(outputs):
                outputs.close()
            raise pb_utils.TritonModelException(f"{self._name} has returned {problem}")
        if self._types and isinstance(outputs, Mapping):
            outputs = {name: self._typed(name, value) for name, value in outputs.items()}
        batch.answer(group, outputs)

    def _problem_with(self, outputs: Any) -> str:
        """A wrapper, such as a lambda, hides from the host what kind of function it calls."""
        if inspect.isawaitable(outputs):
            return "a coroutine; add an `async def` that awaits it"
        if not isinstance(outputs, (Iterator, AsyncIterator)):
            return ""
        if self._streams or isinstance(outputs, AsyncIterator):
            return "a stream; add a generator, plain or async as that is, that yields its items"
        return "a stream, which needs `model_transaction_policy { decoupled: true }` in its config"

    def _typed(self, name: str, value: Any) -> Any:
        """Python's own numbers have no width, so they take the one that the config declares."""
        if type(value) not in _PYTHON_NUMBERS or name not in self._types:
            return value
        declared = np.dtype(self._types[name])
        with suppress(ValueError):  # what is no array is refused later, by its name
            array = np.asarray(value)
            if array.dtype.kind in "biuf" and not (array.size and declared.kind == "O"):
                typed = array.astype(declared)
                return typed if declared.kind == "f" or np.array_equal(typed, array) else array
        return value


class FunctionModel(_Function):
    def execute(self, requests: Requests) -> list[pb_utils.InferenceResponse] | None:
        batch = Groups(requests, self._signature)
        streams = _Streams(batch, requests) if self._streams else None
        for group in batch.groups:
            with batch.isolating(group), ExitStack() as cleanup:
                returned = self._function(**batch.join(group))
                if streams is None or not isinstance(returned, Iterator):
                    self._answer(batch, group, returned)
                    continue
                if inspect.isgenerator(returned):
                    cleanup.callback(returned.close)
                for outputs in returned:
                    self._answer(batch, group, outputs)
                    if not streams.send(group):
                        break
                streams.end(group)
        return batch.responses() if streams is None else streams.end_all()


class AsyncFunctionModel(_Function):
    async def execute(self, requests: Requests) -> list[pb_utils.InferenceResponse] | None:
        import asyncio

        batch = Groups(requests, self._signature)
        streams = _Streams(batch, requests) if self._streams else None
        for group in batch.groups:
            with batch.isolating(group):
                async with AsyncExitStack() as cleanup:
                    returned = self._function(**batch.join(group))
                    returned = await returned if inspect.isawaitable(returned) else returned
                    if streams is None or not isinstance(returned, AsyncIterator):
                        self._answer(batch, group, returned)
                        continue
                    if inspect.isasyncgen(returned):
                        cleanup.push_async_callback(returned.aclose)
                    async for outputs in returned:
                        self._answer(batch, group, outputs)
                        if not streams.send(group):
                            break
                        await asyncio.sleep(0)  # a stream that is ahead of its reader waits here
                    streams.end(group)
        return batch.responses() if streams is None else streams.end_all()


class _Streams:
    """The senders of a batch. What the batch holds for a request when it ends is its last word."""

    def __init__(self, batch: Groups, requests: Requests) -> None:
        self._batch = batch
        self._open = {
            place: request.get_response_sender() for place, request in enumerate(requests)
        }

    def send(self, group: list[int]) -> bool:
        """Says whether anybody in the group still listens."""
        for place in group:
            response = self._batch.take(place)
            if place in self._open:
                self._open[place].send(response)
                if self._open[place].is_cancelled():
                    self.end([place])
        return any(place in self._open for place in group)

    def end(self, group: list[int]) -> None:
        for place in group:
            if (sender := self._open.pop(place, None)) is not None:
                sender.send(self._batch.take(place), _FINAL)

    def end_all(self) -> Any:
        self.end(list(self._open))


def _is_triton_class(value: Any) -> bool:
    return inspect.isclass(value) and callable(getattr(value, "execute", None))


def _unwrapped(added: Any) -> Any:
    """`partial(Net, size=3)` is a class with its arguments."""
    return _unwrapped(added.func) if isinstance(added, partial) else added
