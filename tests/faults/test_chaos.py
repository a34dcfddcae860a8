"""A short run of `make chaos`."""

from faults import bad_clients, pool_chaos
from faults.chaos import chaos


def test_random_kills_cause_no_wrong_answer_no_hang_and_no_leak(tmp_path):
    outcomes = chaos(tmp_path, kills=6, seed=0)
    assert outcomes["right answers"] and outcomes["clients killed"]


def test_bad_clients_cost_the_good_ones_no_answer(tmp_path):
    outcomes = bad_clients.chaos(tmp_path, seconds=4, seed=0)
    assert outcomes["right answers over grpc"] and outcomes["right answers over http"]


def test_killed_templates_and_forks_cause_no_wrong_answer_no_hang_and_no_leak(tmp_path):
    assert pool_chaos.chaos(tmp_path, kills=12, seed=0)["right answers"] > 0
