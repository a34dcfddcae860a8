"""Putting models right after an interrupt.

The caller's own thread runs the protocol, so Ctrl-C, or whatever else a signal handler
raises, can land between any two steps of it. Nothing that it may have touched is
trusted or mended. Requests get an error, schedulers are replaced, and so are stubs
that had work, whose exit settles their loans.

An interrupt in a wait, or anywhere else outside the lock, needs none of this.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from pb_runtime.errors import Code, InferenceError
from pb_runtime.models.model import Model
from pb_runtime.models.router import Router


def interrupted() -> InferenceError:
    return InferenceError(
        "an interrupt, such as Ctrl-C, landed while the host was serving this model;"
        " the request may be sent again",
        Code.UNAVAILABLE,
    )


def repair(router: Router, name: str | None, error: Callable[[], InferenceError]) -> set[str]:
    """Rebuild the model `name` and those that trade requests with it, and return their names.

    With no name, any model may have been touched.
    """
    entries = router.entries.values()
    names = set(router.entries) if name is None else {name}
    models = [model for entry in entries for model in (*entry.versions.values(), *entry.retiring)]
    links = [{entry.name, *(step.name for step in entry.steps)} for entry in entries]
    links += [{model.name, *model.callees} for model in models]
    while reached := [link for link in links if link & names and link - names]:
        names.update(*reached)
    touched = [model for model in models if model.name in names and not model.closed]
    for model in touched:  # all of them first, because one request's failure cancels others
        _cut_loose(model, error)
    for model in touched:
        for request in list(model.unanswered):
            with suppress(Exception):  # its sink may be what was cut short
                request.fail(error())
            model.unanswered.discard(request)
    return names


def _cut_loose(model: Model, error: Callable[[], InferenceError]) -> None:
    for instance in model.pool.all():
        instance.distrust(error(), has_state=model.scheduler.has_sequences())
    for template in model.pool.templates:
        template.distrust(error(), has_state=False)
    for request in model.unanswered:
        request.cut_loose()
    model.scheduler.abandon()
    model.scheduler = model.make_scheduler()
