"""Writing PyTorch models into a repository. Import this only where PyTorch is installed."""

import textwrap
import warnings

import torch

# Full batches of three rows, however slowly their requests come.
IN_THREES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
PYTHON_RUNTIME = 'backend: "pytorch" runtime: "model.py"'


def tensors(side, *names, data_type="FP32", dims="-1", more=""):
    return "".join(
        f'{side} {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {more} }}\n'
        for name in names
    )


def signature(inputs="X", outputs="Y", **settings):
    """Each side's names are separated by spaces."""
    declared = tensors("input", *inputs.split(), **settings)
    return declared + tensors("output", *outputs.split(), **settings)


def parameters(**values):
    return "".join(
        f"parameters {{ key: '{key}' value {{ string_value: '{value}' }} }}\n"
        for key, value in values.items()
    )


def place(root, name, config, file):
    path = root / name / "1" / file
    path.parent.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (root / name / "config.pbtxt").write_text(config)
    return path


def write_script(root, name, source, config, **attributes):
    """`source` defines `forward` in TorchScript."""
    module = torch.nn.Module()
    vars(module).update(attributes)
    path = place(root, name, config, "model.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        # Modules of one class would share their methods.
        module.__class__ = type(name, (torch.nn.Module,), {})
        script = torch.jit.script(module)
        script.define(textwrap.dedent(source) + "\n")
        script.save(path)
    return path


def write_exported(root, name, program, config=None):
    torch.export.save(program, path := place(root, name, config, "model.pt2"))
    return path


def write_module(root, name, source, config):
    path = place(root, name, config, "model.py")
    path.write_text("import torch\n" + textwrap.dedent(source))
    return path


def listed(result):
    return {name: array.tolist() for name, array in result.items()}
