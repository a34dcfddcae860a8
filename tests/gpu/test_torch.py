"""PyTorch on both sides of a call. It needs a real GPU."""

import os

import pytest

if os.environ.get("PB_TEST_GPU") != "real":
    pytest.skip("PyTorch cannot use the simulator", allow_module_level=True)
torch = pytest.importorskip("torch", reason="this Python has no PyTorch")

SOURCE = """
    import torch

    def execute(requests):
        x = torch.from_dlpack(pb_utils.get_input_tensor_by_name(requests[0], "X"))
        with torch.cuda.stream(torch.cuda.Stream()):
            y = x + 1
        return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("Y", y)])]
"""


@pytest.fixture(scope="module")
def runtime(device, tmp_path_factory, open_module_runtime):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return open_module_runtime(device.write(tmp_path_factory.mktemp("torch"), "gpu", None, SOURCE))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_tensors_go_in_and_come_out(runtime, dtype):
    x = torch.arange(12, device="cuda:0").to(getattr(torch, dtype)).reshape(4, 3)
    for given in (x, x.T):
        assert torch.equal(torch.from_dlpack(runtime.infer("gpu", {"X": given})["Y"]), given + 1)


def test_pytorch_fills_an_empty_array(runtime):
    x = torch.from_dlpack(runtime.empty(5, "float32", device=0)).fill_(2)
    y = runtime.infer("gpu", {"X": x})["Y"]
    assert torch.as_tensor(y, device="cuda:0").tolist() == [3] * 5


def test_a_tensor_leaves_gpu_1_while_gpu_0_has_no_context(runtime, device, tmp_path, open_runtime):
    device.require_two()
    source = """
        import torch

        def execute(requests):
            y = pb_utils.Tensor.from_dlpack("Y", torch.ones(3, device="cuda:1"))
            facts = {"is_on_gpu_0": torch._C._cuda_hasPrimaryContext(0)}
            return [pb_utils.InferenceResponse([y], parameters=facts)]
    """
    folder = device.write(tmp_path, "m", "instance_group { kind: KIND_GPU gpus: 1 }", source)
    result = open_runtime(folder).infer("m", {})
    assert torch.from_dlpack(result["Y"]).tolist() == [1, 1, 1]
    assert result.parameters == {"is_on_gpu_0": False}


def test_the_pytorch_backend_takes_and_returns_device_tensors(runtime, tmp_path, open_runtime):
    file = tmp_path / "linear/1/model.pt"
    file.parent.mkdir(parents=True)
    net, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    torch.jit.trace(net, x).save(str(file))
    (tmp_path / "linear/config.pbtxt").write_text("""
        backend: "pytorch"
        max_batch_size: 4
        input { name: "X__0" data_type: TYPE_FP32 dims: 3 }
        output { name: "Y__0" data_type: TYPE_FP32 dims: 2 }
        instance_group { kind: KIND_GPU gpus: 0 }
    """)
    serving = open_runtime(tmp_path)
    for given in (x.numpy(), x.cuda()):
        y = torch.from_dlpack(serving.infer("linear", {"X__0": given})["Y__0"])
        assert y.is_cuda and torch.allclose(y.cpu(), net(x), atol=1e-2)
