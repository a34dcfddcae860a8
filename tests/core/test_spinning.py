"""Waiters spin unless there is a CPU quota, or the user says otherwise."""

import os

import pytest

from core.cases import run, write_cases
from pb_runtime.arena import budget

CORES = len(os.sched_getaffinity(0))
# A spinner gives way between two looks, and nothing else in a stub does.
COUNTING = """
yields, give_way = [], os.sched_yield
os.sched_yield = lambda: (yields.append(1), give_way())

def count(request):
    time.sleep(0.002)
    return answer(yields=len(yields))
"""


@pytest.mark.skipif(CORES < 2, reason="nothing spins on one core")
@pytest.mark.parametrize(
    ("quota", "spin", "spins"),
    [
        ("max", None, True),
        (CORES * 1000, None, True),
        (CORES * 1000 - 500, None, False),
        (500, True, True),
        ("max", False, False),
    ],
)
def test_the_host_and_its_stubs_follow_the_quota_and_the_switch(
    tmp_path, open_runtime, monkeypatch, quota, spin, spins
):
    (tmp_path / "cgroup").write_text("0::/")
    (tmp_path / "cpu.max").write_text(f"{quota} 1000")
    monkeypatch.setattr(budget, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(budget, "CGROUP_ROOT", tmp_path)
    yields = []
    monkeypatch.setattr(os, "sched_yield", lambda: yields.append(1))
    runtime = open_runtime(write_cases(tmp_path / "models", COUNTING), spin=spin)
    for _ in range(300):
        in_stub = run(runtime, "count")["yields"]
        runtime.status()  # so that the stub has to wait
    assert (bool(yields), bool(in_stub)) == (spins, spins)


def test_a_quota_is_found_where_controllers_share_a_folder_that_has_no_link(tmp_path):
    (tmp_path / "cgroup").write_text("2:cpu,cpuacct:/")
    (folder := tmp_path / "cpu,cpuacct").mkdir()
    (folder / "cpu.cfs_quota_us").write_text("500")
    (folder / "cpu.cfs_period_us").write_text("1000")
    assert list(budget.cgroup_quotas(tmp_path / "cgroup", tmp_path)) == [0.5]


def test_text_is_not_taken_for_the_switch(open_runtime, tmp_path):
    with pytest.raises(ValueError, match="spin is True, False or None; got 'false'"):
        open_runtime(tmp_path, spin="false")
