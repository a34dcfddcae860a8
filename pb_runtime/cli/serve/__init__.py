"""`pb-runtime serve`, which takes tritonserver's command line.

`flags` declares it, and `launch` turns it into what the server needs.
"""

from __future__ import annotations

import argparse
import sys

from pb_runtime.cli.serve.flags import add_arguments

__all__ = ["SUMMARY", "add_arguments", "main"]

SUMMARY = "serve a model repository over HTTP and gRPC, in place of tritonserver"


def main(arguments: argparse.Namespace) -> int:
    from pb_runtime.server import require_extra

    try:
        require_extra("ngh2")
    except ImportError as error:
        print(f"pb-runtime serve: {error}", file=sys.stderr)
        return 1
    from pb_runtime.cli.serve import launch
    from pb_runtime.server.process import serve

    logs = launch.open_logs(arguments)
    return serve(launch.from_flags(arguments), logs)
