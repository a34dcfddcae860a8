"""Drawing the rows in the room that there is. All text is `Text`, so none is taken for markup."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from rich.cells import cell_len
from rich.text import Text

from pb_runtime.cli.top.rows import ModelRow, Overview
from pb_runtime.profiling.text import printable

_GAP = 2
_ROOM_FOR_NAMES = 18  # columns give way until a name has this many cells, or all that it needs
_STATE_STYLES = {"ready": "green", "asleep": "dim", "loading": "yellow"}


def _duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{_short(seconds * scale)}{unit}"
    return f"{_short(seconds)}s"


def _size(size: float) -> str:
    for unit in "BKMGT":
        if size < 999.5 or unit == "T":
            break
        size /= 1024
    return f"{_short(size)}{unit}"


def _count(count: float) -> str:
    for unit, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 10 * scale:
            return f"{count / scale:.0f}{unit}"
    return _short(count)


def _short(number: float) -> str:
    return f"{number:.1f}".removesuffix(".0") if number < 10 else f"{number:.0f}"


class TopColumn(NamedTuple):
    heading: str
    field: str
    show: Callable[[Any], str]
    width: int  # it is fixed, so that the table stands still
    need: int  # in a narrow terminal, the lowest gives way first


_COLUMNS = (
    TopColumn("STATE", "state", str, 11, 0),
    TopColumn("REQ/S", "rate", _count, 5, 10),
    TopColumn("P50", "p50", _duration, 5, 8),
    TopColumn("P99", "p99", _duration, 5, 11),
    TopColumn("QUEUE", "queue", _duration, 5, 7),
    TopColumn("WAIT", "waiting", _count, 4, 1),
    TopColumn("BATCH", "batch", _count, 5, 4),
    TopColumn("ERRS", "errors", _count, 4, 9),
    TopColumn("RSTRT", "restarts", _count, 5, 3),
    TopColumn("INST", "instances", _count, 4, 2),
    TopColumn("CPU", "cpu", lambda cores: f"{cores:.0%}", 5, 6),
    TopColumn("MEM", "memory", _size, 4, 5),
)
_GPU_COLUMN = TopColumn("GPUMEM", "gpu_memory", _size, 6, 6)  # only while a model has any


def heading(url: str, overview: Overview, rows: list[ModelRow], width: int) -> list[Text]:
    arena, memory = overview["arena"], overview["memory"]
    facts = [f"{len(rows)} model{'' if len(rows) == 1 else 's'}"]
    if unready := sum(row.state not in ("ready", "asleep") for row in rows):
        facts[0] += f", {unready} not ready"
    facts.append(f"arena {_size(arena['used'])} of {_size(arena['limit'])}")
    if memory:
        facts.append(f"memory {_size(memory['used'])} of {_size(memory['limit'])}")
    title, rest = Text(url, "bold"), Text("   ".join(facts))
    line = Text.assemble(title, "   ", rest)
    gpus = map(_gpu_line, overview.get("gpus", ()))  # an older server tells of none
    return [*([line] if line.cell_len <= width else [title, rest]), *gpus]


def _gpu_line(gpu: dict[str, Any]) -> Text:
    facts = []
    if gpu["utilization"] is not None:
        facts.append(f"busy {gpu['utilization']:4.0%}")
    if gpu["memory_total_bytes"] is not None:
        facts.append(
            f"memory {_size(gpu['memory_used_bytes'])} of {_size(gpu['memory_total_bytes'])}"
        )
    if gpu["power_usage"] is not None:
        limit = f" of {gpu['power_limit']:.0f}W" if gpu["power_limit"] else ""
        facts.append(f"power {gpu['power_usage']:.0f}W{limit}")
    title = (f"GPU {gpu['ordinal']:d}", "bold")
    return Text.assemble(title, "   ", "   ".join(facts), "   ", (printable(gpu["name"]), "dim"))


def table(rows: list[ModelRow], order: str, width: int, most_lines: int | None) -> list[Text]:
    longest = max([cell_len(row.name) for row in rows] + [len("MODEL")])
    columns = [*_COLUMNS, *[_GPU_COLUMN] * any(row.gpu_memory for row in rows)]
    while len(columns) > 1 and width - _width(columns) < min(longest, _ROOM_FOR_NAMES):
        columns.remove(min(columns, key=lambda each: (each.field == order, each.need)))
    room = max(min(longest, width - _width(columns)), 1)
    titles = Text(style="bold reverse")
    titles.append("MODEL", "underline" if order == "name" else "").append(" " * (room - 5))
    for column in columns:
        titles.append(" " * (_GAP + column.width - len(column.heading)))
        titles.append(column.heading, "underline" if column.field == order else "")
    shown = rows if most_lines is None or len(rows) < most_lines else rows[: max(most_lines - 2, 0)]
    lines = [titles, *(_line(row, columns, room) for row in shown)]
    if len(shown) < len(rows):
        lines.append(Text(f"and {len(rows) - len(shown)} more; see --model and --once", "dim"))
    return lines


def _width(columns: list[TopColumn]) -> int:
    return sum(_GAP + column.width for column in columns)


def _line(row: ModelRow, columns: list[TopColumn], room: int) -> Text:
    """The name has its state's colour, and a `!` where the state matters and has no column."""
    is_serving = row.state in ("ready", "asleep")
    mark = "" if is_serving or columns[0].field == "state" else "!"
    name = Text(
        _shortened(mark + row.name, room), "" if row.state == "ready" else _state_style(row)
    )
    name.truncate(room, pad=True)
    line = Text.assemble(name)
    for column in columns:
        value = getattr(row, column.field)
        text = "-" if value is None else column.show(value)
        line.append(text.rjust(_GAP + column.width), _style(row, column.field) if value else "dim")
    return line


def _shortened(name: str, room: int) -> str:
    """The middle goes, since names often differ only at their end."""
    kept = room - 1
    while cell_len(name) > room and kept > 0:
        short = f"{name[: (kept + 1) // 2]}~{name[len(name) - kept // 2 :]}"
        if cell_len(short) <= room:
            return short
        kept -= 1
    return name


def _state_style(row: ModelRow) -> str:
    return _STATE_STYLES.get(row.state, "bold red")


def _style(row: ModelRow, field: str) -> str:
    if field == "state":
        return _state_style(row)
    if field == "errors":
        return "bold red" if row.is_failing else "red"
    has_long_tail = field == "p99" and (row.p99 or 0) > max(10 * (row.p50 or 0), 0.005)
    return "yellow" if has_long_tail or field in ("restarts", "waiting") else ""
