"""Take every model through its life: load, requests for each version, finalize.

A model's failure goes into its own findings, and never stops the others.
"""

from __future__ import annotations

import time
from concurrent.futures import as_completed
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

from pb_runtime.cli.smoke.findings import Findings, ModelFindings, ms_since
from pb_runtime.cli.smoke.plan import SmokePlan
from pb_runtime.cli.smoke.portability import obstacles
from pb_runtime.cli.smoke.preloading import saving
from pb_runtime.cli.smoke.progress import Progress, logs_shown
from pb_runtime.cli.smoke.trials import Trials, time_limit
from pb_runtime.cli.usage import UsageError
from pb_runtime.engine import Engine
from pb_runtime.errors import Code, InferenceError
from pb_runtime.options import Options
from pb_runtime.snapshots import ModelInfo

_INTERRUPTED_CLOSE_SECONDS = 2.0


def smoke(path: str, plan: SmokePlan, options: Options) -> Findings:
    models: dict[str, ModelFindings] = {}
    progress = Progress()
    # A debugger's prompt is not to be written over.
    with logs_shown(models), nullcontext() if options.in_process else progress.shown():
        engine = Engine([path], None, replace(options, loads_neighbours=True, loads_awake=True))
        try:
            _exercise(engine, plan, models, progress)
        except BaseException:
            engine.close(_INTERRUPTED_CLOSE_SECONDS)
            raise
        progress.doing = lambda: "finalizing"
        started = time.perf_counter()
        engine.close()
        finalize_ms = ms_since(started)
    found = list(models.values())
    return Findings(all(model.passed for model in found), found, finalize_ms)


def _exercise(
    engine: Engine, plan: SmokePlan, models: dict[str, ModelFindings], progress: Progress
) -> None:
    try:
        sources = engine.discover()
    except InferenceError as error:
        raise UsageError(error.message) from None
    models.update((name, ModelFindings(name)) for name in sources)
    progress.doing = lambda: f"loading {', '.join(n for n in sources if not models[n].load_ms)}"
    with time_limit(engine, plan.load_seconds):
        _load(engine, models)

    snapshots = engine.snapshot()
    entries = [snapshots[name] for name in sources if models[name].passed]
    loaded = [version.info for entry in entries for version in entry.versions]
    for entry in entries:
        found = models[entry.name]
        found.preloading = saving(entry.versions[-1], found.load_ms) if entry.versions else None
    if len(entries) == len(sources):  # else a name may be for one that failed
        _require_takers(loaded, plan)
    unanswered = {*plan.expected, *(name for step in plan.steps() for name in step.expected)}
    for model in loaded:
        progress.doing = partial("waiting for {} to answer".format, model.name)
        trials = Trials(engine, model, plan, found := models[model.name])
        trials.run()
        unanswered -= trials.compared
        with suppress(InferenceError, OSError):  # its files have gone meanwhile
            notes = obstacles(sources[model.name].at(model.directory), model.config)
            found.on_triton[:] = dict.fromkeys([*notes, *found.on_triton])
    if unanswered and all(found.passed for found in models.values()):
        error_text = f"output '{min(unanswered)}' was expected, but did not come"
        for found in models.values():
            found.fail("expect", InferenceError(error_text))
    _check_health(engine, models)


def _load(engine: Engine, models: dict[str, ModelFindings]) -> None:
    started = time.perf_counter()
    loads = dict(zip(engine.load_all(models), models.values(), strict=True))
    for load in as_completed(loads):
        loads[load].load_ms = ms_since(started)
        if (error := load.exception()) is not None:
            loads[load].fail("load", error)


def _require_takers(models: list[ModelInfo], plan: SmokePlan) -> None:
    """A misspelt name must not pass as a test of the user's data."""
    inputs = [set(model.inputs) for model in models]
    outputs = [set(model.outputs) for model in models]
    for flag, names, side, declared in (
        ("--input", list(plan.given), "input", inputs),
        ("--shape", list(plan.shapes), "input", inputs),
        ("--expect", list(plan.expected), "output", outputs),
        *(("--input-data", list(step.inputs), "input", inputs) for step in plan.steps()),
        *(("--input-data", list(step.expected), "output", outputs) for step in plan.steps()),
    ):
        known = sorted(set().union(*declared))
        for name in names:
            if all(declared) and name not in known:
                raise UsageError(f"{flag}: no model has the {side} {name!r}; there are {known}")


def _check_health(engine: Engine, models: dict[str, ModelFindings]) -> None:
    """Catch what no response shows: a crash between requests, or an `is_ready` that says no."""
    statuses = engine.status()["models"]
    for name, found in list(models.items()):
        if not found.passed or not statuses[name]["versions"]:  # one model may unload another
            continue
        if statuses[name]["restarts"] or statuses[name]["state"] != "READY":
            reason = statuses[name]["reason"] or "its process died, and was restarted"
            found.fail("ready", InferenceError(reason, Code.UNAVAILABLE))
