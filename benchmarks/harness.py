"""What a row is, and how two things are timed fairly.

A figure means something only beside its peer from the same moment. So the two sides
take turns in short rounds, each side's median is kept, and every round checks an answer.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MODELS = Path(__file__).parent / "models"
SMALL = 64
LARGE = 16 << 20
ROUNDS = 15

Round = Callable[[], list[float]]  # runs a few times, and returns a sample for each
Figures = tuple[float, float | None]  # ours and the peer's


class Samples(list):
    """A round's times, and the CPU seconds that every process spent on them."""

    cpu = 0.0


class Figure(float):
    """A median, with the 99th percentile and the CPU seconds per request where they are known."""

    def __new__(cls, median: float, p99: float | None = None, cpu: float | None = None):
        figure = super().__new__(cls, median)
        figure.p99, figure.cpu = p99, cpu
        return figure


@contextmanager
def metered(root: int | None = None) -> Iterator[Samples]:
    """Count the CPU time of `root` (this process) and its descendants. The idle side adds none."""
    samples, pids = Samples(), family(root or os.getpid())
    before = cpu_seconds(pids)
    yield samples
    samples.cpu = cpu_seconds(pids) - before


def family(pid: int) -> list[int]:
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has ended
            children += listing.read_text().split()
    return [pid, *(member for child in children for member in family(int(child)))]


def cpu_seconds(pids: list[int]) -> float:
    # The id of a process's CPU clock, as clock_getcpuclockid(3) makes it.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


@dataclass(frozen=True)
class Target:
    text: str
    score: Callable[[float, float | None], float]  # from our figure and the peer's
    format: str
    is_met: Callable[[float], bool] | None


_AS_SPEED, _AS_COST = "{:.2f}x as fast", "{:.2f}x the cost"


def times_at_most(limit: float, text: str = "") -> Target:
    text = text or f"at most {limit:g}x"
    return Target(text, lambda ours, peer: ours / peer, _AS_COST, lambda score: score <= limit)


def times_as_fast(least: float, text: str = "") -> Target:
    text = text or f"{least:g}x as fast"
    return Target(text, lambda ours, peer: peer / ours, _AS_SPEED, lambda score: score >= least)


NO_TARGET = Target("", lambda ours, peer: ours / peer, _AS_COST, None)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    peer: str
    target: Target
    show: Callable[[float], str]
    measure: Callable[[], Figures]


ROWS: list[Row] = []


def row(name: str, work: str, peer: str, target: Target, show=duration):
    """Register a function that returns `Figures`, with None for a peer that cannot run here."""

    def register(measure):
        ROWS.append(Row(name, work, peer, target, show, measure))
        return measure

    return register


def interleave(*sides: Round, rounds: int = ROUNDS) -> tuple[Figure, ...]:
    """Each side's median. A first round warms up, and the order flips from round to round."""
    results: dict[Round, list[list[float]]] = {side: [] for side in sides}
    for side in sides:
        side()
    for number in range(rounds):
        for side in sides[::-1] if number % 2 else sides:
            results[side].append(side())
    return tuple(map(_summarise, results.values()))


def _summarise(rounds: list[list[float]]) -> Figure:
    samples = [sample for each in rounds for sample in each]
    cpu = sum(getattr(each, "cpu", 0) for each in rounds)
    p99 = float(np.percentile(samples, 99)) if len(samples) >= 80 else None
    return Figure(statistics.median(samples), p99, cpu / len(samples) or None)


def payload(size: int) -> np.ndarray:
    return np.arange(size // 4, dtype=np.float32)


def echoing(call: Callable[[], np.ndarray], array: np.ndarray, calls: int) -> Round:
    """Rounds of a call that must return the values of `array`. Freeing its answer is timed too."""

    def run() -> list[float]:
        array.flat[0] += array.flat[1]  # so that a block left from an earlier call is wrong
        check(call(), array)
        with metered() as seconds:
            for _ in range(calls):
                started = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - started)
        return seconds

    return run


def inferring(runtime, model: str, array: np.ndarray, calls: int) -> Round:
    return echoing(lambda: runtime.infer(model, {"IN": array})["OUT"], array, calls)


def timed_by_model(call: Callable[[], np.ndarray]) -> Round:
    """Rounds of a call whose answer is the samples."""

    def run() -> list[float]:
        with metered() as seconds:
            seconds += call().tolist()
        return seconds

    return run


def check(answer: np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(answer, expected):
        raise AssertionError(f"wrong answer: expected {expected}, got {answer}")
