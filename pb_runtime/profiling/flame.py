"""A flame graph as SVG, with no script and no link. Callers are on top, and the widest first."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from unicodedata import east_asian_width

from pb_runtime.profiling.samples import PERIOD, CodeSite, SampledStack
from pb_runtime.profiling.text import place, printable

_WIDTH, _MARGIN, _TOP, _ROW = 1200, 12, 58, 20
_LETTER = 7.3  # the width of one, in the font below
_NARROWEST = 3.0
_MOST_BOXES = 5000
_LEGEND = (
    "Width is time, and each call lies below its caller. Orange is the model's code,"
    " and blue is a library's. Point at a box for more."
)


@dataclass
class _Box:
    ticks: int = 0
    below: dict[CodeSite | str, _Box] = field(default_factory=dict)


def draw(heading: str, stacks: Mapping[SampledStack, int]) -> str:
    root = _Box()
    for stack, ticks in stacks.items():
        box = root
        box.ticks += ticks
        path: list[CodeSite | str] = [stack.model, stack.thread, *stack.sites]
        for key in filter(None, path):
            box = box.below.get(key) or box.below.setdefault(key, _Box())
            box.ticks += ticks
    rows, boxes = 0, []
    for (depth, x, width, key, ticks), _ in zip(_lay_out(root), range(_MOST_BOXES), strict=False):
        rows = depth + 1
        boxes.append(_draw_box(key, x, _TOP + depth * _ROW, width, ticks, root.ticks))
    height, room = _TOP + rows * _ROW + _MARGIN, _WIDTH - 2 * _MARGIN
    legend = _LEGEND if boxes else "No time was seen in the model's code."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
            f' viewBox="0 0 {_WIDTH} {height}" font-size="12" fill="#1f2328"'
            ' font-family="DejaVu Sans Mono, Menlo, Consolas, monospace">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="{_MARGIN}" y="24" font-weight="bold">{_fit(heading, room)}</text>',
            f'<text x="{_MARGIN}" y="44" fill="#59636e">{legend}</text>',
            *boxes,
            "</svg>\n",
        ]
    )


def _lay_out(root: _Box) -> Iterator[tuple[int, float, float, CodeSite | str, int]]:
    """Row by row, each box that is wide enough to see."""
    scale = (_WIDTH - 2 * _MARGIN) / (root.ticks or 1)
    parents = deque([(0, float(_MARGIN), root)])
    while parents:
        depth, x, parent = parents.popleft()
        for key, box in sorted(parent.below.items(), key=lambda item: -item[1].ticks):
            if (width := box.ticks * scale) < _NARROWEST:
                break
            yield depth, x, width, key, box.ticks
            parents.append((depth + 1, x, box))
            x += width


def _draw_box(key: CodeSite | str, x: float, y: int, width: float, ticks: int, total: int) -> str:
    time = f"{ticks / total:.1%}, {ticks * PERIOD:.2f} s"
    if isinstance(key, str):
        label, details, colour = f"{key} ({ticks / total:.0%})", [key, time], "#d8dee4"
    else:
        label = f"{key.function} ({place(key.file, key.line)}) {key.source}".rstrip()
        details = [f"{key.file}:{key.line} in {key.function}", key.source, time]
        shade = zlib.crc32(label.encode(errors="replace")) % 40
        red, green, blue = (255, 170 + shade, 110) if key.is_own else (160, 190 + shade // 2, 240)
        colour = f"#{red:02x}{green:02x}{blue:02x}"
    title = "\n".join(escape(printable(each), quote=False) for each in details if each)
    return (
        f'<g><title>{title}</title><rect x="{x:.1f}" y="{y}" width="{width - 0.5:.1f}"'
        f' height="{_ROW - 1}" rx="2" fill="{colour}"/>'
        f'<text x="{x + 4:.1f}" y="{y + 14}">{_fit(label, width - 8)}</text></g>'
    )


def _fit(text: str, width: float) -> str:
    """As much of it as fits, escaped."""
    text, room = printable(text), width / _LETTER
    for index, letter in enumerate(text):
        room -= 2 if east_asian_width(letter) in "WF" else 1
        if room < 0:
            return escape(f"{text[: index - 1]}…", quote=False) if index > 3 else ""
    return escape(text, quote=False)
