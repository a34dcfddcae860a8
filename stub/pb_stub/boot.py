"""A stub's entry point: `python boot.py WIRE_VERSION FD...`.

It runs in the model's environment, where pb-runtime may not be installed, so it imports
our packages only once `shims/pb_bootstrap.py` has made them findable.
"""

from __future__ import annotations

import faulthandler
import fcntl
import io
import os
import select
import signal
import sys


def arm_lifeline(fd: int) -> None:
    """Have the kernel kill this process group when the host dies. It needs no GIL."""
    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    hangup = select.poll()
    hangup.register(fd, select.POLLIN)
    if hangup.poll(0):  # it died before we were listening
        os._exit(1)


def attach(lifeline: int, last_words: int) -> None:
    """Die with the host, and leave it a stack at a crash or when it asks for one."""
    arm_lifeline(lifeline)
    faulthandler.enable(last_words)
    faulthandler.register(signal.SIGRTMAX - 2, last_words, chain=True)  # the host's time limits


def fill_standard_descriptors() -> None:
    """A host may have closed them. A segment must not take their place, and be printed into."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def refuse_breakpoint(*arguments: object, **keywords: object) -> None:
    raise RuntimeError(
        "breakpoint() has no terminal in a model's own process;"
        " use `pb-runtime smoke --debug`, or in_process=True"
    )


def main() -> None:
    wire_version, *fds = map(int, sys.argv[1:])
    _, _, lifeline, last_words, _ = fds
    attach(lifeline, last_words)
    fill_standard_descriptors()
    for fd in fds:
        os.set_inheritable(fd, False)
    os.register_at_fork(after_in_child=faulthandler.disable)  # a child's crash is not the stub's
    sys.argv = [""]
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [os.path.join(here, "shims"), *(entry for entry in sys.path if entry != here)]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if "PYTHONBREAKPOINT" not in os.environ:  # which may name a remote debugger
        sys.breakpointhook = refuse_breakpoint
    try:
        if sys.version_info < (3, 10):  # noqa: UP036 (this may be any environment's Python)
            raise ImportError(f"it is Python {sys.version.split()[0]}, and 3.10 is the oldest")
        __import__("pb_bootstrap").find_our_packages()
        from pb_runtime.wire.structs import WIRE_VERSION
        from pb_stub import life, thread_pools, worker
    except ImportError as error:
        os.write(last_words, f"{sys.executable} cannot run a model: {error}".encode())
        os._exit(1)
    if wire_version != WIRE_VERSION:
        os.write(last_words, b"pb-runtime was upgraded under a running host; restart the host")
        os._exit(1)
    if "PB_STUB_AUDIT" in os.environ:
        from pb_stub import audit

        audit.install()
    descriptors = life.Descriptors(*fds)
    is_template = bool(os.environ.pop("PB_STUB_TEMPLATE", ""))
    thread_pools.install(is_template)
    if is_template:
        from pb_stub.template import make_template

        life.serve_and_exit(lambda: make_template(descriptors, attach))
    life.serve_and_exit(lambda: life.make_worker(worker.Worker, descriptors))


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # a child that the model spawns with multiprocessing runs this file
    __import__("pb_bootstrap").set_up_worker()
