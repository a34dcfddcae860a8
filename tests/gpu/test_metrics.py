"""GPU metrics from real servers, through the real nvidia-ml-py."""

import os
import re
import subprocess
import textwrap

import pytest

from gpu.fake_nvml import UUIDS, FakeGpus
from monitoring.measured import Scrape, infer
from pb_runtime import connect
from pb_runtime.cli import main
from serving import Server, serve_after
from support import wait_until, write_model

GIB = 1 << 30
NOT_SUPPORTED, DRIVER_NOT_LOADED, NO_FUNCTION, GPU_IS_LOST = 3, 9, 13, 15
CONFIG = """
    input { name: "X" data_type: TYPE_FP32 dims: 1 }
    output { name: "Y" data_type: TYPE_INT64 dims: -1 }
    instance_group { kind: KIND_CPU }
"""
# It answers with its pid, a thread's id and a child's pid.
LOADS_CUDA = """
    import ctypes, os, subprocess, sys, threading

    ctypes.CDLL("libcuda.so.1")
    program = "import ctypes; ctypes.CDLL('libcuda.so.1'); print(flush=True); input()"
    child = subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, stderr=-3)
    child.stdout.readline()
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()

    def execute(requests):
        pids = np.array([os.getpid(), thread.native_id, child.pid])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", pids)])]
"""
PLAIN = """
    import os

    def execute(requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array([os.getpid()]))])]
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    pytest.importorskip("pynvml", reason="needs nvidia-ml-py")
    return FakeGpus(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def gpus(built):
    built.reset()
    return built


@pytest.fixture
def serve(gpus, tmp_path):
    write_model(tmp_path, "plain", PLAIN, CONFIG)

    def start(*flags, variables=(), **options):
        environment = gpus.environment | dict(variables)
        return Server(tmp_path, "--metrics-interval-ms=0", *flags, env=environment, **options)

    return start


def pids_of(server, model):
    return infer(server, model).json()["outputs"][0]["data"]


def scrape_with(server, name):
    """A reading that is slow comes with a later scrape."""
    return wait_until(lambda: (scrape := Scrape(server)).samples(name) and scrape)


def by_gpu(server, name, **labels):
    return Scrape(server).by("gpu_uuid", name, **labels)


def test_each_gpu_has_tritons_names_label_and_units(gpus, serve):
    gpus.set(millijoules=5 << 40)
    with serve() as server:
        lines = scrape_with(server, "nv_gpu_utilization").text.splitlines()
        for name, value in {
            "nv_gpu_utilization": 0.75,
            "nv_gpu_memory_total_bytes": 80 * GIB,
            "nv_gpu_memory_used_bytes": 6 * GIB,
            "nv_gpu_power_usage": 71.5,
            "nv_gpu_power_limit": 700,
            "nv_energy_consumption": 0,
        }.items():
            assert f'{name}{{gpu_uuid="{UUIDS[1]}"}} {value}' in lines
            assert f"# TYPE {name} {'counter' if 'energy' in name else 'gauge'}" in lines
        # In the middle, the driver is loaded again.
        for counter, joules in (((5 << 40) + 2500, 2.5), (1000, 2.5), (2000, 3.5)):
            gpus.set(millijoules=counter)
            expected = dict.fromkeys(UUIDS[:2], joules)
            wait_until(lambda e=expected: by_gpu(server, "nv_energy_consumption") == e)
        assert "WARNING" not in server.log()
    assert {thread for _, thread in gpus.calls()} == {"other"}


def test_only_the_gpus_that_cuda_sees_are_measured(serve):
    with serve(variables={"CUDA_VISIBLE_DEVICES": "1"}) as server:
        scrape = scrape_with(server, "nv_gpu_utilization")
    assert scrape.by("gpu_uuid", "nv_gpu_utilization") == {UUIDS[1]: 0.75}


def test_a_mig_instance_has_its_own_memory_and_its_cards_power(serve):
    with serve(variables={"CUDA_VISIBLE_DEVICES": "2"}) as server:
        scrape = scrape_with(server, "nv_gpu_memory_total_bytes")
    assert scrape.by("gpu_uuid", "nv_gpu_memory_total_bytes") == {UUIDS[2]: 10 * GIB}
    assert scrape.by("gpu_uuid", "nv_gpu_power_usage") == {UUIDS[2]: 73.5}
    assert "nv_gpu_utilization" not in scrape.text


def test_a_call_that_fails_costs_only_its_own_figure_and_only_while_it_fails(gpus, serve):
    gpus.set(nvmlDeviceGetPowerUsage=NOT_SUPPORTED, nvmlDeviceGetUtilizationRates=GPU_IS_LOST)
    gpus.set(nvmlDeviceGetMemoryInfo_v2=NO_FUNCTION)
    gpus.set(nvmlDeviceGetComputeRunningProcesses_v3=NO_FUNCTION)
    with serve() as server:
        scrape = scrape_with(server, "nv_gpu_power_limit")
        assert not scrape.samples("nv_gpu_power_usage") + scrape.samples("nv_gpu_utilization")
        assert scrape.value("nv_gpu_memory_used_bytes", gpu_uuid=UUIDS[0]) == 7 * GIB
        gpus.reset()
        scrape_with(server, "nv_gpu_utilization")


def test_a_stubs_memory_includes_its_childrens_and_nobody_elses(gpus, serve, tmp_path, capsys):
    write_model(tmp_path, "cuda", LOADS_CUDA, CONFIG)
    with serve("--allow-cpu-metrics=false") as server:
        (stub, thread, child), [plain] = pids_of(server, "cuda"), pids_of(server, "plain")
        # From another PID namespace, a pid may be nobody's here, or that of a stub with no CUDA.
        strangers = [(0, (1 << 22) + 1, GIB), (0, plain, GIB), (0, os.getpid(), GIB), (0, 0, GIB)]
        gpus.set(processes=[(0, stub, 5 * GIB), (1, thread, GIB), *strangers])
        gpus.set(mps_processes=[(0, child, 2 * GIB)])
        samples = scrape_with(server, "pb_stub_gpu_memory_bytes").samples(
            "pb_stub_gpu_memory_bytes"
        )
        labels = {"model": "cuda", "version": "1", "stub": "cuda_0_0"}
        assert [(sample.labels, sample.value) for sample in samples] == [
            ({**labels, "gpu_uuid": UUIDS[0]}, 7 * GIB),
            ({**labels, "gpu_uuid": UUIDS[1]}, GIB),
        ]

        assert main(["top", server.http, "--interval=0.25", "--sort=name"]) == 0
        _, first, second, *table = capsys.readouterr().out.splitlines()
        assert first == "GPU 0   busy  25%   memory 6G of 80G   power 70W of 700W   Fake [bold]0"
        assert second.startswith("GPU 1   busy  75%")
        assert [line.split()[-1] for line in table] == ["GPUMEM", "8G", "-"]

        gpus.set(processes=[(0, stub, 0), (1, stub, (1 << 64) - 1)], mps_processes=[])  # unknown
        wait_until(lambda: not by_gpu(server, "pb_stub_gpu_memory_bytes"))


def test_the_flag_keeps_nvml_from_being_called(gpus, serve):
    with serve("--allow-gpu-metrics=false") as server:
        assert "gpu" not in Scrape(server).text
        assert server.request("GET", "/v2/overview").json()["gpus"] == []
        assert "is ignored" not in server.log()
    assert gpus.calls() == []


@pytest.mark.parametrize(
    ("setup", "status", "why"),
    [
        ("import sys; sys.modules['pynvml'] = None", 0, "nvidia-ml-py is not installed"),
        ("import pynvml; del pynvml.nvmlMemory_v2", 0, "module 'pynvml' has no attribute"),
        ("pass", DRIVER_NOT_LOADED, "NVML does not start: Driver Not Loaded"),
    ],
)
def test_without_nvml_a_scrape_has_all_else_and_the_log_says_why_once(
    gpus, serve, setup, status, why
):
    gpus.set(nvmlInitWithFlags=status)
    with serve(command=serve_after(setup)) as server:
        wait_until(lambda: Scrape(server) and why in server.log())
        scrape = Scrape(server)
        assert scrape.samples("pb_stub_memory_bytes")
        assert "gpu" not in scrape.text
        assert server.log().count("there are no GPU metrics") == 1


def test_a_hung_nvml_holds_up_no_request_scrape_or_exit(gpus, serve):
    gpus.set(hangs=1)
    with serve() as server:
        wait_until(lambda: Scrape(server) and gpus.calls())
        for count in (1, 2, 3):
            pids_of(server, "plain")
            assert Scrape(server).value("nv_inference_count") == count
            assert server.request("GET", "/v2/overview").json()["models"][0]["stubs"]
        assert len(gpus.calls()) == 1
        assert server.stop() == 0


def test_a_connected_process_gets_the_hosts_gpus(serve, tmp_path_factory):
    path = tmp_path_factory.mktemp("socket") / "s"
    with serve(f"--listen={path}"), connect(path) as connection:
        assert [gpu.uuid for gpu in connection._engine.gpu_usage()] == UUIDS[:2]


@pytest.mark.skipif(os.environ.get("PB_TEST_GPU") != "real", reason="needs a real GPU")
def test_a_real_gpu_is_measured(tmp_path, device):
    pytest.importorskip("pynvml", reason="needs nvidia-ml-py")
    source = "import cupy\nweights = cupy.cuda.runtime.malloc(1 << 30)\n" + textwrap.dedent(PLAIN)
    write_model(tmp_path, "weights", source, CONFIG)
    environment = {name: text for name, text in os.environ.items() if name != "_PB_DEVICE_DRIVER"}
    with Server(tmp_path, "--metrics-interval-ms=0", env=environment) as server:
        scrape = scrape_with(server, "nv_gpu_memory_used_bytes")
        [stub] = pids_of(server, "weights")
        [first, *_] = server.request("GET", "/v2/overview").json()["gpus"]
        assert scrape.value("nv_gpu_memory_used_bytes", gpu_uuid=first["uuid"]) > GIB
        assert first["memory_used_bytes"] < first["memory_total_bytes"]
        assert 0 <= (first["utilization"] or 0) <= 1
        assert all(1 < each.value < 3000 for each in scrape.samples("nv_gpu_power_usage"))
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,nounits"]
        listed = subprocess.getoutput(" ".join(query))
        if not re.search(rf"^{stub}, [1-9]", listed, re.MULTILINE):
            pytest.skip(f"the GPU is measured, but nvidia-smi has no size for {stub}: {listed!r}")
        assert GIB < scrape.value("pb_stub_gpu_memory_bytes", gpu_uuid=first["uuid"]) < 3 * GIB
