"""A trained ResNet-18, in each form, gives PyTorch's own answer."""

import shutil

import numpy as np
import pytest

torch = pytest.importorskip("torch")
hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = [pytest.mark.downloads, pytest.mark.timeout(900)]

from backends.torch_models import (  # noqa: E402
    PYTHON_RUNTIME,
    parameters,
    place,
    tensors,
    write_exported,
)
from benchmarks import resnet  # noqa: E402

CONFIG = f"""max_batch_size: 4
{tensors("input", "images", dims=[3, 224, 224])} {tensors("output", "OUTPUT__0", dims=1000)}"""


@pytest.fixture(scope="module")
def net():
    weights = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    net = resnet.ResNet18().eval()
    net.load_state_dict(safetensors.load_file(weights))
    return net


def as_script(root, net):
    torch.jit.script(net).save(place(root, "m", CONFIG, "model.pt"))


def as_exported(root, net):
    batch = [{0: torch.export.Dim("batch", max=64)}]
    example = (torch.ones(2, 3, 224, 224),)
    write_exported(root, "m", torch.export.export(net, example, dynamic_shapes=batch))


def as_module(root, net):
    eager = parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS='{"disable": true}')
    file = place(root, "m", CONFIG + PYTHON_RUNTIME + eager, "model.py")
    shutil.copy(resnet.__file__, file)
    torch.save(net.state_dict(), file.with_suffix(".pt"))


@pytest.mark.parametrize("write", [as_script, as_exported, as_module])
def test_the_scores_are_pytorchs_own(tmp_path, open_runtime, net, write):
    write(tmp_path, net)
    images = np.random.default_rng(0).normal(size=(3, 3, 224, 224)).astype(np.float32)
    with torch.inference_mode():
        expected = net(torch.from_numpy(images)).numpy()
    scores = open_runtime(tmp_path).infer("m", {"images": images})["OUTPUT__0"]
    np.testing.assert_allclose(scores, expected, atol=1e-4)
