"""A run's results as the tables and the chart of the docs. Targets are not shown there."""

import re
from pathlib import Path

from benchmarks.harness import ROWS
from benchmarks.report import Outcome, machine

# The rows of performance.md, by its tables, with what a user would call each. The others go to
# measurements.md. Each is a time or a size, so the peer's figure over ours is better if larger.
TABLES = {
    "overhead": {
        "echo-triton": "Embedded: a 64 B request",
        "echo-small": "Embedded: that request, beside a bare pipe",
        "stream": "Embedded: a stream of 64 B responses",
        "echo-strings": "Embedded: 10,000 short strings",
        "connected-small": "From a connected process: 64 B",
        "bls-triton-small": "A BLS call: 64 B",
        "bls-triton-large": "A BLS call: 16 MiB",
        "served-http-small": "HTTP: 64 B",
        "served-http-batched": "HTTP: 64 B from 32 clients",
        "served-http-image": "HTTP: 588 KiB",
        "served-http-large": "HTTP: 16 MiB",
        "json-infer": "JSON to infer: 32 clients",
        "json-generate": "JSON to generate: 32 clients",
        "json-mosec": "JSON: 32 clients",
        "served-grpc-small": "gRPC: 64 B",
        "served-grpc-batched": "gRPC: 64 B from 32 clients",
        "served-grpc-image": "gRPC: 588 KiB",
        "served-grpc-large": "gRPC: 16 MiB",
        "served-shm-large": "System shared memory: 16 MiB",
    },
    "model": {"embeddings": "Eight sentences to their embeddings"},
}
_TITLES = {name: title for table in TABLES.values() for name, title in table.items()}
_SHORT = ("work", "peer", "times as fast", "ours (p99; CPU)", "peer's (p99; CPU)", "row")
_OTHERS = ("work", "peer", "result", "ours (p99; CPU)", "peer's (p99; CPU)", "row")


def publish(outcomes: list[Outcome], docs: Path) -> None:
    """Replace the rows that were measured, and draw the chart from the page as it then is."""
    lines = {each.row.name: _line(each) for each in outcomes if each.score is not None}
    page = docs / "performance.md"
    for table, titles in TABLES.items():
        _rewrite(page, table, _SHORT, list(titles), lines)
    others = [row.name for row in ROWS if row.name not in _TITLES]
    _rewrite(docs / "measurements.md", "others", _OTHERS, others, lines)
    cells = [line.strip("| \n").split(" | ") for line in _rows_of(page.read_text()).values()]
    ratios = {work: float(ratio) for work, peer, ratio, *_ in cells if peer.startswith("Triton")}
    _draw(ratios, page.with_suffix(".svg"))


def _rows_of(text: str) -> dict[str, str]:
    return {found[1]: found[0] for found in re.finditer(r"^\|.* `(\S+)` \|\n", text, re.MULTILINE)}


def _rewrite(page: Path, table: str, columns, names: list[str], lines: dict[str, str]) -> None:
    text = page.read_text()
    rows = _rows_of(text) | lines
    body = [_joined(columns), "|---" * len(columns) + "|\n", *(rows.get(n, "") for n in names)]
    place = re.compile(rf"(<!-- make bench: {table} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(place.sub(lambda old: f"{old[1]}{''.join(body)}\n{machine()}.\n{old[2]}", text))


def _line(outcome: Outcome) -> str:
    row, sides = outcome.row, []
    for figure in (outcome.ours, outcome.peer):
        median, p99, cpu = outcome.figures(figure)
        sides.append(f"{median} ({p99 or '-'}; {cpu or '-'})" if p99 or cpu else median)
    if row.name in _TITLES:
        work, result = _TITLES[row.name], f"{outcome.peer / outcome.ours:.2f}"
    else:
        work, result = row.work, row.target.format.format(outcome.score)
    return _joined([work, row.peer, result, *sides, f"`{row.name}`"])


def _joined(cells) -> str:
    return f"| {' | '.join(cells)} |\n"


def _draw(ratios: dict[str, float], path: Path) -> None:
    from matplotlib import figure, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pb-runtime", "font.size": 9})
    axes = figure.Figure((8, 0.9 + 0.28 * len(ratios)), layout="tight").subplots()
    colours = ["#2a7f62" if ratio >= 1 else "#b5482a" for ratio in ratios.values()]
    axes.bar_label(axes.barh([*ratios], [*ratios.values()], color=colours), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as fast as Triton (the line is Triton)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, metadata={"Date": None, "Creator": None})
