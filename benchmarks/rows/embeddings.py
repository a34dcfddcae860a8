"""The ensemble of examples/embeddings. It is skipped without that example's requirements."""

import math
import time

import numpy as np

from benchmarks.harness import Round, duration, interleave, metered, row, times_at_most
from pb_runtime import Runtime

SENTENCES = [
    "Knead the dough for ten minutes, then cover it and let it rise in a warm place for an hour.",
    "The night train to Vienna leaves from platform four, and reaches the border before dawn.",
    "A supervisor restarts any worker process that dies, and tells the caller what happened.",
    "Tomatoes need six hours of sun a day, and water at the roots rather than on the leaves.",
    "The committee put off its vote on the harbour until the engineers had finished their survey.",
    "She tuned the cello by ear while the rest of the quartet argued about the second movement.",
    "Interest on the loan is charged monthly, and the first payment falls due in the spring.",
    "After the storm, volunteers cleared the coastal path of branches, sand and fishing nets.",
]


@row(
    "embeddings",
    "8 sentences through the MiniLM ensemble",
    "the three steps in one process",
    times_at_most(1.05),
    lambda seconds: "" if math.isnan(seconds) else duration(seconds),
)
def embeddings():
    try:
        from examples.embeddings.direct import Direct
        from examples.embeddings.download import ENSEMBLE, GRAPH, TOKENIZER, download
    except ImportError:
        return math.nan, None
    download()
    direct = Direct(TOKENIZER, GRAPH)
    expected = direct.embed(SENTENCES)
    inputs = {"TEXT": [[sentence] for sentence in SENTENCES]}
    with Runtime(ENSEMBLE) as runtime:
        return interleave(
            _embedding(lambda: runtime.infer("embed", inputs)["EMBEDDING"], expected),
            _embedding(lambda: direct.embed(SENTENCES), expected),
        )


def _embedding(call, expected: np.ndarray) -> Round:
    def run() -> list[float]:
        np.testing.assert_allclose(call(), expected, atol=1e-4)
        with metered() as seconds:
            for _ in range(10):
                started = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - started)
        return seconds

    return run
