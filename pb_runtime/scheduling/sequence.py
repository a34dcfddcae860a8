"""The sequence batcher: each sequence runs on one instance, in order, one request at a time.

    backlog -> seated -> ended by END, by a cancellation, by idling, or by a crash
        \\-> ended by the timeout of one of its requests

A sequence never continues on lost state. When its stub dies, its requests fail
until the next START. In an iterative sequence, one request is the whole sequence,
and each reschedule is its next step.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from time import monotonic_ns

from pb_runtime.errors import Code, DeadlineExceeded, InferenceError, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.instance import Instance, State
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.workers import Line
from pb_runtime.repository import Config
from pb_runtime.request import NEW, QUEUED, Request
from pb_runtime.scheduling.base import InstanceScheduler
from pb_runtime.scheduling.ordering import Ordering
from pb_runtime.scheduling.pool import InstancePool
from pb_runtime.scheduling.queue import queue_full
from pb_runtime.scheduling.sequence_inputs import Controls, StateKeeper, States
from pb_runtime.scheduling.slots import Sequence, Slots, slot_count
from pb_runtime.wire.structs import SEQUENCE_END, SEQUENCE_START

_REMEMBERED_ENDINGS = 4096
_LONGEST_REMEMBERED_ID = 1024


class SequenceBatcher(InstanceScheduler):
    def __init__(
        self,
        config: Config,
        pool: InstancePool,
        reactor: Reactor,
        queue_limit: int,
        states: States,
    ) -> None:
        super().__init__(pool, reactor.timers)
        settings = config["sequence_batching"]
        self._name: str = config["name"]
        self._iterative: bool = settings.get("iterative_sequence", False)
        self._idle_seconds: float = settings["max_sequence_idle_microseconds"] / 1e6
        self._ordering = Ordering() if settings.get("oldest", {}).get("preserve_ordering") else None
        self._queue_limit = queue_limit
        self._controls = Controls(config)
        self._states = states
        self._config = config
        self._slots: dict[Instance, Slots] = {}
        # A sequence's next request must wait for its state, which may be on its way from a GPU.
        self._copies = Line(reactor.offload)
        self._by_id: dict[int | str, Sequence] = {}
        self._sequence_of: dict[Request, Sequence] = {}  # waiting and running requests
        self._backlog: OrderedDict[Sequence, None] = OrderedDict()
        # Why each recent sequence ended early, to tell its next request.
        self._endings: OrderedDict[int | str, InferenceError] = OrderedDict()
        self._ids = itertools.count(1)
        pool.attach(self)

    def submit(self, request: Request) -> None:
        if self._iterative:
            request.correlation_id = request.correlation_id or next(self._ids)
            request.flags |= SEQUENCE_START
        self._check(request)
        sequence = self._by_id.get(request.correlation_id)
        if sequence is None:
            sequence = Sequence(request.correlation_id)
            self._backlog[sequence] = None
            if not self._iterative:
                self._by_id[sequence.id] = sequence
        self._endings.pop(sequence.id, None)
        sequence.accepting = not (request.flags & SEQUENCE_END or self._iterative)
        sequence.waiting.append(request)
        self._sequence_of[request] = sequence
        request.move_to(QUEUED, self)
        if self._states.input_of:
            request.keeper = StateKeeper(self._states, sequence, self._copies)
        self._advance(sequence)
        self.dispatch()
        if self._pool.on_waiting is not None and request.state is QUEUED:
            self._pool.on_waiting()
        if request.timeout and sequence in self._backlog:
            time_out = partial(self._time_out, sequence, request.timeout)
            sequence.backlog_timers.append(self._timers.call_later(request.timeout / 1e6, time_out))

    def continues(self, request: Request) -> bool:
        sequence = self._by_id.get(request.correlation_id)
        return sequence is not None and sequence.accepting and not request.flags & SEQUENCE_START

    def disown(self, request: Request) -> None:
        if (sequence := self._by_id.get(request.correlation_id)) is not None:
            sequence.accepting = False
            self._advance(sequence)
            self.dispatch()

    def has_sequences(self) -> bool:
        return bool(self._by_id)

    def shortage(self) -> int:
        """A sequence never moves, so a new instance helps only those that have yet to start."""
        if self._backlog:
            return math.ceil(len(self._backlog) / slot_count(self._config))
        active = self._pool.active
        return int(bool(active) and all(self._slots[i].ready and not i.free for i in active))

    def instance_added(self, instance: Instance) -> None:
        self._slots[instance] = Slots(instance, self._config)

    def needs(self, instance: Instance) -> bool:
        return instance in self._slots and bool(self._slots[instance].seated)

    def instance_removed(self, instance: Instance) -> None:
        self._slots.pop(instance, None)

    def dispatch(self) -> None:
        while self._backlog and (slots := self._roomiest()) is not None:
            slots.seat(self._backlog.popitem(last=False)[0])
        for slots in self._slots.values():
            while slots.ready and slots.instance.free:
                now_ns = monotonic_ns()
                chosen, due_ns = slots.choose(now_ns)
                if not chosen:
                    self._dispatch_at(due_ns, now_ns)
                    break
                self._start(slots, chosen)

    def cancel(self, request: Request) -> None:
        sequence = self._sequence_of[request]
        # A rescheduled request is still open in its stub, which ends it after its next step.
        if not (self._iterative and sequence.in_model):
            ending = self._missing_start(sequence.id, "was cancelled")
            self._abort(sequence, request.cancellation(), ending)
            self.dispatch()
        else:
            self.throttle(request)

    def throttle(self, request: Request) -> None:
        if self._iterative and not request.paused:
            self._advance(self._sequence_of[request])
            self.dispatch()

    def obstacles(self, request: Request) -> list[Collection[Request]]:
        slots = self._sequence_of[request].slots
        return super().obstacles(request) if slots is None else slots.instance.obstacles()

    def close(self, error: InferenceError) -> None:
        for sequence in {*self._by_id.values(), *self._sequence_of.values()}:
            self._abort(sequence, error)

    def batch_done(self, instance: Instance, batch: Batch) -> None:
        self._copies.add(lambda _: self._step_all(batch), None)

    def abandon(self) -> None:
        super().abandon()
        self._slots.clear()
        self._backlog.clear()
        self._sequence_of.clear()

    def instance_changed(self, instance: Instance) -> None:
        if instance.state is State.FAILED:
            slots = self._slots[instance]
            for sequence in list(slots.seated.values()):
                slots.unseat(sequence)
                self._backlog[sequence] = None
        super().instance_changed(instance)

    def instance_lost(
        self, instance: Instance, error: InferenceError, undelivered: list[Request]
    ) -> None:
        for sequence in list(self._slots[instance].seated.values()):
            sequence.in_model = False
            request, sequence.running = sequence.running, None
            if request is not None and request in undelivered:
                self._put_back(sequence, request)
            elif request is not None:
                del self._sequence_of[request]
            lost = restate(error, f"sequence {sequence.id} lost its state: {error.message}")
            self._abort(sequence, lost, keep_restart=True)
        self.dispatch()

    def _check(self, request: Request) -> None:
        subject = f"inference request to model '{self._name}' must specify"
        if request.batch_size != 1:
            raise _invalid(f"{subject} batch-size 1 due to requirements of sequence batcher")
        if not request.correlation_id:
            raise _invalid(f"{subject} a non-zero or non-empty correlation ID")
        self._controls.check(request)
        if not request.flags & SEQUENCE_START and not self.continues(request):
            ending = self._endings.get(request.correlation_id)
            raise restate(ending or self._missing_start(request.correlation_id))
        if (error := self._pool.outage()) is not None:
            raise restate(error)  # `error` would be in a cycle with this frame
        if len(self._sequence_of) >= self._queue_limit:
            raise queue_full(request, len(self._sequence_of))

    def _missing_start(self, sequence_id: int | str, why: str = "") -> InferenceError:
        return _invalid(
            f"inference request for sequence {sequence_id} to model '{self._name}' must specify"
            " the START flag on the first request of the sequence" + (why and f"; this one {why}")
        )

    def _roomiest(self) -> Slots | None:
        usable = (self._slots[i] for i in self._pool.active if i.state is not State.FAILED)
        return min(filter(Slots.has_room, usable), key=lambda s: len(s.seated), default=None)

    def _start(self, slots: Slots, chosen: list[Sequence]) -> None:
        batch: list[Request] = []
        for sequence in chosen:
            slots.ready.remove(sequence)
            request = sequence.running = sequence.waiting.popleft()
            request.move_to(NEW)
            if request.flags & SEQUENCE_START:
                sequence.state = dict(self._states.initial)
            if self._iterative:  # a second holder: each step gets the inputs as they came
                sequence.spare_inputs = [tensor.alias(tensor.name) for tensor in request.inputs]
            sequence.own_inputs = len(request.inputs)
            request.inputs += [tensor.alias(name) for name, tensor in sequence.state.items()]
            # In a direct batch, a request's place is its sequence's slot.
            while slots.is_direct and len(batch) < sequence.slot:
                batch.append(self._filler(request))
            request.inputs += self._controls.inputs(request, ready=True)
            if self._ordering is not None:
                self._ordering.enlist(request)
            batch.append(request)
        for sequence in chosen:
            sequence.in_model = True
        slots.instance.execute(batch)

    def _filler(self, like: Request) -> Request:
        inputs = [tensor.alias(tensor.name) for tensor in like.inputs]
        filler = Request(self._name, inputs, is_decoupled=like.is_decoupled, batch_size=0)
        filler.inputs += self._controls.inputs(filler, ready=False)
        return filler

    def _step_all(self, batch: Batch) -> None:
        for request in batch.requests:
            if (sequence := self._sequence_of.get(request)) and sequence.running is request:
                self._step_done(sequence, not request.done and batch.wants_reschedule(request))
                if batch.block is None:  # the arena had no room for the batch
                    self._abort(sequence, self._missing_start(sequence.id, "lost a request"))
        self.dispatch()

    def _step_done(self, sequence: Sequence, again: bool) -> None:
        request, sequence.running = sequence.running, None
        assert request is not None
        if again and self._iterative:
            request.flags = 0
            self._put_back(sequence, request)
        else:
            del self._sequence_of[request]
            if request.flags & SEQUENCE_END or self._iterative:
                sequence.in_model = False
        self._advance(sequence)

    def _put_back(self, sequence: Sequence, request: Request) -> None:
        del request.inputs[sequence.own_inputs :]
        request.move_to(QUEUED, self)
        sequence.waiting.appendleft(request)

    def _advance(self, sequence: Sequence) -> None:
        """Give a sequence the one thing that its state calls for: a turn, a timer or an end."""
        if sequence.idle_timer is not None:
            sequence.idle_timer.cancel()
        if sequence.running is not None:
            return
        if sequence.waiting:
            is_held = self._iterative and sequence.waiting[0].paused  # its reader is behind
            if sequence.slots is not None and not is_held:
                sequence.slots.ready.add(sequence)
        elif sequence.accepting:
            expire = partial(self._expire, sequence)
            sequence.idle_timer = self._timers.judge_later(self._idle_seconds, expire)
        else:
            self._backlog.pop(sequence, None)
            sequence.leave_backlog()
            if self._by_id.get(sequence.id) is sequence:
                del self._by_id[sequence.id]
            if sequence.slots is not None:
                if sequence.in_model:
                    sequence.slots.instance.notify("sequence_expired", correlation_id=sequence.id)
                sequence.slots.unseat(sequence)

    def _expire(self, sequence: Sequence) -> None:
        why = f"expired after {self._idle_seconds:g} s without a request"
        self._abort(sequence, self._missing_start(sequence.id, why))
        self.dispatch()

    def _time_out(self, sequence: Sequence, timeout: int) -> None:
        """One request has waited too long for a slot, and the rest cannot run without it."""
        error = DeadlineExceeded(
            f"Request timeout expired: timeout of the corresponding sequence has been expired."
            f" Sequence {sequence.id} waited {timeout} us for a slot of model '{self._name}'"
        )
        self._abort(sequence, error, self._missing_start(sequence.id, "timed out"))

    def _abort(
        self,
        sequence: Sequence,
        error: InferenceError,
        ending: InferenceError | None = None,
        keep_restart: bool = False,
    ) -> None:
        """Fail a sequence's waiting requests with `error`, and its later ones with `ending`.

        With `keep_restart`, a waiting START survives with all that follows it.
        """
        dropped, waiting = [], sequence.waiting
        while waiting and not (keep_restart and waiting[0].flags & SEQUENCE_START):
            dropped.append(waiting.popleft())
            del self._sequence_of[dropped[-1]]
        if not waiting:
            sequence.accepting = False
            if sequence.slots is not None:
                sequence.slots.ready.discard(sequence)
            if len(str(sequence.id)) <= _LONGEST_REMEMBERED_ID:
                self._endings[sequence.id] = ending or error
            if len(self._endings) > _REMEMBERED_ENDINGS:
                self._endings.popitem(last=False)
        self._advance(sequence)
        for request in dropped:
            request.fail(restate(error))


def _invalid(message: str) -> InferenceError:
    return InferenceError(message, Code.INVALID_ARG)
