"""From --metrics-config and its kin to the exporter's settings."""

from __future__ import annotations

from argparse import ArgumentTypeError, Namespace

from pb_runtime.cli.serve.flags import boolean
from pb_runtime.cli.usage import UsageError
from pb_runtime.server.metrics import MetricSettings
from pb_runtime.server.refusals import log


def metric_settings(flags: Namespace) -> MetricSettings:
    wanted = True
    for setting in flags.metrics_config:
        key, _, value = setting.partition("=")
        if key != "counter_latencies":
            log.warning("--metrics-config=%s is not supported, and is ignored", key)
            continue
        try:
            wanted = boolean(value)
        except ArgumentTypeError as error:
            raise UsageError(f"--metrics-config={key}: {error}") from None
    return MetricSettings(wanted)
