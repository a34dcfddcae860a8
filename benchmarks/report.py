"""A run's results as a terminal table, as Markdown, and as a chart."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness import ROWS, Row, duration

COLUMNS = ("row", "work", "ours", "p99", "CPU", "peer", "peer's", "p99", "CPU", "result", "target")
_GENERATED = re.compile(r"(<!-- make bench -->\n).*(<!-- end -->)", re.S)


@dataclass(frozen=True)
class Outcome:
    row: Row
    ours: float
    peer: float | None

    @property
    def score(self) -> float | None:
        skipped = self.row.peer and self.peer is None
        return None if skipped else self.row.target.score(self.ours, self.peer)

    @property
    def verdict(self) -> str:
        if self.score is None:
            return "skipped"
        is_met = self.row.target.is_met
        return "" if is_met is None else "met" if is_met(self.score) else "MISSED"

    def cells(self) -> list[str]:
        row = self.row
        result = "" if self.score is None else row.target.format.format(self.score)
        target = ": ".join(filter(None, (row.target.text, self.verdict)))
        ours, theirs = self._figures(self.ours), self._figures(self.peer)
        return [row.name, row.work, *ours, row.peer, *theirs, result, target]

    def _figures(self, figure: float | None) -> list[str]:
        extras = (getattr(figure, name, None) for name in ("p99", "cpu"))
        median = "" if figure is None else self.row.show(figure)
        return [median, *(duration(seconds) if seconds else "" for seconds in extras)]


def show(outcomes: list[Outcome]) -> None:
    table = Table(*COLUMNS, box=box.SIMPLE_HEAD, caption=_machine())
    for outcome in outcomes:
        table.add_row(*outcome.cells(), style="red" if outcome.verdict == "MISSED" else None)
    Console(width=None if sys.stdout.isatty() else 220).print(table)


def publish(outcomes: list[Outcome], page: Path) -> None:
    """Replace the rows of `page` that were measured. With all of Triton's, draw the chart too."""
    text = page.read_text()
    measured = [outcome for outcome in outcomes if outcome.score is not None]
    rows = {found[1]: found[0] for found in re.finditer(r"^\| (\S+) \|.*\n", text, re.MULTILINE)}
    rows |= {outcome.row.name: _line(outcome.cells()) for outcome in measured}
    lines = [_line(COLUMNS), _line(["---"] * len(COLUMNS)), *(rows.get(r.name, "") for r in ROWS)]
    table = f"{''.join(lines)}\n{_machine()}.\n"
    page.write_text(_GENERATED.sub(lambda old: old[1] + table + old[2], text))
    beside_triton = [each for each in measured if "Triton" in each.row.peer]
    if len(beside_triton) == sum("Triton" in row.peer for row in ROWS):
        _draw(beside_triton, page.with_suffix(".svg"))


def _line(cells) -> str:
    return f"| {' | '.join(cells)} |\n"


def _draw(outcomes: list[Outcome], path: Path) -> None:
    from matplotlib import figure, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pb-runtime", "font.size": 9})
    # A row whose target is a ceiling reports ours over theirs; the chart has more as better.
    ratios = [1 / o.score if o.row.target.text.startswith("at most") else o.score for o in outcomes]
    axes = figure.Figure((8, 0.9 + 0.28 * len(outcomes)), layout="tight").subplots()
    colours = ["#2a7f62" if ratio >= 1 else "#b5482a" for ratio in ratios]
    bars = axes.barh(range(len(outcomes)), ratios, color=colours)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.set_yticks(range(len(outcomes)), [outcome.row.work for outcome in outcomes])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as good as Triton (the line is Triton)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def _machine() -> str:
    return (
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores,"
        f" Python {platform.python_version()}, NumPy {np.__version__}"
    )
