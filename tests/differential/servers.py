"""`pb-runtime serve` or a real Triton, started the same way over the same repository."""

import os
import shlex

import pytest

from serving import PROTOCOLS, SERVE, Server

KINDS = ("pb", "triton")


def start(kind, repository, *flags):
    """In explicit mode, with no model loaded unless `flags` name one."""
    command = SERVE if kind == "pb" else shlex.split(os.environ.get("PB_TRITONSERVER", ""))
    if not command:
        pytest.skip("PB_TRITONSERVER is not set")
    flags += ("--model-control-mode=explicit", "--exit-timeout-secs=10")
    flags += tuple(f"--{name}-address=127.0.0.1" for name in (*PROTOCOLS, "metrics"))
    server = Server(repository, *flags, command=command)
    server.is_triton = kind == "triton"
    return server
