"""`pb-runtime profile`: where a running server's model spends its time."""

from __future__ import annotations

import argparse
import math
import re
import sys

SUMMARY = "sample a served model's stacks, print its hottest lines and draw a flame graph"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a loaded model; an ensemble includes its steps")
    add("--url", default="http://127.0.0.1:8000", help="of the HTTP port (default: %(default)s)")
    add("--seconds", type=_seconds, default=10.0, metavar="N", help="how long (default: 10)")
    add("--output", metavar="FILE.svg", help="the flame graph (default: MODEL.profile.svg)")
    add(
        "-H",
        "--header",
        action="append",
        default=[],
        metavar="NAME:VALUE",
        help="send this header, for a server that restricts the `trace` API",
    )
    add("--ca-file", metavar="FILE", help="the certificates to trust for https")


def main(arguments: argparse.Namespace) -> int:
    from pb_runtime.cli.endpoint import NoAnswer, ServerEndpoint
    from pb_runtime.cli.profile.client import ask_for_profile
    from pb_runtime.profiling.text import printable

    server = ServerEndpoint(arguments.url, arguments.header, arguments.ca_file)
    name, seconds = arguments.model, arguments.seconds
    output = arguments.output or re.sub(r"[^\w.-]", "_", name) + ".profile.svg"
    if sys.stderr.isatty():
        print(f"Sampling {printable(name)} for {seconds:g} s...", file=sys.stderr)
    try:
        profile = ask_for_profile(server, name, seconds)
    except NoAnswer as error:
        print(f"pb-runtime profile: {error}", file=sys.stderr)
        return 1
    encoding = sys.stdout.encoding or "utf-8"
    print(str(profile).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    try:
        profile.save(output)
    except OSError as error:
        print(f"pb-runtime profile: cannot write {output!r}: {error.strerror}", file=sys.stderr)
        return 1
    print(f"\nThe flame graph is in {printable(output)}", file=sys.stderr)
    return 0


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
