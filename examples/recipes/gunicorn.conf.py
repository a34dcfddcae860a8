"""One runtime for all workers: `gunicorn`, in this folder.

The runtime has a process of its own, because gunicorn's master reaps every child as if it were a
worker. Each worker connects to it, so the models are loaded once, and their batches mix the
requests of all workers.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pb_runtime

wsgi_app = "wsgi_app:app"
workers = 4
threads = 4  # they share their worker's connection

# A reload reads this file again, and must find the same socket.
SOCKET = os.path.join(tempfile.gettempdir(), f"pb-runtime-{os.getpid()}.sock")


def on_starting(server):
    command = [sys.executable, Path(__file__).with_name("host.py"), SOCKET]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server.host = subprocess.Popen(command, **pipes, start_new_session=True)
    if not server.host.stdout.readline():
        sys.exit("the models have failed to load")


def post_worker_init(worker):
    import wsgi_app

    wsgi_app.runtime = pb_runtime.connect(SOCKET)


def on_exit(server):
    server.host.communicate()
