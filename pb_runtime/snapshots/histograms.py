"""Triton's latency histograms: their names, their units, and the buckets that a config sets."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

FIRST_RESPONSE = "nv_inference_first_response_histogram_ms"
REQUEST = "nv_inference_request_duration_histogram_us"
QUEUE = "nv_inference_queue_duration_histogram_us"
COMPUTE_INPUT = "nv_inference_compute_input_duration_histogram_us"
COMPUTE_INFER = "nv_inference_compute_infer_duration_histogram_us"
COMPUTE_OUTPUT = "nv_inference_compute_output_duration_histogram_us"

Buckets = Mapping[str, tuple[float, ...]]  # by family, in that family's unit

DEFAULT_BUCKETS: Buckets = {
    FIRST_RESPONSE: (100, 500, 2000, 5000),
    REQUEST: (1000, 5000, 25_000, 50_000, 100_000),
    QUEUE: (100, 1000, 5000, 10_000, 50_000),
    COMPUTE_INPUT: (100, 500, 1000, 5000, 10_000),
    COMPUTE_INFER: (1000, 5000, 25_000, 50_000, 100_000),
    COMPUTE_OUTPUT: (100, 500, 1000, 5000, 10_000),
}


def nanoseconds_per_unit(family: str) -> int:
    return 10**6 if family.endswith("_ms") else 10**3


def configured_buckets(config: Mapping[str, Any]) -> Buckets:
    """What `model_metrics` asks for, in order and without repeats. A family may be unknown."""
    buckets = {}
    for control in config.get("model_metrics", {}).get("metric_control", ()):
        bounds = map(float, control.get("histogram_options", {}).get("buckets", ()))
        if finite := tuple(sorted(set(filter(math.isfinite, bounds)))):
            buckets[control.get("metric_identifier", {}).get("family", "")] = finite
    return buckets
