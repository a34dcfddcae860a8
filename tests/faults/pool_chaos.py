"""`make chaos ARGS=--pools`: kill templates and forks while pools grow, shrink and sleep."""

import gc
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from core.cases import LARGE, MIB, SMALL
from faults import traffic
from pb_runtime import Runtime
from support import is_running, wait_until

CLIENTS = 8
POOLS = {
    "PB_PRELOAD": "initialize",
    "PB_MIN_INSTANCES": 0,
    "PB_MAX_INSTANCES": 3,
    "PB_IDLE_SECONDS": 0.05,
}


def chaos(root, kills, seed):
    """Returns the counts of outcomes. Raises on a wrong answer, a hang or a leak."""
    traffic.write_models(root)
    with Runtime(root, arena_limit=64 * MIB, model_options=POOLS) as runtime:
        before, seen = _holdings_asleep(runtime), set()
        over = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(_call, runtime, over, seed, n) for n in range(CLIENTS)]
            try:
                outcomes = _kill(runtime, kills, random.Random(seed), clients, seen)
            finally:
                over.set()
        outcomes = sum((client.result() for client in clients), outcomes)
        wait_until(lambda: traffic.all_ready(runtime), traffic.HANG_SECONDS)
        for kind in traffic.KINDS:
            kind(runtime, traffic.payload(0), timeout=traffic.HANG_SECONDS)
        with suppress(AssertionError):
            wait_until(lambda: _holdings_asleep(runtime) == before)
        after = _holdings_asleep(runtime)
        assert after == before, f"began with {before}, has {after}"
        assert not any(map(is_running, seen))
        outcomes["wakes"] = sum(model["wakes"] for model in runtime.status()["models"].values())
        return outcomes


def _processes(runtime, least_instances=0):
    models = [m for m in runtime.status()["models"].values() if m["instances"] >= least_instances]
    kinds = {"forks killed": "pids", "templates killed": "template_pids"}
    return [(kind, pid) for model in models for kind, key in kinds.items() for pid in model[key]]


def _holdings_asleep(runtime):
    wait_until(lambda: not _processes(runtime), traffic.HANG_SECONDS)
    gc.collect()
    return traffic.holdings(runtime)


def _call(runtime, over, seed, number):
    """All clients rest together, and then crowd the same few kinds of request."""
    phases, chance, outcomes = random.Random(seed), random.Random(seed + number), Counter()
    while not over.wait(phases.choice([0, 0, 0.6])):
        kinds = phases.sample(traffic.KINDS, 2)
        for _ in range(60):
            x = traffic.payload(chance.randrange(1 << 24), chance.choice([SMALL, SMALL, LARGE]))
            outcomes[traffic.attempt(chance.choice(kinds), runtime, x)] += 1
            if over.is_set():
                break
    return outcomes


def _kill(runtime, kills, chance, clients, seen):
    """Mostly in models that are serving, and now and then in one that is still waking."""
    killed = Counter()
    while killed.total() < kills and not any(client.done() for client in clients):
        time.sleep(chance.random() * 0.4)
        if processes := _processes(runtime, least_instances=int(chance.random() > 0.1)):
            seen.update(pid for _, pid in processes)
            kind, pid = chance.choice(processes)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                killed[kind] += 1
    return killed
