"""Custom metrics. Values live in the host, so instances share them and restarts keep them.

Everything is checked here, where the model can be told, so an update needs no answer.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Mapping, Sequence

from triton_python_backend_utils import _host
from triton_python_backend_utils._convert import Real, Text, any_text, real, text
from triton_python_backend_utils._errors import TritonModelException


class MetricKind(enum.IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class MetricFamily:
    """A named counter, gauge or histogram, with one series for each set of labels."""

    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: Text, description: Text, kind: int) -> None:
        self._name = text("name", name)
        self._kind = MetricKind(kind)
        self._host = _host.current()
        self._host.call(
            "metric_family",
            name=self._name,
            description=any_text(description),
            kind=self._kind.name.lower(),
        )

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[Real] | None = None
    ) -> Metric:
        """The series with these labels. A histogram needs its buckets' upper bounds."""
        labels = {} if labels is None else labels
        if not isinstance(labels, Mapping):
            raise _refused("Labels must be a dictionary.")
        if not all(isinstance(part, str) for pair in labels.items() for part in pair):
            raise _refused("Label names and values must be strings.")
        if self._kind is MetricKind.HISTOGRAM and buckets is None:
            raise _refused("Missing required buckets.")
        if self._kind is not MetricKind.HISTOGRAM and buckets is not None:
            raise _refused("Unexpected buckets found.")
        bounds = [] if buckets is None else [real("a bucket", bound) for bound in buckets]
        if not all(low < high for low, high in itertools.pairwise(bounds)):
            raise _refused("Bucket Boundaries must be strictly sorted.")
        plain = {text("a label", name): text("a label", value) for name, value in labels.items()}
        series = self._host.call("metric", name=self._name, labels=plain, bounds=bounds)
        return Metric(self._host, series, self._kind)


def _refused(why: str) -> TritonModelException:
    return TritonModelException(f"Failed to create metric. {why}")


class Metric:
    """One series of a family; `MetricFamily.Metric` makes it."""

    def __init__(self, host: _host.Host, series: int, kind: MetricKind) -> None:
        self._host = host
        self._series = series
        self._kind = kind

    def increment(self, value: Real) -> None:
        self._require("Increment", MetricKind.COUNTER, MetricKind.GAUGE)
        if self._kind is MetricKind.COUNTER and not real("value", value) >= 0:
            raise TritonModelException(
                "Failed to increment metric value: TRITONSERVER_METRIC_KIND_COUNTER can only be"
                " incremented monotonically by non-negative values."
            )
        self._update("increment", value)

    def set(self, value: Real) -> None:
        self._require("Set", MetricKind.GAUGE)
        self._update("set", value)

    def observe(self, value: Real) -> None:
        self._require("Observe", MetricKind.HISTOGRAM)
        self._update("observe", value)

    def value(self) -> float:
        self._require("Value", MetricKind.COUNTER, MetricKind.GAUGE)
        return float(self._host.call("metric_value", series=self._series))

    def _update(self, how: str, value: Real) -> None:
        self._host.notify("metric_update", series=self._series, how=how, value=real("value", value))

    def _require(self, action: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            verb = "get" if action == "Value" else action.lower()
            raise TritonModelException(
                f"Failed to {verb} metric value:"
                f" TRITONSERVER_METRIC_KIND_{self._kind.name} does not support {action}"
            )
