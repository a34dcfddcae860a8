"""A model's figures over all its versions, as data that `json` can write."""

from __future__ import annotations

from typing import Any

from pb_runtime.snapshots import ModelSnapshot
from pb_runtime.snapshots.distribution import Distribution, percentiles

_SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


def describe(model: ModelSnapshot) -> dict[str, Any]:
    """This folds the model's latencies, so it does not run under the lock."""
    versions = model.versions
    latencies = [version.latencies.fold() for version in versions]
    return {
        "versions": [version.info.version for version in versions],
        "pids": [pid for version in versions for pid in version.pids],
        "restarts": sum(version.restarts for version in versions),
        "template_pids": [pid for version in versions for pid in version.template_pids],
        "instances": sum(version.instances for version in versions),
        "wakes": sum(version.wakes for version in versions),
        "evictions": sum(version.evictions for version in versions),
        "successes": sum(version.statistics.success.count for version in versions),
        "failures": sum(version.statistics.failure.count for version in versions),
        "inferences": sum(version.statistics.inferences for version in versions),
        "executions": sum(version.executions for version in versions),
        "pending": sum(version.waiting for version in versions),
        "latency": {
            "request": _in_seconds([each.request for each in latencies]),
            "queue": _in_seconds([each.queue for each in latencies]),
            "compute": _in_seconds([each.compute for each in latencies]),
            "first_response": _in_seconds([each.first_response for each in latencies]),
        },
    }


def _in_seconds(distributions: list[Distribution]) -> dict[str, float | None]:
    if (found := percentiles(distributions, list(_SHARES.values()))) is None:
        return dict.fromkeys(_SHARES)
    return {name: round(ns) / 1e9 for name, ns in zip(_SHARES, found, strict=True)}
