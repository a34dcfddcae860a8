"""Measure each row beside its peer, and print the ratios. A missed target is not an error."""

import argparse
import importlib
import pkgutil
import sys
from pathlib import Path

from benchmarks import pages, report, rows
from benchmarks.harness import ROWS


def main() -> None:
    for module in pkgutil.iter_modules(rows.__path__):
        importlib.import_module(f"{rows.__name__}.{module.name}")
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"Rows: {', '.join(row.name for row in ROWS)}. Those against Triton need"
        " PB_TRITONSERVER, the command that starts it. A row whose peer is missing is skipped.",
    )
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="run the rows whose names contain one of these"
    )
    parser.add_argument(
        "--publish",
        type=Path,
        metavar="DOCS",
        help="rewrite the tables and the chart in this folder",
    )
    arguments = parser.parse_args()
    only = arguments.only or [""]
    for text in only:
        if not any(text in row.name for row in ROWS):
            parser.error(f"no row's name contains {text!r}; --help lists them")

    outcomes = []
    for row in ROWS:
        if any(text in row.name for text in only):
            print(f"measuring {row.name}", file=sys.stderr)
            outcomes.append(report.Outcome(row, *row.measure()))
    report.show(outcomes)
    if arguments.publish:
        pages.publish(outcomes, arguments.publish)


if __name__ == "__main__":
    main()
