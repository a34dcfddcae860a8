"""Run one model.py three ways: as it is, preloaded, and asleep until it is called."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pb_runtime import Runtime, StubCrashed

MODELS = Path(__file__).parent / "models"


def ask(runtime, text="A warm, funny and clever film."):
    return runtime.infer("sentiment", {"TEXT": [[text]]})["POSITIVE"].item()


def status(runtime):
    return runtime.status()["models"]["sentiment"]


def processes(runtime):
    return status(runtime)["pids"] + status(runtime)["template_pids"]


def report(runtime, event):
    """With proportional memory: a page that four processes share counts a quarter for each."""
    rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in processes(runtime)]
    used = sum(int(text.partition("Pss:")[2].split()[0]) for text in rollups) >> 10
    print(f"  {event}: {status(runtime)['instances']} running, {used:,} MiB")


def load_and_kill(**options):
    started = time.perf_counter()
    with Runtime(MODELS, model_options=options) as runtime:
        seconds = time.perf_counter() - started
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(ask, [runtime] * 40))
        report(runtime, f"loaded in {seconds:.1f} s")

        killed, started, answer = set(status(runtime)["pids"]), time.perf_counter(), None
        for pid in killed:
            os.kill(pid, signal.SIGKILL)
        while answer is None:
            with suppress(StubCrashed):  # the request went to an instance that was dying
                answer = ask(runtime)
        print(f"  all killed: answered {answer:.4f} after {time.perf_counter() - started:.2f} s")


def sleep_and_wake():
    options = {"PB_PRELOAD": "initialize", "PB_MIN_INSTANCES": 0, "PB_IDLE_SECONDS": 1}
    with Runtime(MODELS, model_options=options) as runtime:
        report(runtime, status(runtime)["state"])
        started = time.perf_counter()
        answer = ask(runtime)
        report(runtime, f"woken, answered {answer:.4f} after {time.perf_counter() - started:.1f} s")
        while processes(runtime):
            time.sleep(0.1)
        report(runtime, f"idle, and still {status(runtime)['state']}")


if __name__ == "__main__":
    print("As it is")
    load_and_kill()
    print("With PB_PRELOAD=initialize")
    load_and_kill(PB_PRELOAD="initialize")
    print("With PB_MIN_INSTANCES=0 as well")
    sleep_and_wake()
