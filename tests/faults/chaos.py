"""`make chaos`: kill stubs and connected processes under mixed load, and check every answer.

Meanwhile a signal handler raises into the main thread's calls, and a log handler stalls or raises.
With --pools, the stubs are forks in pools that scale; see `pool_chaos`.
With --served, the trouble comes from a server's clients instead; see `bad_clients`.
"""

import argparse
import gc
import logging
import os
import random
import re
import signal
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

from core.cases import LARGE, MIB, SMALL
from faults import bad_clients, client_chaos, pool_chaos, traffic
from pb_runtime import Runtime
from support import wait_until

CLIENTS = 4
_FINALIZERS = ("__del__", "close_soon")


class Alarm(TimeoutError):
    pass


def chaos(root, kills, seed):
    """Returns the counts of outcomes. Raises on a wrong answer, a hang or a leak."""
    path = f"{root}/pb.sock"
    with Runtime(traffic.write_models(root), arena_limit=64 * MIB, listen=path) as runtime:
        for kind in traffic.KINDS:
            kind(runtime, traffic.payload(0))
        gc.collect()
        before = traffic.holdings(runtime)
        over = threading.Event()
        with ThreadPoolExecutor(CLIENTS + 2) as pool, _bad_log_handler(seed):
            clients = [pool.submit(_call, runtime, over, seed + n) for n in range(CLIENTS)]
            clients.append(pool.submit(client_chaos.kill_clients, path, over, seed))
            try:
                killer = pool.submit(_kill, runtime, kills, random.Random(seed), clients, over)
                interrupted = _call_under_signals(runtime, killer, random.Random(seed))
                killer.result()
            finally:
                over.set()
        outcomes = sum((client.result() for client in clients), interrupted)
        wait_until(lambda: traffic.all_ready(runtime), traffic.HANG_SECONDS)
        for kind in traffic.KINDS:
            kind(runtime, traffic.payload(0), timeout=traffic.HANG_SECONDS)
        gc.collect()
        with suppress(AssertionError):
            wait_until(lambda: traffic.holdings(runtime) == before)
        after = traffic.holdings(runtime)
        assert after == before, f"began with {before}, has {after}"
        return outcomes


def _call(runtime, over, seed):
    chance, outcomes = random.Random(seed), Counter()
    while not over.wait(chance.random() * 0.004):
        x = traffic.payload(chance.randrange(1 << 24), chance.choice([SMALL, SMALL, LARGE]))
        outcomes[traffic.attempt(chance.choice(traffic.KINDS), runtime, x)] += 1
    return outcomes


def _call_under_signals(runtime, killer, chance):
    """Only the main thread gets signals. About one of its calls in ten is cut short."""
    outcomes = Counter()

    def handler(number, frame):
        # What is raised in a finalizer is lost, and Python's own locks do not survive a raise.
        frames = [each for each, _ in traceback.walk_stack(frame)]
        is_ours = frame.f_globals["__name__"].startswith("pb_runtime")
        if is_ours and all(each.f_code.co_name not in _FINALIZERS for each in frames):
            raise Alarm

    kinds = [kind for kind in traffic.KINDS if kind not in (traffic.awaited, traffic.sequence)]
    usual = signal.signal(signal.SIGVTALRM, handler)
    try:
        while not wait([killer], chance.random() * 0.004).done:
            x, main = traffic.payload(chance.randrange(1 << 24) * 8 + 1), threading.get_ident()
            alarm = threading.Timer(
                chance.random() * 0.001, signal.pthread_kill, [main, signal.SIGVTALRM]
            )
            if chance.random() < 0.1:
                alarm.start()
            try:
                outcomes[traffic.attempt(chance.choice(kinds), runtime, x)] += 1
            except Alarm:
                outcomes["calls that a signal handler cut short"] += 1
            if alarm.ident is not None:
                alarm.join()
    finally:
        signal.signal(signal.SIGVTALRM, usual)
    return outcomes


@contextmanager
def _bad_log_handler(seed):
    chance, handler = random.Random(seed), logging.Handler()
    handler.emit = lambda record: (
        time.sleep(chance.choice([0, 0, 0, 0.3])) or 1 / chance.randrange(5)
    )
    logger, reports = logging.getLogger("pb_runtime"), logging.raiseExceptions
    logger.addHandler(handler)
    logging.raiseExceptions = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logging.raiseExceptions = reports


def _kill(runtime, kills, chance, clients, over):
    """Mostly stubs that are serving, and now and then one that is still booting."""
    killed = set()
    while len(killed) < kills and not any(client.done() for client in clients):
        if over.wait(chance.random() * 0.05):
            return
        models = [model for model in runtime.status()["models"].values() if model["pids"]]
        ready = [model for model in models if model["state"] == "READY"]
        if len(ready) < len(traffic.MODELS) - 1:
            continue
        (pid,) = chance.choice(models if chance.random() < 0.2 else ready)["pids"]
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--served", type=float, nargs="?", const=120, metavar="SECONDS")
    parser.add_argument("--pools", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("pb_runtime").addHandler(shown := logging.StreamHandler())
    shown.addFilter(lambda record: not re.search("SIGKILL|interrupt", record.getMessage()))
    run, amount, unit = pool_chaos.chaos if arguments.pools else chaos, arguments.kills, "kills"
    if arguments.served:
        run, amount, unit = bad_clients.chaos, arguments.served, "seconds"
    print(f"{amount:g} {unit}, seed {arguments.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for outcome, count in sorted(run(folder, amount, arguments.seed).items()):
            print(f"{count:,} {outcome}")
    print("no wrong answer and no hang; arena bytes, descriptors and processes are as they began")
