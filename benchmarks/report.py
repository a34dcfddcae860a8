"""A run's results, with their targets, as a table for the terminal."""

import os
import platform
import sys
from dataclasses import dataclass

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness import Row, duration

COLUMNS = ("row", "work", "ours", "p99", "CPU", "peer", "peer's", "p99", "CPU", "result", "target")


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
        ours, theirs = self.figures(self.ours), self.figures(self.peer)
        return [row.name, row.work, *ours, row.peer, *theirs, result, target]

    def figures(self, figure: float | None) -> list[str]:
        extras = (getattr(figure, name, None) for name in ("p99", "cpu"))
        median = "" if figure is None else self.row.show(figure)
        return [median, *(duration(seconds) if seconds else "" for seconds in extras)]


def show(outcomes: list[Outcome]) -> None:
    table = Table(*COLUMNS, box=box.SIMPLE_HEAD, caption=machine())
    for outcome in outcomes:
        table.add_row(*outcome.cells(), style="red" if outcome.verdict == "MISSED" else None)
    Console(width=None if sys.stdout.isatty() else 220).print(table)


def machine() -> str:
    return (
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores,"
        f" Python {platform.python_version()}, NumPy {np.__version__}"
    )
