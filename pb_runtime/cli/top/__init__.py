"""`pb-runtime top`: a live table of a server's models."""

from __future__ import annotations

import argparse
import math
import sys

from pb_runtime.cli.top.rows import ORDERS

SUMMARY = "watch a server's models: rates, latencies, errors, CPU and memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "url",
        nargs="?",
        default="http://127.0.0.1:8000",
        metavar="URL",
        help="of the server's HTTP port (default: %(default)s)",
    )
    add("--once", action="store_true", help="print one table, as when the output is no terminal")
    add(
        "--interval",
        type=_seconds,
        default=1.0,
        metavar="SECONDS",
        help="between two readings, which give the rates (default: 1)",
    )
    add("--sort", choices=ORDERS, default="p99", help="default: %(default)s")
    add("--model", default="*", metavar="PATTERN", help="show only these, such as 'bert_*'")
    add(
        "-H",
        "--header",
        action="append",
        default=[],
        metavar="NAME:VALUE",
        help="for a server that restricts its statistics; repeatable",
    )
    add("--ca-file", metavar="FILE", help="the certificates to trust for https")


def main(arguments: argparse.Namespace) -> int:
    from rich.console import Console

    from pb_runtime.cli.endpoint import NoAnswer
    from pb_runtime.cli.top.screen import print_once, watch
    from pb_runtime.cli.top.source import OverviewSource

    source = OverviewSource(arguments.url, arguments.header, arguments.ca_file)
    console = Console(width=None if sys.stdout.isatty() else 200)
    is_live = not arguments.once and sys.stdout.isatty() and not console.is_dumb_terminal
    show = watch if is_live else print_once
    try:
        show(console, source, arguments.interval, arguments.sort, arguments.model)
    except NoAnswer as error:
        print(f"pb-runtime top: {error}", file=sys.stderr)
        return 1
    return 0


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.25 <= seconds <= 3600:
        raise argparse.ArgumentTypeError(f"expected 0.25 to 3600 seconds, got {text!r}")
    return seconds
