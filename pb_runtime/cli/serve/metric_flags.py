"""From --metrics-config and its kin to the exporter's settings."""

from __future__ import annotations

from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from pb_runtime.cli.serve.flags import boolean
from pb_runtime.cli.usage import UsageError
from pb_runtime.server.metrics import MetricSettings
from pb_runtime.server.refusals import log


def metric_settings(flags: Namespace) -> MetricSettings:
    chosen: dict[str, Any] = {}
    for setting in flags.metrics_config:
        key, _, value = setting.partition("=")
        if key not in _PARSERS:
            log.warning("--metrics-config=%s is not supported, and is ignored", key)
            continue
        try:
            chosen[key] = _PARSERS[key](value)
        except ArgumentTypeError as error:
            raise UsageError(f"--metrics-config={key}: {error}") from None
    seconds = flags.metrics_interval_ms / 1000
    return MetricSettings(**chosen, cpu=flags.allow_cpu_metrics, kept_seconds=seconds)


def _quantiles(text: str) -> tuple[float, ...]:
    """Triton's error of rank may follow each. It is not used, since ranks are exact here."""
    problem = ArgumentTypeError(
        f"expected QUANTILE:ERROR pairs from 0 to 1, such as 0.5:0.05,0.99:0.001; got {text!r}"
    )
    try:
        pairs = [[float(part) for part in pair.split(":")] for pair in text.split(",") if pair]
    except ValueError:
        raise problem from None
    if not pairs or any(len(pair) > 2 or not all(0 <= n <= 1 for n in pair) for pair in pairs):
        raise problem
    return tuple(sorted({pair[0] for pair in pairs}))


_PARSERS: dict[str, Callable[[str], object]] = {
    "counter_latencies": boolean,
    "summary_latencies": boolean,
    "histogram_latencies": boolean,
    "summary_quantiles": _quantiles,
}
