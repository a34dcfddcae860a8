"""The `pb-runtime` command. It exits with 0 for success, 1 for failure and 2 for wrong usage.

A subcommand is one module in `_COMMANDS`, with `SUMMARY`, `add_arguments(parser)` and
`main(arguments)`. It imports what is slow inside `main`, so that `--help` is instant.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from pb_runtime.cli import doctor, new, profile, serve, smoke, top
from pb_runtime.cli.usage import UsageError

_COMMANDS = {
    "new": new,
    "smoke": smoke,
    "serve": serve,
    "top": top,
    "profile": profile,
    "doctor": doctor,
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("pb-runtime", version("pb-runtime"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    # An abbreviated flag would stop working on the day that a similar one is added.
    parser = argparse.ArgumentParser(
        prog="pb-runtime",
        description="Run Triton Python-backend models in supervised child processes.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(
                name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
            )
        )
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].main(arguments)
        sys.stdout.flush()
    except UsageError as error:
        commands.choices[arguments.command].error(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
