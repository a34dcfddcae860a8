"""Connected processes under mixed load, which `make chaos` kills at random."""

import os
import random
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import pb_runtime
from core.cases import LARGE, SMALL
from faults import traffic


def kill_clients(path, over, seed):
    """Until `over` is set, keep one client at work, and kill it soon after its first answer."""
    chance, outcomes = random.Random(seed), Counter()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    while not (over.is_set() and outcomes):
        command = [sys.executable, "-m", __name__, path, str(chance.randrange(1 << 24))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as client:
            client.stdout.readline()
            over.wait(chance.random() * 0.5)
            client.kill()
            said = client.stdout.read().decode().splitlines()
        assert client.returncode == -signal.SIGKILL, "a client has failed by itself"
        outcomes.update([*(f"{line}, to clients" for line in said), "clients killed"])
    return outcomes


def work(path, chance):
    runtime, kept = pb_runtime.connect(path), []
    while True:
        values = traffic.payload(chance.randrange(1 << 24), chance.choice([SMALL, LARGE]))
        kept = [runtime.empty(values.shape, values.dtype), *kept[:3]]
        np.copyto(kept[0], values)
        x = chance.choice([values, kept[0]])
        print(traffic.attempt(chance.choice(KINDS), runtime, x), flush=True)


# The host would keep the sequence of a killed client until it timed out.
KINDS = [kind for kind in traffic.KINDS if kind is not traffic.sequence]

if __name__ == "__main__":
    work(sys.argv[1], random.Random(int(sys.argv[2])))
