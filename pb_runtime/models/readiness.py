"""Whether a model can serve now: a stub is up, and every `is_ready` hook agrees."""

from __future__ import annotations

from collections.abc import Callable

from pb_runtime.errors import InferenceError
from pb_runtime.host.instance import Instance, State
from pb_runtime.log import log
from pb_runtime.loop.reactor import Reactor
from pb_runtime.models.model import Model
from pb_runtime.scheduling.ensemble_plan import steps_of

HOOK_SECONDS = 5.0


def can_serve(find: Callable[[str, int], Model], reactor: Reactor, name: str, version: int) -> bool:
    """Whether it is loaded and ready, as is every step of an ensemble. Blocks for their hooks."""
    try:
        with reactor.lock:
            model = find(name, version)
    except InferenceError:
        return False
    steps = steps_of(model.config) if "ensemble_scheduling" in model.config else []
    return is_ready(model, reactor) and all(
        can_serve(find, reactor, step.model_name, step.model_version) for step in steps
    )


def is_ready(model: Model, reactor: Reactor) -> bool:
    """Block for the hooks' answers, at most HOOK_SECONDS each."""
    with reactor.lock:
        if model.pool.state() is not State.READY:
            return False
        instances = model.pool.all()
    return all(_agrees(instance, reactor) for instance in instances)


def _agrees(instance: Instance, reactor: Reactor) -> bool:
    with reactor.lock:
        stub = instance.stub
        if stub is None or instance.state is not State.READY or "is_ready" not in stub.hooks:
            return True
        # Hooks run on the main thread, so a busy model stands by its last answer.
        if not instance.free:
            return stub.said_ready
        if stub.readiness is None or stub.readiness.done():
            stub.readiness = stub.session.call("is_ready", {})
        question = stub.readiness
        timer = reactor.timers.judge_later(HOOK_SECONDS, lambda: None)
    reactor.conditions.wait_until(lambda: question.done() or timer.callback is None)
    with reactor.lock:
        timer.cancel()
    late = InferenceError(f"no answer within {HOOK_SECONDS:g} s")
    answer = question.result() if question.done() else late
    if isinstance(answer, InferenceError) and stub.said_ready:
        log.warning("is_ready() of model '%s' failed: %s", instance.model_name, answer)
    stub.said_ready = answer is True
    return stub.said_ready
