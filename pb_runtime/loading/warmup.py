"""`model_warmup`: the sample batches that each stub, or an ensemble, runs before real requests."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Callable
from functools import partial

from pb_runtime import tensors
from pb_runtime.arena.arena import Arena
from pb_runtime.errors import InferenceError, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.stub import Stub
from pb_runtime.loop.reactor import Reactor
from pb_runtime.models.contract import to_inner
from pb_runtime.models.model import Model
from pb_runtime.queues import SimpleQueue
from pb_runtime.repository import Config
from pb_runtime.request import NEW, Request, Sink
from pb_runtime.scheduling.samples import read_sample
from pb_runtime.wire import dtypes
from pb_runtime.wire.codec import Response
from pb_runtime.wire.structs import SEQUENCE_END, SEQUENCE_START
from pb_runtime.wire.tensor import WireTensor

# Runs this many requests with these inputs, and raises the first one's error.
Run = Callable[[list[WireTensor], int], None]


def warm_up(model: Model, stub: Stub, reactor: Reactor, arena: Arena) -> None:
    """Block until every sample has run. A sample's failure is the load's."""
    _run_samples(model, arena, partial(_run, model, stub, reactor))


def warm_up_ensemble(model: Model, reactor: Reactor, arena: Arena) -> None:
    """Block until every sample has passed through the steps, which count it as any request."""
    _run_samples(model, arena, partial(_run_steps, model, reactor))


def _run_samples(model: Model, arena: Arena, run: Run) -> None:
    for sample in model.config["model_warmup"]:
        try:
            inputs = [_make_input(model, arena, *entry) for entry in sample["inputs"].items()]
            for _ in range(max(sample["count"], 1)):
                run(inputs, max(sample["batch_size"], 1))
        except InferenceError as error:
            message = f"failed to run warmup sample '{sample['name']}': {error.message}"
            raise restate(error, message) from None


def _run_steps(model: Model, reactor: Reactor, inputs: list[WireTensor], count: int) -> None:
    outcomes: SimpleQueue[InferenceError | None] = SimpleQueue()

    def note(response: Response) -> None:
        if response.last:
            outcomes.put(response.error)

    with reactor.lock:
        for request in _requests(model, inputs, count, note):
            # For a step with a sequence batcher, each sample is a whole sequence.
            request.flags = SEQUENCE_START | SEQUENCE_END
            request.correlation_id = random.SystemRandom().randrange(1 << 30, 1 << 31)
            if model.closed:
                raise model.stopped_error()
            model.scheduler.submit(request)
    for error in [outcomes.get() for _ in range(count)]:
        if error is not None:
            raise restate(error)


def _requests(model: Model, inputs: list[WireTensor], count: int, sink: Sink) -> list[Request]:
    return [
        Request(
            model.name,
            [tensor.alias(tensor.name) for tensor in inputs],
            tuple(model.contract.outputs),
            model_version=model.version,
            is_decoupled=model.decoupled,
            sink=sink,
        )
        for _ in range(count)
    ]


def _make_input(model: Model, arena: Arena, name: str, setting: Config) -> WireTensor:
    dtype = dtypes.from_config(setting["data_type"])
    shape = tuple([1] * bool(model.config["max_batch_size"]) + setting["dims"])
    if file := setting.get("input_data_file"):
        tensor = read_sample(arena, model.directory / "warmup" / file, name, dtype, shape)
    elif setting.get("random_data") and dtype not in ("BYTES", "BOOL"):
        noise = os.urandom(math.prod(shape) * dtypes.ITEM_SIZE[dtype])
        tensor = tensors.from_bytes(arena, name, dtype, shape, noise)
    else:
        tensor = tensors.zeros(arena, name, dtype, shape)
    if declared := model.contract.inputs.get(name):
        tensor.shape = to_inner(declared, shape)
    return tensor


def _run(model: Model, stub: Stub, reactor: Reactor, inputs: list[WireTensor], count: int) -> None:
    errors: list[InferenceError] = []

    def note(response: Response) -> None:
        if response.error is not None:
            errors.append(response.error)

    requests = _requests(model, inputs, count, note)
    due = requests
    while due:
        with reactor.lock:
            stub.require_alive()
            batch = stub.session.execute(due)
        reactor.conditions.wait_until(partial(_is_over, batch, errors, stub))
        with reactor.lock:
            stub.require_alive()
            if errors:
                raise errors[0]
            due = [request for request in batch.requests if not request.done]
            for request in due:
                request.move_to(NEW)


def _is_over(batch: Batch, errors: list[InferenceError], stub: Stub) -> bool:
    """A batch may outlast its responses, and a stream may outlast its batch."""
    settled = all(each.done or batch.wants_reschedule(each) for each in batch.requests)
    return bool(errors) or stub.exited.is_set() or (settled and not batch.running)
