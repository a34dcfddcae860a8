"""From two overviews of a server to each model's figures, in the order that is asked for."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pb_runtime.profiling.text import printable

Overview = dict[str, Any]

ORDERS = ("p99", "rate", "errors", "cpu", "memory", "name")


class ModelRow(NamedTuple):
    """Times are in seconds. None is a figure that there is nothing to tell from."""

    name: str
    state: str
    rate: float | None  # requests that ended, each second
    p50: float | None
    p99: float | None
    queue: float | None  # the p99 of the wait for an instance
    waiting: int
    batch: float | None
    errors: int
    is_failing: bool  # since the earlier overview
    restarts: int
    instances: int | None
    cpu: float | None  # in cores
    memory: int | None
    gpu_memory: int | None


def rows_of(earlier: Overview | None, now: Overview, order: str, pattern: str) -> list[ModelRow]:
    """Models that cannot serve come first, unless the order is by name."""
    is_same_run = earlier is not None and earlier["run"] == now["run"]
    before = (
        {model["name"]: model for model in earlier["models"]} if earlier and is_same_run else {}
    )
    chosen = [model for model in now["models"] if fnmatchcase(model["name"], pattern)]
    rows = sorted((_row(before.get(m["name"]), m) for m in chosen), key=lambda row: row.name)
    if order != "name":
        rows.sort(key=lambda row: (row.state in ("ready", "asleep"), -(getattr(row, order) or 0)))
    return rows


def _row(before: dict[str, Any] | None, model: dict[str, Any]) -> ModelRow:
    counts = ("successes", "failures", "inferences", "executions")
    rate, batch, failures = None, None, 0
    # A reload starts the counts again, and the next pair of overviews has rates once more.
    if before and all(model[key] >= before[key] for key in counts):
        successes, failures, inferences, executions = (model[key] - before[key] for key in counts)
        rate = (successes + failures) / max(model["read_at"] - before["read_at"], 1e-3)
        batch = inferences / executions if executions and inferences else None
    is_ensemble, latency, stubs = bool(model["steps"]), model["latency"], model["stubs"]
    is_asleep = model["state"] == "READY" and not (is_ensemble or model["pids"])
    return ModelRow(
        name=printable(model["name"]),
        state="asleep" if is_asleep else printable(model["state"].lower()),
        rate=rate,
        p50=latency["request"]["p50"],
        p99=latency["request"]["p99"],
        queue=latency["queue"]["p99"],
        waiting=model["pending"],
        batch=None if is_ensemble else batch,
        errors=model["failures"],
        is_failing=failures > 0,
        restarts=model["restarts"],
        instances=None if is_ensemble else model["instances"],
        cpu=_cores(before["stubs"] if before else [], stubs),
        memory=sum(stub["memory_bytes"] for stub in stubs) if stubs else None,
        gpu_memory=model.get("gpu_memory_bytes") or None,
    )


def _cores(before: list[dict[str, Any]], now: list[dict[str, Any]]) -> float | None:
    by_pid = {stub["pid"]: stub for stub in before}
    shares = [
        max(stub["cpu_seconds"] - old["cpu_seconds"], 0) / (stub["read_at"] - old["read_at"])
        for stub in now
        if (old := by_pid.get(stub["pid"])) and stub["read_at"] > old["read_at"]
    ]
    return sum(shares) if shares else None
