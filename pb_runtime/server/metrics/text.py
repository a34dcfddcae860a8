"""Prometheus' text format, in Triton's form, which scripts parse."""

from __future__ import annotations

import math
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest

CONTENT_TYPE = b"text/plain; charset=utf-8"

Labels = dict[str, str]


def add_histogram(
    family: Metric, labels: Labels, within: Iterable[tuple[float, int]], count: int, total: float
) -> None:
    """`within` gives each bound, and how many observations were at most that."""
    buckets = {number_label(bound): some for bound, some in within}
    for bound, some in (buckets | {"+Inf": count}).items():
        family.add_sample(f"{family.name}_bucket", {**labels, "le": bound}, some)
    add_totals(family, labels, count, total)


def add_totals(family: Metric, labels: Labels, count: int, total: float) -> None:
    family.add_sample(f"{family.name}_sum", labels, total)
    family.add_sample(f"{family.name}_count", labels, count)


def number_label(number: float) -> str:
    """As Triton writes it. A query matches a label's text, so le="1.0" is not le="1"."""
    return f"{number:.16g}" if math.isfinite(number) else "+Inf" if number > 0 else "-Inf"


def sample_names(family: Metric) -> list[str]:
    has_parts = family.type in ("histogram", "summary")
    return [family.name + end for end in (("", "_bucket", "_sum", "_count") if has_parts else [""])]


class _One:
    def __init__(self, family: Metric) -> None:
        self.collect = lambda: [family]


def render(family: Metric, with_heading: bool) -> bytes:
    """No `_total` is added to the name of a counter, and numbers are plain."""
    text = generate_latest(_One(family))
    description, kind, *samples = text.split(b"\n")
    if family.type == "counter":
        added, name = f"{family.name}_total".encode(), family.name.encode()
        description, kind = description.replace(added, name, 1), kind.replace(added, name, 1)
    heading = [description, kind] if with_heading else []
    return b"\n".join([*heading, *map(_with_plain_number, samples)])


def _with_plain_number(sample: bytes) -> bytes:
    """The library writes 12345678 as 1.2345678e+07, and 3 as 3.0."""
    series, _, text = sample.rpartition(b" ")
    if not text or not math.isfinite(value := float(text)):
        return sample
    is_count = value.is_integer() and abs(value) < 2**64
    return b"%b %r" % (series, int(value) if is_count else value)
