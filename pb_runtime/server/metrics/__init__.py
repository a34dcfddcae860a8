"""Prometheus metrics, read from the engine's snapshots when they are scraped.

Names that start with `nv_` are Triton's.
"""

from pb_runtime.server.metrics.route import metrics_route
from pb_runtime.server.metrics.settings import MetricSettings

__all__ = ["MetricSettings", "metrics_route"]
