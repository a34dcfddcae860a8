"""Which values of a step's inputs belong together.

Each value knows its *origin*: which response of each decoupled step it descends from. Values
belong together unless they descend from different responses of the same step. An output that a
response leaves out still travels, as a value with no tensor, so nothing waits for it.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from pb_runtime.scheduling.ensemble_plan import PlannedStep
from pb_runtime.window import heap_bytes
from pb_runtime.wire.tensor import WireTensor


@dataclass(slots=True)
class Origin:
    responses: dict[int, int] = field(default_factory=dict)  # decoupled step -> response number
    parameters: str = ""
    rank: tuple[int, int] = (-1, -1)  # of the step that gave `parameters`

    def is_behind(self, other: Origin) -> bool:
        return any(n < other.responses.get(step, n) for step, n in self.responses.items())


@dataclass(slots=True)
class Value:
    tensor: WireTensor | None
    origin: Origin
    is_new: bool = True  # no run has taken it yet
    heap_bytes: int = 0


@dataclass(slots=True)
class Inputs:
    """What one run of a step gets."""

    tensors: list[WireTensor]
    origin: Origin
    omitted: set[str]  # the streamed inputs that their responses left out
    has_news: bool  # some streamed tensor is here for the first time


class Inbox:
    """The values that wait for one step. Those of an input arrive in the order of their origins."""

    def __init__(self, step: PlannedStep) -> None:
        self._step = step
        self.waiting: dict[str, deque[Value]] = {name: deque() for name in step.inputs}
        self.heap_bytes = 0  # of the streamed values

    def put(self, name: str, value: Value) -> None:
        self.waiting[name].append(value)
        if name in self._step.streamed:
            value.heap_bytes = heap_bytes(filter(None, [value.tensor]), value.origin.parameters)
            self.heap_bytes += value.heap_bytes

    def is_ready(self) -> bool:
        """Whether `take` has a set of inputs. Drops the values that nothing can match any more."""
        queues = self.waiting.values()
        while all(queues):
            behind = self._step.streamed and [
                queue
                for queue in queues
                if any(queue[0].origin.is_behind(other[0].origin) for other in queues)
            ]
            if not behind:
                return True
            for queue in behind:
                self.heap_bytes -= queue.popleft().heap_bytes
        return False

    def take(self) -> Inputs:
        inputs = Inputs([], Origin(), set(), False)
        for name, queue in self.waiting.items():
            is_reused = name in self._step.reused
            value = queue[0]
            if not is_reused:
                self.heap_bytes -= queue.popleft().heap_bytes
            if value.tensor is not None:
                inputs.tensors.append(value.tensor.alias(name) if is_reused else value.tensor)
                inputs.has_news |= value.is_new and name in self._step.streamed
            elif name in self._step.streamed:
                inputs.omitted.add(name)
            value.is_new = False
            inputs.origin.responses |= value.origin.responses
            if value.origin.rank > inputs.origin.rank:
                inputs.origin.rank = value.origin.rank
                inputs.origin.parameters = value.origin.parameters
        return inputs
