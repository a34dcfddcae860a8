"""`pb-runtime doctor`: check that this machine can run models, and say what to do where not.

`machine` looks at the system, `trips` and `gpus` send tensors through a real stub, and `checks`
holds and shows what they find.
"""

from __future__ import annotations

import argparse
import logging

SUMMARY = "check this machine and its GPUs, and say what to do about each problem"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 if no check fails, even with warnings, and 1 if one does."


def main(arguments: argparse.Namespace) -> int:
    from pb_runtime.cli.doctor import machine
    from pb_runtime.cli.doctor.checks import Checkup
    from pb_runtime.cli.doctor.gpus import check_gpus
    from pb_runtime.cli.doctor.trips import check_round_trip

    logging.getLogger("pb_runtime").addHandler(logging.NullHandler())  # the checks say it all
    checkup = Checkup()
    checkup.run("Python", machine.check_python)
    checkup.run("extras", machine.check_extras)
    checkup.run("CPU", machine.check_cpu)
    checkup.run("memory", machine.check_memory)
    checkup.run("limits", machine.check_limits)
    checkup.run("memfd", machine.check_memfd)
    checkup.run("round trip", check_round_trip)
    checkup.run("GPU", check_gpus)
    return 0 if checkup.finish() else 1
