"""Show a smoke test's findings, to a person or as JSON. A model's text is never read as markup."""

from __future__ import annotations

import dataclasses
import json
import math
import textwrap
from collections.abc import Iterator

from pb_runtime.cli.smoke.findings import (
    Findings,
    Measurement,
    ModelFindings,
    Preview,
    Saving,
    Trial,
    Value,
)

_VALUES_SHOWN = 6
_CHARACTERS_SHOWN = 60
_RESPONSES_SHOWN = 5
_REQUESTS_SHOWN = 5
_WORTH_SHARING = 50e6  # bytes; a stub with NumPy alone has about a third of that

# Pieces of text, each plain or with its style.
Line = list[str | tuple[str, str]]


def write_json(findings: Findings) -> None:
    print(json.dumps(dataclasses.asdict(findings), allow_nan=False))


def write_text(findings: Findings) -> None:
    from rich.console import Console
    from rich.text import Text

    # Unwrapped, a traceback's paths can be clicked and searched for.
    console = Console(soft_wrap=True)
    for line in _lines(findings):
        text = Text.assemble(*line)
        text.plain = text.plain.encode(console.encoding, "backslashreplace").decode(
            console.encoding
        )
        console.print(text)


def _lines(findings: Findings) -> Iterator[Line]:
    for model in findings.models:
        yield from _model(model)
        yield []
    failed = [model.name for model in findings.models if not model.passed]
    summary: Line = [(f"{len(findings.models) - len(failed)} passed", "green")]
    if failed:
        summary += [", ", (f"{len(failed)} failed: {', '.join(failed)}", "bold red")]
    yield [*summary, (f"  finalize {_time(findings.finalize_ms)}", "dim")]


def _model(model: ModelFindings) -> Iterator[Line]:
    verdict = ("PASS", "bold green") if model.passed else ("FAIL", "bold red")
    yield [verdict, " ", (model.name, "bold"), (f"  load {_time(model.load_ms)}", "dim")]
    for trial in model.requests[:_REQUESTS_SHOWN]:
        yield from _trial(trial)
    if len(model.requests) > _REQUESTS_SHOWN:
        yield [(f"  ... and {len(model.requests) - _REQUESTS_SHOWN} more requests", "dim")]
    if compared := sum(len(trial.as_expected) for trial in model.requests):
        yield [(f"  {compared} output{'s' * (compared > 1)} as expected", "green")]
    for measured in model.measurements:
        yield _measurement(measured)
    saving = model.preloading
    if model.passed and saving and saving.bytes_per_instance >= _WORTH_SHARING:
        yield _saving(saving)
    for error in model.errors:
        yield [(f"  {error.stage} failed ({error.code}): ", "red"), error.message.rstrip()]
        if error.traceback:
            yield [textwrap.indent(error.traceback.rstrip(), "    ")]
    for note in model.notes:
        yield [(f"  {note}", "yellow")]
    for obstacle in model.on_triton:
        yield [("  on Triton: ", "yellow"), obstacle]


def _measurement(measured: Measurement) -> Line:
    shares = {
        "model": measured.model_ms,
        "queue": measured.queue_ms,
        "runtime": measured.runtime_ms,
    }
    split = " + ".join(f"{name} {_time(ms)}" for name, ms in shares.items() if ms)
    return [
        f"  latency {_time(measured.latency_ms)}" + (f" = {split}" if split else ""),
        f"  memory {measured.memory_growth_bytes / 1e6:+.1f} MB",
        (f"  version {measured.version}, {measured.repeats} repeats", "dim"),
    ]


def _saving(saving: Saving) -> Line:
    memory, time = f"{saving.bytes_per_instance / 1e6:,.0f} MB", _time(saving.ms_per_restart)
    how_much = "up to" if saving.mode == "initialize" else "the imports' part of"
    text = f"{how_much} {memory} for each further instance, and {time} at each restart"
    return [(f'  PB_PRELOAD "{saving.mode}" would save {text}', "dim")]


def _trial(trial: Trial) -> Iterator[Line]:
    count = len(trial.responses)
    responses = "" if count == 1 else f", {count} responses"
    yield [f"  version {trial.version}{responses}", (f"  infer {_time(trial.infer_ms)}", "dim")]
    groups = [("in", trial.inputs)]
    for number, outputs in enumerate(trial.responses[:_RESPONSES_SHOWN], 1):
        groups.append(("out" if count == 1 else f"out {number}", outputs))
    rows = [
        (label, name, f"{tensor.dtype} {tensor.shape}", _values(tensor))
        for label, tensors in groups
        for name, tensor in tensors.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for label, name, layout, values in rows:
        yield [
            (f"    {label:{widths[0]}}  ", "dim"),
            (f"{name:{widths[1]}}  ", "cyan"),
            f"{layout:{widths[2]}}  {values}",
        ]
    if count > _RESPONSES_SHOWN:
        yield [(f"    ... and {count - _RESPONSES_SHOWN} more", "dim")]


def _values(tensor: Preview) -> str:
    shown = [_value(value, tensor.dtype) for value in tensor.values[:_VALUES_SHOWN]]
    return " ".join(shown + ["..."] * (math.prod(tensor.shape) > len(shown)))


def _value(value: Value, dtype: str) -> str:
    if dtype == "BYTES":
        text = str(value)
        return repr(text[:_CHARACTERS_SHOWN]) + "..." * (len(text) > _CHARACTERS_SHOWN)
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _time(ms: float) -> str:
    return f"{ms / 1e3:.2f} s" if ms >= 1e3 else f"{ms:.{1 if ms >= 1 else 2}f} ms"
