"""A finished profile, as its caller gets it."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field

from pb_runtime.profiling.samples import PERIOD, CodeSite, ProfileData
from pb_runtime.profiling.text import place, printable

_MOST_LINES = 1000
_SHOWN_LINES = 15
_MOST_NOTES = 20
_MOST_IDLE_LINES = 3


@dataclass(frozen=True)
class HotLine:
    """A line of a model's own code, with the time spent on it and in the libraries it called."""

    model: str
    file: str
    line: int
    function: str
    source: str
    seconds: float  # by the clock, summed over instances and threads
    share: float  # of all lines' seconds, from 0 to 1


@dataclass(frozen=True, repr=False)
class Profile:
    """Where a model's time went. `str` gives a table of the hottest lines.

    Attributes:
        model: The name that was asked for.
        seconds: How long it was sampled.
        busy: For the model, or each step of an ensemble, the share of its instances' time that
            was spent in its code.
        lines: The hottest first.
        notes: What happened meanwhile, and what could not be seen.
        svg: A flame graph, as the text of a file that needs no other.
    """

    model: str
    seconds: float
    busy: dict[str, float]
    lines: list[HotLine]
    notes: list[str]
    svg: str = field(compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the flame graph to a file."""
        with open(path, "w", encoding="utf-8") as file:
            file.write(self.svg)

    def __str__(self) -> str:
        text = [_heading(self.model, self.seconds, self.busy), ""]
        text += _table(self.lines, self.model) or ["No time was seen in the model's code."]
        text += ["", *(f"note: {note}" for note in self.notes)] if self.notes else []
        return "\n".join(map(printable, text))

    def __repr__(self) -> str:
        return f"<Profile of {self.model!r}: {self.seconds:.3g} s, {len(self.lines)} lines>"

    def _repr_svg_(self) -> str:
        """A notebook shows the flame graph."""
        return self.svg


def summarize(name: str, seconds: float, models: list[str], gathered: ProfileData) -> Profile:
    from pb_runtime.profiling.flame import draw

    ticks = Counter[tuple[str, CodeSite]]()
    for stack, count in gathered.stacks.items():
        # A comprehension or a lambda shares its line with the function around it.
        site = stack.blamed
        ticks[stack.model, next(s for s in stack.sites if _is_same_line(s, site))] += count
    total = ticks.total()
    lines = [
        HotLine(model, s.file, s.line, s.function, s.source, round(n * PERIOD, 3), n / total)
        for (model, s), n in ticks.most_common(_MOST_LINES)
    ]
    busy = {each: gathered.busy_ticks[each] / (gathered.ticks[each] or 1) for each in models}
    notes = [*list(gathered.notes)[:_MOST_NOTES], *_idle_threads(gathered, seconds)]
    svg = draw(_heading(name, seconds, busy), gathered.stacks)
    return Profile(name, round(seconds, 3), busy, lines, notes, svg)


def _is_same_line(one: CodeSite, other: CodeSite) -> bool:
    return (one.line, one.file) == (other.line, other.file)


def _idle_threads(gathered: ProfileData, seconds: float) -> list[str]:
    """One of them may be what hangs, so those that waited for most of the time are named."""
    return [
        f"left out as idle: {stack.thread} of '{stack.model}', which waits at"
        f" {place(stack.blamed.file, stack.blamed.line)}"
        for stack, ticks in gathered.idle_stacks.most_common(_MOST_IDLE_LINES)
        if ticks * PERIOD > seconds / 2
    ]


def _heading(name: str, seconds: float, busy: dict[str, float]) -> str:
    shares = (f"{'' if m == name else f'{m} '}{share:.0%}" for m, share in busy.items())
    return f"{name}, sampled for {seconds:.3g} s. Busy: {', '.join(shares) or 'never'}"


def _table(lines: list[HotLine], name: str) -> list[str]:
    if not lines:
        return []
    shown, rest = lines[:_SHOWN_LINES], lines[_SHOWN_LINES:]
    rows = [["share", "seconds", "model", "line", "function", "source"]]
    for each in shown:
        where = [each.model, place(each.file, each.line), each.function, each.source]
        rows.append([f"{each.share:.1%}", f"{each.seconds:.2f}", *map(printable, where)])
    if all(each.model == name for each in shown):
        rows = [row[:2] + row[3:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join(
            cell.rjust(width) if column < 2 else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    if rest:
        share = f"{sum(each.share for each in rest):.1%}"
        table.append(f"{share:>{widths[0]}}  in {len(rest)} more")
    return table
