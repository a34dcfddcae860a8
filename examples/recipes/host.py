"""The runtime of `gunicorn.conf.py`. It ends when gunicorn does, however that ends."""

import os
import sys
from pathlib import Path

from pb_runtime import Runtime

with os.fdopen(os.dup(1), "w") as to_gunicorn:
    os.dup2(2, 1)  # what the models print goes to gunicorn's log
    with Runtime(Path(__file__).parent / "models", listen=sys.argv[1]):
        print("ready", file=to_gunicorn, flush=True)
        sys.stdin.read()
