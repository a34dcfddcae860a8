"""Percentiles are close, histograms are exact, and only the percentiles forget."""

import numpy as np
import pytest

from pb_runtime.models import latencies
from pb_runtime.snapshots.distribution import SLICES, Distribution, percentiles, present_slice


def doubles(*values):
    return np.array(values, float).tobytes()


def test_percentiles_are_within_one_percent_and_buckets_are_exact():
    values = np.random.default_rng(0).lognormal(13, 2, 30_000).round()
    bounds, shares = sorted(values[:3]), (0, 0.07, 0.5, 0.99, 0.999, 1)
    distribution = Distribution.empty(bounds)
    for index, part in enumerate(np.split(values, 10)):
        distribution = distribution.plus(index // 3, part.tobytes()).fold(index // 3)
    exact = np.quantile(values, shares, method="inverted_cdf")
    assert percentiles([distribution], shares) == pytest.approx(exact, rel=0.01)
    assert list(distribution.within) == [(values <= bound).sum() for bound in bounds]
    assert (distribution.observations, distribution.total) == (len(values), values.sum())


def test_a_slow_request_leaves_the_percentiles_after_a_minute_and_stays_in_the_counts():
    distribution = Distribution.empty([100]).plus(0, doubles(1e9)).plus(1, doubles(0))
    assert percentiles([distribution.fold(SLICES - 1)], [1]) == pytest.approx([1e9], rel=0.01)
    assert percentiles([distribution.fold(SLICES)], [1]) == [0]
    idle = distribution.fold(SLICES + 1)
    assert percentiles([idle], [1]) is None
    assert (idle.observations, idle.within) == (2, (1,))


def test_the_longest_time_that_a_stub_can_claim_fits():
    log = latencies.LatencyLog({}, False)
    log.compute.append(2**64 - 1)
    assert percentiles([log.snapshot().fold().compute], [1]) == pytest.approx([2**64], rel=0.01)


def test_nothing_is_lost_or_counted_twice_while_a_fold_is_under_way():
    log, jobs = latencies.LatencyLog({}, False), []
    log.compute.extend(range(5000))
    latencies.LatencyFolder(lambda: [log], lambda *job: jobs.append(job))()
    log.compute.append(1)
    assert len(log.compute) == 1
    assert log.snapshot().fold().compute.observations == 5001
    [(slow, then)] = jobs
    then(slow())
    assert log.snapshot().fold().compute.observations == 5001


def test_a_model_that_has_gone_idle_is_folded_until_it_holds_nothing():
    log, now = latencies.LatencyLog({}, False), present_slice() - 2 * SLICES
    log.compute.append(1)
    assert [log.is_due(now), log.is_due(now + 1)] == [False, True]
    taken = log.take()
    log.settle(taken._replace(compute=taken.compute.fold(now + 1)))
    assert [log.is_due(now + SLICES - 1), log.is_due(now + SLICES)] == [False, True]
    log.settle(log.take().fold())
    assert not log.is_due(now + SLICES)
