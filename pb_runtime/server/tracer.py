"""Which of a server's requests are traced, by the settings that the trace extension changes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.refusals import invalid, shown
from pb_runtime.tracing import writer
from pb_runtime.tracing.files import TraceFiles
from pb_runtime.tracing.trace import Destination, Parent, Trace

LEVELS = ("OFF", "TIMESTAMPS", "TENSORS")
DEFAULTS = {"trace_level": ["OFF"], "trace_rate": 1000, "trace_count": -1, "log_frequency": 0}


class Closable(Destination, Protocol):
    def close(self) -> None: ...


@dataclass(frozen=True)
class TraceSettings:
    """As the command line gives them."""

    initial: Mapping[str, Any] = field(default_factory=lambda: DEFAULTS)
    fixed: Mapping[str, str] = field(default_factory=dict)  # shown with the others
    destination: Closable | None = None
    why_not: str = ""  # if there is no destination


def parse(key: str, value: Any) -> Any:
    """The value of one of the settings that can change, from text or a list of it."""
    if key == "trace_level":
        levels = [value] if isinstance(value, str) else value
        if not isinstance(levels, list) or not all(str(each).upper() in LEVELS for each in levels):
            raise invalid(f"'trace_level' takes a list from {LEVELS}, not {shown(value)}")
        chosen = [level for level in LEVELS if level in map(str.upper, levels)]
        if "OFF" in chosen and len(chosen) > 1:
            raise invalid("Expect only one trace level 'OFF' is specified")
        return chosen
    least, text = -(key == "trace_count"), str(value)
    if not (text.removeprefix("-").isdecimal() and len(text) < 20 and int(text) >= least):
        raise invalid(f"Unable to parse '{key}', got: {shown(text)}. Expecting value >= {least}")
    return int(text)


class _Sampler:
    """The server's, or that of a model whose own settings lie over the server's."""

    def __init__(self, below: Mapping[str, Any]) -> None:
        self.own: dict[str, Any] = {}
        self.settings = ChainMap(self.own, below)  # type: ignore[arg-type]
        self.seen = 0
        self.refresh()

    def refresh(self) -> None:
        self.levels, self.rate = self.settings["trace_level"], self.settings["trace_rate"]
        self.is_on = "OFF" not in self.levels


class Tracer:
    def __init__(self, given: TraceSettings) -> None:
        self._given = given
        self._global = _Sampler(given.initial)
        self._models: dict[str, _Sampler] = {}
        self._last: set[Trace] = set()  # each has used up a count
        self.is_on = False
        self._apply()

    def sample(self, model: str, face: str, parent: Parent | None) -> Trace | None:
        """The face's trace. A caller that traces has decided already, if spans can join its own."""
        sampler, destination = self._models.get(model, self._global), self._given.destination
        if not sampler.is_on or destination is None:
            return None
        is_last = False
        if parent is not None and destination.has_spans:
            if not parent.is_sampled:
                return None
        else:
            sampler.seen += 1
            if not sampler.rate or sampler.seen % sampler.rate:
                return None
            counter = sampler if "trace_count" in sampler.own else self._global
            if not (count := counter.settings["trace_count"]):
                return None
            if count > 0:
                counter.own["trace_count"], is_last = count - 1, count == 1
        has_tensors = "TENSORS" in sampler.levels and not destination.has_spans
        has_times = "TIMESTAMPS" in sampler.levels
        trace = Trace(destination, parent or Parent.new(), has_times, has_tensors, face)
        if is_last:
            self._last.add(trace)
        return trace

    def end(self, trace: Trace, error: InferenceError | None) -> None:
        trace.end(error)
        if trace in self._last:
            self._last.remove(trace)
            if isinstance(trace.destination, TraceFiles):
                writer.add(trace.destination.finish_numbered)

    def update(self, model: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """All of them or none, with None to drop one. Returns the settings that then hold."""
        if "trace_file" in changes:
            message = "trace file location can not be updated through network protocol"
            raise InferenceError(message, Code.UNSUPPORTED)
        known = {key: changes[key] for key in DEFAULTS if changes.get(key, []) != []}
        parsed = {key: None if value is None else parse(key, value) for key, value in known.items()}
        if self._given.destination is None and parsed.get("trace_level") not in (None, ["OFF"]):
            raise invalid(f"Attempting to set invalid trace setting: {self._given.why_not}")
        sampler = self._models.get(model) or _Sampler(self._global.settings)
        sampler = sampler if model else self._global
        for key, value in parsed.items():
            if value is None:
                sampler.own.pop(key, None)
            else:
                sampler.own[key] = value
        if model and sampler.own:
            self._models[model] = sampler
        else:
            self._models.pop(model, None)
        self._apply()
        shown_keys = [*DEFAULTS][: -1 if "url" in self._given.fixed else None]
        values = {key: sampler.settings[key] for key in shown_keys}
        texts = {key: v if isinstance(v, list) else str(v) for key, v in values.items()}
        return texts | dict(self._given.fixed)

    def close(self, deadline: float) -> None:
        """Block until the traces are out, or until it is too late."""
        if self._given.destination is not None:
            writer.add(self._given.destination.close)
            writer.flush(deadline)

    def _apply(self) -> None:
        samplers, destination = [self._global, *self._models.values()], self._given.destination
        for sampler in samplers:
            sampler.refresh()
        if destination is not None:
            self.is_on = any(sampler.is_on for sampler in samplers)
            writer.start()
        if isinstance(destination, TraceFiles):
            given = [each.own.get("log_frequency") for each in self._models.values()]
            least = min(filter(None, [self._global.settings["log_frequency"], *given]), default=0)
            writer.add(partial(setattr, destination, "frequency", least))
