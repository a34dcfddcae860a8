"""Files with operators that are not PyTorch's. A module that defines one stands for torchvision."""

import pytest

from pb_runtime import InferenceError, Runtime

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

from backends.torch_models import listed, signature, write_exported, write_script  # noqa: E402

TORCHVISION = """
import torch
torch.library.define("torchvision::doubled", "(Tensor x) -> Tensor")
torch.library.impl("torchvision::doubled", "CompositeExplicitAutograd", lambda x: x * 2)
"""


class Doubler(torch.nn.Module):
    def forward(self, x):
        return torch.ops.torchvision.doubled(x)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    exec(TORCHVISION)
    root = tmp_path_factory.mktemp("models")
    source = "def forward(self, x): return torch.ops.torchvision.doubled(x)"
    write_script(root, "script", source, signature("x", "OUTPUT__0"))
    write_exported(root, "exported", torch.export.export(Doubler(), (torch.ones(2),)))
    return root


def install(source, folder, monkeypatch):
    (folder / "torchvision.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.parametrize("name", ["script", "exported"])
def test_torchvision_is_imported_for_its_operators(
    models, tmp_path, monkeypatch, open_runtime, name
):
    install(TORCHVISION, tmp_path, monkeypatch)
    assert listed(open_runtime(models / name).infer(name, {"x": [1, 2]})) == {"OUTPUT__0": [2, 4]}


def test_a_torchvision_that_cannot_be_imported_is_named(models, tmp_path, monkeypatch):
    install("raise RuntimeError('wrong build')", tmp_path, monkeypatch)
    with pytest.raises(InferenceError, match=r"torchvision::doubled, .* PyTorch: wrong build"):
        Runtime(models / "script")


def test_an_exported_program_names_the_operator_that_is_missing(models, tmp_path, monkeypatch):
    install("", tmp_path, monkeypatch)
    with pytest.raises(InferenceError, match=r"cannot load \S+model.pt2: .*torchvision.doubled"):
        Runtime(models / "exported")
