"""`pb-runtime smoke`: load each model, send it a request, finalize it, and say how it went.

`plan` reads what the user asks for, `run` takes the models through their life, `trials`
sends the requests, `hangs` ends what takes too long, `findings` holds what happened, and
`report` shows it.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from pb_runtime.cli.serve.flags import add_config_name

SUMMARY = "load each model in a real process, send it a request, and show what happens"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 for a pass, 1 for a failing model or config, 2 for wrong usage."
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a model repository, one model's folder, a .py file, or a bucket's URL",
    )
    add_config_name(parser.add_argument)
    parser.add_argument(
        "--input",
        metavar="NAME=FILE.npy",
        action="append",
        default=[],
        help="an input's value, as numpy.save writes it; the others are made from the config",
    )
    parser.add_argument(
        "--input-data",
        metavar="FILE.json",
        help="requests in perf_analyzer's format; its validation_data is checked",
    )
    parser.add_argument(
        "--shape",
        metavar="NAME:3,224,224",
        action="append",
        default=[],
        help="the shape of an input with variable dims, without the batch (default: 1 for each)",
    )
    parser.add_argument(
        "--parameter",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="a request parameter to send with each request",
    )
    parser.add_argument(
        "--expect",
        metavar="NAME=FILE.npy",
        action="append",
        default=[],
        help="the value that an output of the last request must have",
    )
    parser.add_argument(
        "--rtol", type=float, default=1e-5, help="relative tolerance (default: %(default)g)"
    )
    parser.add_argument(
        "--atol", type=float, default=1e-8, help="absolute tolerance (default: %(default)g)"
    )
    parser.add_argument(
        "--repeat",
        metavar="N",
        type=int,
        help="send the requests N more times, to measure latency and memory (default: briefly)",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        help="fail a load or a request that takes longer; 0 for no limit"
        " (default: 600 for a load, 60 for a request)",
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail an output that contradicts the config"
    )
    parser.add_argument(
        "--debug", action="store_true", help="run the models in this process, for breakpoint()"
    )
    parser.add_argument(
        "--cpu-fallback",
        action="store_true",
        help="run KIND_GPU instances on the CPU where there is no GPU",
    )
    parser.add_argument(
        "--backend-directory",
        metavar="DIR",
        help="where NAME/model.py serves the models whose backend is NAME",
    )
    parser.add_argument(
        "--json", action="store_true", help="write JSON to stdout, and all else to stderr"
    )


def main(arguments: argparse.Namespace) -> int:
    from pb_runtime.cli.smoke import plan, report, run
    from pb_runtime.options import Options
    from pb_runtime.repository.discovery import absolute

    backends = arguments.backend_directory
    options = Options(
        cpu_fallback=arguments.cpu_fallback,
        strict=arguments.strict,
        backend_directory=None if backends is None else absolute(backends),
        model_config_name=arguments.model_config_name,
        in_process=arguments.debug,
        audit=True,
    )
    with _stdout_to_stderr() if arguments.json else nullcontext():
        findings = run.smoke(arguments.path, plan.read_plan(arguments), options)
    (report.write_json if arguments.json else report.write_text)(findings)
    return 0 if findings.passed else 1


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Move the descriptor itself, which is what a stub inherits."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
