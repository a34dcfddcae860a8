"""One instance's sequences, and the two ways of batching them: direct and oldest."""

from __future__ import annotations

import heapq
from collections import deque
from dataclasses import dataclass, field

from pb_runtime.host.instance import Instance
from pb_runtime.loop.timers import Timer
from pb_runtime.repository import Config
from pb_runtime.request import Request
from pb_runtime.scheduling.batching import BatchRule
from pb_runtime.wire.tensor import WireTensor


@dataclass(slots=True, eq=False)
class Sequence:
    id: int | str
    waiting: deque[Request] = field(default_factory=deque)
    running: Request | None = None
    own_inputs: int = 0  # how many of the running request's inputs came from its caller
    spare_inputs: list[WireTensor] = field(default_factory=list)  # of an iterative request
    accepting: bool = True  # no END has come since the last START
    in_model: bool = False  # the model has seen a START, and no END since
    slots: Slots | None = None
    slot: int = 0
    state: dict[str, WireTensor] = field(default_factory=dict)
    idle_timer: Timer | None = None
    backlog_timers: list[Timer] = field(default_factory=list)  # its requests' timeouts

    def leave_backlog(self) -> None:
        while self.backlog_timers:
            self.backlog_timers.pop().cancel()


def slot_count(config: Config) -> int:
    """Of each instance."""
    candidates = config["sequence_batching"].get("oldest", {}).get("max_candidate_sequences")
    return int(candidates or max(config["max_batch_size"], 1))


class Slots:
    """A sequence keeps its slot, and so its instance, from its start to its end."""

    def __init__(self, instance: Instance, config: Config) -> None:
        settings = config["sequence_batching"]
        self.instance = instance
        self.seated: dict[int, Sequence] = {}
        self.ready: set[Sequence] = set()  # with a request waiting and none running
        self.is_direct = "oldest" not in settings
        self._count = slot_count(config)
        self._vacated: list[int] = []
        if self.is_direct:
            direct = settings.get("direct", {})
            self._delay_ns: int = direct.get("max_queue_delay_microseconds", 0) * 1000
            self._enough: float = direct.get("minimum_slot_utilization", 0) * self._count
        else:
            self._rule = BatchRule(config["max_batch_size"], settings["oldest"])

    def has_room(self) -> bool:
        return len(self.seated) < self._count

    def seat(self, sequence: Sequence) -> None:
        sequence.leave_backlog()
        sequence.slots = self
        sequence.slot = heapq.heappop(self._vacated) if self._vacated else len(self.seated)
        self.seated[sequence.slot] = sequence
        self.ready.add(sequence)

    def unseat(self, sequence: Sequence) -> None:
        sequence.slots = None
        del self.seated[sequence.slot]
        heapq.heappush(self._vacated, sequence.slot)
        self.ready.discard(sequence)

    def choose(self, now_ns: int) -> tuple[list[Sequence], int]:
        """The sequences to step now, or else none and the time to ask again."""
        line = sorted(self.ready, key=lambda sequence: sequence.waiting[0].received_ns)
        if not self.is_direct:
            batch, due_ns = self._rule.choose((s.waiting[0] for s in line), now_ns)
            return line[: len(batch)], due_ns
        oldest = line[0].waiting[0]
        chosen = [sequence for sequence in line if sequence.waiting[0].shapes == oldest.shapes]
        due_ns = oldest.received_ns + self._delay_ns
        if len(chosen) < self._enough and now_ns < due_ns:
            return [], due_ns
        return sorted(chosen, key=lambda sequence: sequence.slot), 0
