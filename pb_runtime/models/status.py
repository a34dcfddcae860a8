"""Taking a snapshot of a model, under the lock."""

from __future__ import annotations

from pb_runtime.host.instance import State
from pb_runtime.models.entry import Entry
from pb_runtime.models.model import Model
from pb_runtime.request import RUNNING
from pb_runtime.snapshots import ModelSnapshot, VersionSnapshot


def take_snapshot(entry: Entry) -> ModelSnapshot:
    return ModelSnapshot(
        entry.name,
        *_state_of(entry),
        versions=[_of_version(model) for model in entry.versions.values()],
        last_versions=list(entry.last_versions),
        steps=[step.name for step in entry.steps],
        has_failed=entry.error is not None,
        is_unloading=bool(entry.retiring) and entry.latest is None,
    )


def _of_version(model: Model) -> VersionSnapshot:
    instances, statistics = model.pool.all(), model.statistics
    stubs = [(instance.stub, instance.state) for instance in instances if instance.stub]
    # The queue may be long, so count the few that are running. Fillers are nobody's requests.
    sent = [request for stub, _ in stubs for request, _ in stub.session.open.values()]
    running = sum(bool(request.batch_size) and request.state is RUNNING for request in sent)
    batches = sum(tally.count for tally in statistics.batches.values())
    return VersionSnapshot(
        model.info,
        statistics.copy(),
        executions=statistics.success.count if model.is_ensemble else batches,
        waiting=0 if model.is_ensemble else max(len(model.unanswered) - running, 0),
        restarts=model.pool.restarts(),
        pids=[stub.pid for stub, _ in stubs],
        ready_pids=[stub.pid for stub, state in stubs if state is State.READY],
        template_pids=[each.stub.pid for each in model.pool.templates if each.stub],
        instances=sum(instance.state is State.READY for instance in model.pool.active),
        wakes=model.pool.wakes,
        evictions=model.pool.evictions,
        latencies=model.latencies.snapshot(),
        load_seconds=model.load_ns / 1e9,
        stubs=model.pool.labelled_pids(),
    )


def _state_of(entry: Entry) -> tuple[str, str]:
    if entry.latest is None:
        if entry.loads:
            return "LOADING", ""
        return "UNAVAILABLE", entry.error.message if entry.error else "unloaded"
    for step in entry.steps:
        state, reason = _state_of(step)
        if state != "READY":
            return state, f"its step '{step.name}' is {state}: {reason}"
    health = entry.latest.pool.state()
    if health is State.READY:
        return "READY", ""
    error = entry.latest.pool.all()[0].error
    return "LOADING" if health is State.STARTING else "UNAVAILABLE", error.message if error else ""
