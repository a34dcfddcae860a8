"""The models' custom metrics. A series lives until the last model that made it is unloaded."""

from __future__ import annotations

import itertools
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pb_runtime.errors import Code, InferenceError

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_PAGE = 256  # values
_KINDS = ("counter", "gauge", "histogram")


@dataclass(eq=False)
class Series:
    id: int
    labels: dict[str, str]
    bounds: list[float]
    counts: list[int]  # of a histogram: one for each bound, and one for the rest
    value: float = 0.0  # of a histogram, the sum
    owners: set[object] = field(default_factory=set)


@dataclass(eq=False)
class Family:
    description: str
    kind: str
    series: dict[frozenset[tuple[str, str]], Series] = field(default_factory=dict)
    owners: set[object] = field(default_factory=set)


class Metrics:
    def __init__(self) -> None:
        self._families: dict[str, Family] = {}
        self._series: dict[int, Series] = {}
        self._ids = itertools.count(1)

    def add_family(self, owner: object, name: str, description: str, kind: str) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name) or kind not in _KINDS:
            raise _invalid(f"{name!r} is not a metric name: use letters, digits, _ and :")
        family = self._families.setdefault(name, Family(str(description), kind))
        if family.kind != kind:
            raise _invalid(
                f"Family name already exists with different type: {name} is a {family.kind}"
            )
        family.owners.add(owner)

    def add_series(
        self, owner: object, name: str, labels: dict[str, str], bounds: list[float]
    ) -> int:
        if (family := self._families.get(name)) is None:
            raise _invalid(f"there is no metric family {name!r}")
        for label in labels:
            if not _LABEL.fullmatch(label) or (label == "le" and family.kind == "histogram"):
                raise _invalid(f"{label!r} cannot be the name of a label of {name}")
        labels = {label: str(value) for label, value in labels.items()}
        key = frozenset(labels.items())
        if key not in family.series:
            counts = [0] * (len(bounds) + 1)
            series = Series(next(self._ids), labels, [float(bound) for bound in bounds], counts)
            family.series[key] = self._series[series.id] = series
        family.series[key].owners.add(owner)
        return family.series[key].id

    def update(self, series: int, how: str, value: float) -> None:
        found = self._find(series)
        found.value = float(value) + (0 if how == "set" else found.value)
        if how == "observe":
            found.counts[bisect_left(found.bounds, value)] += 1

    def value(self, series: int) -> float:
        return self._find(series).value

    def forget(self, owner: object) -> None:
        for name, family in list(self._families.items()):
            for key, series in list(family.series.items()):
                series.owners.discard(owner)
                if not series.owners:
                    del family.series[key], self._series[series.id]
            family.owners.discard(owner)
            if not family.owners:
                del self._families[name]

    def _find(self, series: int) -> Series:
        if series not in self._series:
            raise _invalid("this metric is gone, with the model that made it")
        return self._series[series]

    def pages(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each family, a few series at a time. The metrics may change between two pages."""
        for name, family in list(self._families.items()):
            heading = {"kind": family.kind, "description": family.description}
            page: list[dict[str, Any]] = []
            size = 0
            for series in list(family.series.values()):
                if size >= _PAGE:
                    yield name, {**heading, "series": page}
                    page, size = [], 0
                page.append(_describe(family, series))
                size += len(series.counts)
            yield name, {**heading, "series": page}


def _describe(family: Family, series: Series) -> dict[str, Any]:
    if family.kind != "histogram":
        return {"labels": dict(series.labels), "value": series.value}
    *totals, count = itertools.accumulate(series.counts)
    buckets = [list(pair) for pair in zip(series.bounds, totals, strict=True)]
    return {"labels": dict(series.labels), "sum": series.value, "count": count, "buckets": buckets}


def _invalid(message: str) -> InferenceError:
    return InferenceError(message, Code.INVALID_ARG)
