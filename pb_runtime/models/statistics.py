"""What one version of a model has done since it was loaded. Times are in nanoseconds."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from pb_runtime.errors import Code, DeadlineExceeded, InferenceError
from pb_runtime.host.batch import Batch
from pb_runtime.request import Request


@dataclass(slots=True)
class Tally:
    count: int = 0
    ns: int = 0


@dataclass(slots=True)
class Statistics:
    unanswered: set[Request] = field(default_factory=set)  # accepted, and not answered in full
    inferences: int = 0  # successful requests, each counted by its batch size
    last_ns: int = 0  # on the monotonic clock
    success: Tally = field(default_factory=Tally)
    failure: Tally = field(default_factory=Tally)
    queue_ns: int = 0  # of successful requests
    compute_ns: int = 0  # inside execute(), once for each request of a batch
    failures: Counter[str] = field(default_factory=Counter)  # by Triton's reason
    batches: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))  # by size

    @property
    def open(self) -> int:
        return len(self.unanswered)

    def record_outcome(self, request: Request, error: InferenceError | None, now_ns: int) -> None:
        self.unanswered.discard(request)
        self.last_ns = now_ns
        if error is None:
            tally = self.success
            self.inferences += request.batch_size
            self.queue_ns += request.started_ns - request.received_ns
            if request.step_times is not None:
                self.queue_ns += request.step_times.queue_ns
                self.compute_ns += request.step_times.compute_ns
        else:
            tally = self.failure
            self.failures[_reason(request, error)] += 1
        tally.count += 1
        tally.ns += now_ns - request.received_ns

    def record_batch(self, batch: Batch) -> None:
        size = 0
        for request in batch.requests:
            size += request.batch_size
        tally = self.batches[size]
        tally.count += 1
        tally.ns += batch.compute_ns
        self.compute_ns += batch.compute_ns * len(batch.requests)


def _reason(request: Request, error: InferenceError) -> str:
    if error.code is Code.CANCELLED:
        return "CANCELED"
    if request.started_ns:
        return "BACKEND"
    return "REJECTED" if isinstance(error, DeadlineExceeded) else "OTHER"
