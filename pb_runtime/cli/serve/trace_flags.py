"""From --trace-config, and the older flags that it replaces, to the tracer's settings.

A server is of use without its traces, so a setting that is wrong gets a warning and no more.
"""

from __future__ import annotations

import os
from argparse import Namespace
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from pb_runtime.cli.serve.flags import OLD_TRACE_FLAGS
from pb_runtime.errors import InferenceError
from pb_runtime.server.refusals import log
from pb_runtime.server.tracer import DEFAULTS, TraceSettings, parse
from pb_runtime.tracing.files import TraceFiles

_CHANGEABLE = {
    "level": "trace_level",
    "rate": "trace_rate",
    "count": "trace_count",
    "triton,log-frequency": "log_frequency",
}
_BATCHING = {
    "bsp_max_queue_size": 2048,
    "bsp_schedule_delay": 5000,
    "bsp_max_export_batch_size": 512,
}
_KNOWN = {*_CHANGEABLE, "mode", "triton,file"}
_KNOWN |= {f"opentelemetry,{key}" for key in ("url", "resource", *_BATCHING)}
_URL = "http://localhost:4318/v1/traces"

Given = dict[str, list[str]]


def trace_settings(flags: Namespace) -> TraceSettings:
    given = _gather(flags)
    initial = dict(DEFAULTS)
    for flag, key in _CHANGEABLE.items():
        if values := given[flag]:
            try:
                initial[key] = parse(key, values if flag == "level" else values[-1])
            except InferenceError as error:
                log.warning("--trace-config=%s is ignored: %s", flag, error.message)
    if (mode := _last(given, "mode", "triton").lower()) not in ("triton", "opentelemetry"):
        log.warning("--trace-config=mode is triton or opentelemetry, so %r is ignored", mode)
    settings = (_to_collector if mode == "opentelemetry" else _to_files)(given, initial)
    if settings.destination is None and initial["trace_level"] != ["OFF"]:
        log.warning("nothing is traced: %s", settings.why_not)
        initial["trace_level"] = ["OFF"]
    return settings


def _gather(flags: Namespace) -> Given:
    given: Given = defaultdict(list)
    for key in OLD_TRACE_FLAGS:
        name = key if key in _CHANGEABLE else f"triton,{key}"
        given[name] += getattr(flags, f"trace_{key.replace('-', '_')}")
    for setting in flags.trace_config:
        name, _, value = setting.partition("=")
        if name.removeprefix(",") not in _KNOWN:
            log.warning("--trace-config=%s is not a setting, and is ignored", name)
        given[name.removeprefix(",")].append(value)
    return given


def _last(given: Given, name: str, default: str = "") -> str:
    return given[name][-1] if given[name] else default


def _to_files(given: Given, initial: dict[str, Any]) -> TraceSettings:
    file = _last(given, "triton,file")
    fixed = {"trace_file": file, "trace_mode": "triton"}
    if not (path := Path(file).absolute()).parent.is_dir() or path.is_dir():
        problem = f"{file} cannot be a file" if file else "trace file name is not given"
        return TraceSettings(initial, fixed, None, f"{problem}; see --trace-config=triton,file=")
    return TraceSettings(initial, fixed, TraceFiles(path))


def _to_collector(given: Given, initial: dict[str, Any]) -> TraceSettings:
    url, resources = _last(given, "opentelemetry,url"), given["opentelemetry,resource"]
    batching = {
        key: _last(given, f"opentelemetry,{key}", os.environ.get(f"OTEL_{key.upper()}", str(usual)))
        for key, usual in _BATCHING.items()
    }
    fixed = {"trace_mode": "opentelemetry", "url": url or _URL, **batching}
    if resources:
        fixed["resource"] = resources[-1]
    with suppress(ModuleNotFoundError):
        from pb_runtime.tracing.collector import Collector

        resource = dict(each.partition("=")[::2] for each in resources)
        try:
            collector = Collector(url or None, resource, {k: int(v) for k, v in batching.items()})
        except ValueError as error:
            return TraceSettings(initial, fixed, None, f"a bsp_ setting is wrong: {error}")
        return TraceSettings(initial, fixed, collector)
    return TraceSettings(initial, fixed, None, "that mode needs: pip install 'pb-runtime[otel]'")
