"""Triton's HTTP API on several cores, with one set of models.

pb-runtime serve --model-repository=models --listen=pb.sock --allow-http=false
PB_SOCKET=pb.sock uvicorn kserve_app:app --workers 4
"""

import os

import pb_runtime
from pb_runtime.server import create_app

app = create_app(pb_runtime.connect(os.environ["PB_SOCKET"]))
