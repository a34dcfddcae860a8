"""One runtime for all workers: `gunicorn`, in this folder.

The runtime has a process of its own, because gunicorn's master reaps every child as if it were a
worker. Each worker connects to it, so the models are loaded once, and their batches mix the
requests of all workers.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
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
    threading.Thread(target=stop_with_host, args=[server], daemon=True).start()


def stop_with_host(server):
    """If the runtime is killed, gunicorn ends too, so that whatever runs it can start it again."""
    os.read(server.host.stdout.fileno(), 1)
    if not server.host.stdin.closed:
        server.log.error("The runtime's process has died")
        os.kill(os.getpid(), signal.SIGTERM)


def post_worker_init(worker):
    import wsgi_app

    wsgi_app.runtime = pb_runtime.connect(SOCKET)


def on_exit(server):
    server.host.stdin.close()
    server.host.wait()
