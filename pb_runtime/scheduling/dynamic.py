"""The dynamic batcher. Without `dynamic_batching` it is a plain queue: batches of one."""

from __future__ import annotations

import math
from time import monotonic_ns

from pb_runtime.errors import InferenceError, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.instance import Instance
from pb_runtime.loop.timers import Timers
from pb_runtime.repository import Config
from pb_runtime.request import QUEUED, Request
from pb_runtime.scheduling.base import InstanceScheduler
from pb_runtime.scheduling.batching import BatchRule
from pb_runtime.scheduling.ordering import Ordering
from pb_runtime.scheduling.pool import InstancePool
from pb_runtime.scheduling.queue import RequestQueue


class DynamicBatcher(InstanceScheduler):
    def __init__(
        self, config: Config, pool: InstancePool, timers: Timers, queue_limit: int
    ) -> None:
        super().__init__(pool, timers)
        settings = config.get("dynamic_batching", {})
        self._rule = BatchRule(config["max_batch_size"], settings)
        self._queue = RequestQueue(settings, queue_limit, timers, self.dispatch)
        self._ordering = Ordering() if settings.get("preserve_ordering") else None
        self._starts_at_once = not (self._rule.delay_ns or self._ordering)
        # The most requests that may wait for the end of an event loop's turn. Under a policy none
        # may, since a request that could have started must neither fill the queue nor time out.
        has_policy = settings.get("default_queue_policy") or settings.get("priority_queue_policy")
        may_gather = self._starts_at_once and not has_policy
        self._most_gathered = min(self._rule.most, queue_limit) - 1 if may_gather else 0
        pool.attach(self)

    def submit(self, request: Request) -> None:
        instance = self._pool.freest()
        if instance is None:
            if not self._queue.places and (error := self._pool.outage()) is not None:
                raise restate(error)  # `error` would be in a cycle with this frame
        elif request.after_turn is not None and len(self._queue.places) < self._most_gathered:
            # What has arrived together makes one batch, and not a batch of one and then another.
            if not self._queue.places:
                request.after_turn(self._dispatch_gathered)
            instance = None
        elif self._starts_at_once and not self._queue.places:
            instance.execute([request])
            return
        self._queue.push(request)
        request.move_to(QUEUED, self)
        if instance is not None:
            self.dispatch()
        elif self._pool.on_waiting is not None:
            self._pool.on_waiting()

    def shortage(self) -> int:
        return 0 if self._pool.freest() else math.ceil(len(self._queue.places) / self._rule.most)

    def dispatch(self) -> None:
        while self._queue.places and (instance := self._pool.freest()) is not None:
            now_ns = monotonic_ns()
            batch, due_ns = self._rule.choose(self._queue, now_ns)
            if not batch:
                return self._dispatch_at(due_ns, now_ns)
            self._queue.remove(*batch)
            if self._ordering is not None:
                for request in batch:
                    self._ordering.enlist(request)
            instance.execute(batch)

    def cancel(self, request: Request) -> None:
        self._queue.remove(request)
        request.fail_cancelled()

    def close(self, error: InferenceError) -> None:
        while self._queue.places:
            request = next(iter(self._queue))
            self._queue.remove(request)
            request.fail(restate(error))

    def abandon(self) -> None:
        super().abandon()
        self._most_gathered = 0
        self._timers.cancel_all_of(self._queue)

    def batch_done(self, instance: Instance, batch: Batch) -> None:
        if self._queue.places:
            self.dispatch()

    def instance_lost(
        self, instance: Instance, error: InferenceError, undelivered: list[Request]
    ) -> None:
        self._queue.put_back(undelivered)
        for request in undelivered:
            request.move_to(QUEUED, self)
        for request in undelivered:
            if request.cancelled and not request.done:
                self.cancel(request)
        self.dispatch()

    def _dispatch_gathered(self) -> None:
        if self._most_gathered:
            self.dispatch()
