"""`pb-runtime doctor` where there is a GPU, or a driver."""

import os

import pytest

from doctoring import Doctor, hiding
from gpu.fake_nvml import FakeGpus

LOSES_COPIES = """
from pb_runtime.gpu import driver
copy = driver.current().copy
driver.current().copy = lambda device, to, source, size: copy(device, to, source, size // 2)
"""
# Hides the CuPy of a machine that has one.
ONLY_THESE_BUILDS = (
    "import importlib.metadata as m; found = list(m.distributions(path=sys.path[:1]));"
    " m.distributions = lambda: found"
)


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    return FakeGpus(tmp_path_factory.mktemp("nvml"))


def test_a_device_tensor_goes_through_a_stub_on_each_gpu(device):
    doctor = Doctor()
    assert doctor.status == 0
    for number in range(device.driver.count()):
        [(_, text)] = doctor.checks[f"GPU {number}"]
        assert "64 MiB by handle in" in text
        assert "copied by the stub in" in text


@pytest.mark.parametrize(
    ("call", "side", "status", "verdict", "phrase"),
    [
        ("ipcOpenMemHandle", "probe", 801, "WARN", "CUDA has no IPC here"),
        ("ipcOpenMemHandle", "stub", 999, "FAIL", "cannot open an IPC handle"),
        ("malloc", None, 2, "FAIL", "nvidia-smi shows who holds it"),
        ("gather", None, 999, "FAIL", "Strided inputs need NVRTC"),
    ],
)
def test_each_fault_of_a_gpu_is_found(device, monkeypatch, call, side, status, verdict, phrase):
    monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    )
    with device.failing(call, side, times=1000, status=status):
        doctor = Doctor()
    assert doctor.says(verdict, "GPU 0", phrase)
    assert doctor.status == (verdict == "FAIL")


def test_a_gpu_that_changes_the_bytes_fails(device):
    doctor = Doctor(LOSES_COPIES)
    assert doctor.status == 1
    assert doctor.says("FAIL", "GPU 0", "came back changed")


@pytest.mark.parametrize(("version", "extra"), [("12080", "gpu"), ("13000", "gpu-cuda13")])
def test_a_gpu_with_no_cupy_names_the_extra_for_its_driver(fake, version, extra):
    pytest.importorskip("pynvml", reason="needs nvidia-ml-py")
    doctor = Doctor(hiding("cupy"), env=fake.environment | {"FAKE_CUDA_VERSION": version})
    assert doctor.status == 0
    assert doctor.says("WARN", "GPU", "2 found", f"Run pip install 'pb-runtime[{extra}]'")
    assert doctor.says("PASS", "GPU metrics", "GPU 1 is Fake [bold]1, 6.0 GiB of 80.0 GiB in use")


def test_a_cupy_that_does_not_import_fails(fake, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart.so.11: no such file')")
    setup = f"{hiding('pynvml')}; sys.path.insert(0, {str(tmp_path)!r}); {ONLY_THESE_BUILDS}"
    doctor = Doctor(setup, env=fake.environment)
    assert doctor.status == 1
    assert doctor.says("FAIL", "GPU 0", "libcudart.so.11", "There must be one CuPy")
    assert doctor.says("WARN", "GPU metrics", "pip install nvidia-ml-py")


@pytest.mark.parametrize(
    ("builds", "removal"),
    [
        (["cupy-cuda13x"], "cupy-cuda13x"),
        (["cupy-cuda12x", "cupy-cuda13x"], "cupy-cuda12x cupy-cuda13x"),
        (["cupy-cuda12x"], None),
    ],
)
def test_a_cupy_for_another_driver_is_removed_first(fake, tmp_path, builds, removal):
    (tmp_path / "cupy.py").write_text("raise ImportError('no')")
    for name in builds:
        (folder := tmp_path / f"{name.replace('-', '_')}-14.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 14.0")
        (folder / "top_level.txt").write_text("cupy")
    setup = f"import sys; sys.path[:0] = [{str(tmp_path)!r}]; {ONLY_THESE_BUILDS}"
    doctor = Doctor(setup, env=fake.environment | {"FAKE_CUDA_VERSION": "12080"})
    if removal:
        assert doctor.says("FAIL", "GPU 0", f"uninstall {removal}\n", "install 'pb-runtime[gpu]'")
    else:
        assert "Run pip" not in doctor.checks["GPU 0"][0][1]


def test_an_nvml_that_hangs_is_a_warning(tmp_path):
    pytest.importorskip("pynvml", reason="needs nvidia-ml-py")
    (gpus := FakeGpus(tmp_path)).set(hangs=1)
    setup = f"{hiding('cupy')}; from pb_runtime.cli.doctor import gpus; gpus._NVML_SECONDS = 1"
    doctor = Doctor(setup, env=gpus.environment)
    assert doctor.status == 0
    assert doctor.says("WARN", "GPU metrics", "has not answered")


@pytest.mark.parametrize(
    ("variables", "verdict", "phrase"),
    [
        ({"FAKE_CUDA_STATUS": "803"}, "FAIL", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"FAKE_CUDA_STATUS": "100"}, "SKIP", "finds no GPU"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "SKIP", "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_a_driver_that_gives_no_gpu_fails_only_if_it_is_broken(fake, variables, verdict, phrase):
    doctor = Doctor(env=fake.environment | variables)
    assert doctor.says(verdict, "GPU", phrase)
    assert doctor.status == (verdict == "FAIL")
