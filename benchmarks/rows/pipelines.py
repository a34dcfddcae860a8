"""Models that call models. In `chain`, first calls second, and second calls third, an echo."""

from benchmarks import peers
from benchmarks.harness import (
    LARGE,
    MODELS,
    NO_TARGET,
    SMALL,
    inferring,
    interleave,
    payload,
    row,
    timed_by_model,
    times_at_most,
)
from pb_runtime import Runtime

# Time stands in for a count: a second copy would make it 2x.
COPIED_ONCE = times_at_most(1.5, "copied once (1.5x)")
BY_HANDLE = times_at_most(2, "by handle (2x)")  # one copy would make it over 10x


@row("bls-hop", "64 B BLS call, timed in the caller", "direct infer", NO_TARGET)
def hop():
    array = payload(SMALL)
    with Runtime(MODELS / "chain") as runtime:
        return interleave(
            timed_by_model(lambda: runtime.infer("timer", {"IN": array})["OUT"]),
            inferring(runtime, "third", array, 200),
        )


@row("bls-by-handle", "16 MiB BLS input from pb_utils.empty", "64 B from it", BY_HANDLE)
def by_handle():
    with Runtime(MODELS / "lending") as runtime:

        def lending(size):
            return timed_by_model(lambda: runtime.infer("lender", {"IN": [size // 4]})["OUT"])

        return interleave(lending(LARGE), lending(SMALL))


@row("bls-whole-call", "64 B infer that makes one BLS call", "direct infer", NO_TARGET)
def whole_call():
    array = payload(SMALL)
    with Runtime(MODELS / "chain") as runtime:
        return interleave(
            inferring(runtime, "second", array, 200), inferring(runtime, "third", array, 200)
        )


@row("bls-large", "16 MiB through three models, by BLS", "np.copyto", NO_TARGET)
def bls_large():
    return _against_a_copy("chain", "first")


@row("ensemble-large", "16 MiB through an ensemble of three", "np.copyto", NO_TARGET)
def ensemble_large():
    return _against_a_copy("ensemble", "pipeline")


# At this size the wake-ups of three stubs no longer hide the number of copies.
@row("bls-huge", "128 MiB through three models, by BLS", "np.copyto", COPIED_ONCE)
def bls_huge():
    return _against_a_copy("chain", "first", 8 * LARGE, calls=1)


@row("ensemble-huge", "128 MiB through an ensemble of three", "np.copyto", COPIED_ONCE)
def ensemble_huge():
    return _against_a_copy("ensemble", "pipeline", 8 * LARGE, calls=1)


def _against_a_copy(repository, model, size=LARGE, calls=8):
    array = payload(size)
    with Runtime(MODELS / repository) as runtime:
        return interleave(inferring(runtime, model, array, calls), peers.copying(array, calls))
