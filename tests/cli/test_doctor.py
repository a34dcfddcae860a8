"""`pb-runtime doctor` on a machine with no GPU: sound, and with real limits and faults."""

import os
import platform
import re
from pathlib import Path

import pytest

from doctoring import Doctor, hiding
from pb_runtime.arena import budget
from pb_runtime.cli.doctor import machine

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
# A seccomp filter under which one system call fails with EPERM, as in a strict sandbox.
FORBIDDING = """
import ctypes, struct
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, {number}), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program, libc, word = struct.pack("HP", 4, ctypes.addressof(code)), ctypes.CDLL(None), ctypes.c_long
assert libc.prctl(38, word(1), word(0), word(0), word(0)) == libc.prctl(22, word(2), program) == 0
"""


def test_a_sound_machine_passes_with_no_extra_and_no_gpu():
    extras = {module.partition(".")[0] for each in machine.EXTRAS.values() for module in each}
    doctor = Doctor(hiding(*extras), env=NO_GPU)
    assert (doctor.status, doctor.errors) == (0, "")
    assert doctor.says("PASS", "extras", "none\n", "pip install 'pb-runtime[NAME]': server, onnx")
    assert doctor.says("PASS", "memfd")
    assert doctor.says("PASS", "round trip", "64 B in", "16 MiB copied in")
    assert doctor.says("SKIP", "GPU", "none")


def test_every_extra_is_known():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    section = text.partition("optional-dependencies]")[2].partition("\n[")[0]
    extras = set(re.findall(r"^([a-z0-9]+)[\w-]* = \[", section, re.MULTILINE))  # not by CUDA
    assert extras - {"dev"} == set(machine.EXTRAS)
    assert next(machine.check_extras()).text.startswith("server, onnx")


@pytest.mark.parametrize(
    ("ulimit", "failing", "advice"),
    [
        ("-n 12", ["round trip"], "ulimit -n 1024"),
        ("-f 1000", ["memfd", "round trip"], "ulimit -f unlimited"),
    ],
)
def test_a_limit_that_stops_a_model_fails_and_says_how_to_lift_it(ulimit, failing, advice):
    doctor = Doctor(ulimit=ulimit, env=NO_GPU)
    assert (doctor.status, doctor.errors) == (1, "")
    assert doctor.says("WARN", "limits", advice)
    assert all(doctor.says("FAIL", subject, advice) for subject in failing)
    assert doctor.text.endswith(f", {len(failing)} failed\n")


def test_a_limit_that_is_only_low_is_a_warning():
    doctor = Doctor(ulimit=f"-n 256 -v {64 << 20} -d {32 << 20}", env=NO_GPU)
    assert doctor.status == 0
    assert doctor.says("WARN", "limits", "only 256 open files")
    assert doctor.says("WARN", "limits", "64.0 GiB of address space")
    assert doctor.says("WARN", "limits", "32.0 GiB of private memory")


def test_a_sandbox_that_forbids_memfd_is_named():
    number = {"x86_64": 319, "aarch64": 279}[platform.machine()]
    doctor = Doctor(FORBIDDING.format(number=number), env=NO_GPU)
    assert doctor.status == 1
    assert doctor.says("FAIL", "memfd", "Operation not permitted", "seccomp")


def test_a_broken_package_fails_its_check_and_its_words_stay_text(tmp_path):
    (tmp_path / "numpy.py").write_text(r"raise ImportError('[bold]\x1b[2J\xe9')")
    doctor = Doctor(env=NO_GPU | {"PYTHONPATH": str(tmp_path), "PYTHONIOENCODING": "ascii"})
    assert (doctor.status, doctor.errors) == (1, "")
    assert doctor.says("FAIL", "round trip", r"ImportError: [bold]\x1b[2J\xe9", "reinstall")
    assert doctor.says("SKIP", "GPU")


def test_a_python_that_cannot_be_started_fails():
    doctor = Doctor("import sys; sys.executable = '/nowhere/python'", env=NO_GPU)
    assert doctor.status == 1
    assert doctor.says("FAIL", "Python", "/nowhere/python")


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/")
    monkeypatch.setattr(budget, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(budget, "CGROUP_ROOT", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("quota", "threads", "verdict", "phrase"),
    [
        ("max", "", "PASS", "no quota"),
        ("50000", "1", "WARN", "Allow a whole core"),
        ("250000", "", "WARN", "OMP_NUM_THREADS=2"),
        ("250000", "2", "PASS", "a quota of 2.5"),
    ],
)
def test_a_cpu_quota_is_set_against_the_cores(cgroup, monkeypatch, quota, threads, verdict, phrase):
    (cgroup / "cpu.max").write_text(f"{quota} 100000")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    [found] = machine.check_cpu()
    assert found.verdict == verdict
    assert phrase in found.text + found.advice


def test_a_small_memory_limit_is_a_warning(cgroup):
    (cgroup / "memory.max").write_text(str(256 << 20))
    [found] = machine.check_memory()
    assert found[:2] == ("WARN", "256 MiB, of which the arena may use 128 MiB by default")
