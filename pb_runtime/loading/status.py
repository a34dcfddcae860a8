"""Each model's state, as plain data."""

from __future__ import annotations

from typing import Any

from pb_runtime.host.instance import State
from pb_runtime.loading.catalog import Catalog
from pb_runtime.models.entry import Entry
from pb_runtime.models.readiness import is_ready


def describe(catalog: Catalog) -> dict[str, dict[str, Any]]:
    """Blocks for the models' `is_ready` hooks."""
    with catalog.reactor.lock:
        described = [(_describe(entry), entry.latest) for entry in catalog.entries.values()]
        names = list(catalog.entries)
    for status, model in described:
        if status["state"] == "READY" and model and not is_ready(model, catalog.reactor):
            status.update(state="UNAVAILABLE", reason="its is_ready() does not return True")
    return {name: status for name, (status, _) in zip(names, described, strict=True)}


def _describe(entry: Entry) -> dict[str, Any]:
    instances = [instance for model in entry.versions.values() for instance in model.instances]
    state, reason = state_of(entry)
    return {
        "state": state,
        "reason": reason,
        "versions": list(entry.versions),
        "pids": [instance.stub.pid for instance in instances if instance.stub is not None],
        "restarts": sum(instance.restarts for instance in instances),
    }


def state_of(entry: Entry) -> tuple[str, str]:
    """READY, LOADING or UNAVAILABLE, and why; under the lock, and without asking any hook."""
    if entry.latest is None:
        if entry.loads:
            return "LOADING", ""
        return "UNAVAILABLE", entry.error.message if entry.error else "unloaded"
    for step in entry.steps:
        state, reason = state_of(step)
        if state != "READY":
            return state, f"its step '{step.name}' is {state}: {reason}"
    health = entry.latest.state()
    if health is State.READY:
        return "READY", ""
    error = entry.latest.instances[0].error
    return "LOADING" if health is State.STARTING else "UNAVAILABLE", error.message if error else ""
