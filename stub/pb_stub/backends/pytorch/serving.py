"""From a config and its file, in any of PyTorch's forms, to what answers a batch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

import triton_python_backend_utils as pb_utils
from pb_stub.backends.batches import BatchRunner, describe_failure
from pb_stub.backends.loading import model_path
from pb_stub.backends.pytorch import archives, eager, operators, options, pt2, script
from pb_stub.backends.pytorch.archives import Form
from pb_stub.backends.pytorch.arrays import TorchArrays
from pb_stub.backends.pytorch.compiled import CompiledFile
from pb_stub.backends.pytorch.exported import ExportedFile
from pb_stub.backends.pytorch.program import OutputPicker, TorchProgram
from pb_stub.backends.settings import Config, is_complete
from triton_python_backend_utils import TritonError


def complete(config: Config) -> None:
    path = model_path(config)
    if not is_complete(config) and path.suffix != ".py":
        with archives.FileAtFault(path):
            if (form := archives.form_of(path)) is not Form.SCRIPT:
                operators.register(path)
                # Only a compiled package has to be opened on its own device.
                device = None if form is Form.COMPILED else options.CPU
                pt2.complete(config, _open_pt2(config, path, form, device))


def start(config: Config, args: dict[str, str]) -> BatchRunner:
    if pb_utils.using_decoupled_model_transaction_policy(config):
        raise pb_utils.TritonModelException(
            "a PyTorch model answers each request once, so it cannot be decoupled"
        )
    modes = options.CallModes(config)
    options.configure_process(config)
    program = _load(config, model_path(config), options.choose_device(config, args))
    picker = OutputPicker(config, program.outputs)

    def forward(inputs: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
        return picker.pick(modes.run(program.call, inputs), wanted)

    # A sequence model with no implicit state keeps its own, so a batch must not run twice.
    sequences = config.get("sequence_batching")
    repeatable = sequences is None or bool(sequences["state"])
    arrays = TorchArrays(program.device, program.may_write)
    return BatchRunner(config, forward, arrays, describe=_describe, repeatable=repeatable)


def _load(config: Config, path: Path, device: torch.device | None) -> TorchProgram:
    if path.suffix == ".py":
        _require_tensors(config, path)
        return eager.load(config, path, device)  # an error in the file needs its traceback
    with archives.FileAtFault(path):
        form = archives.form_of(path)
        _require_tensors(config, path)
        operators.register(path)
        if form is Form.SCRIPT:
            return script.load(config, path, device)
        file = _open_pt2(config, path, form, device)
        if isinstance(file, ExportedFile):
            file.warn_of_training(path)
        return pt2.load(config, file)


def _open_pt2(config: Config, path: Path, form: Form, device: torch.device | None) -> pt2.Pt2File:
    return (
        CompiledFile(config, path, device) if form is Form.COMPILED else ExportedFile(path, device)
    )


def _require_tensors(config: Config, path: Path) -> None:
    for side in ("input", "output"):
        if not config[side]:
            raise pb_utils.TritonModelException(
                f"the config declares no {side}, and only a .pt2 file can supply them; declare the"
                f" inputs and outputs of {path} in config.pbtxt, with their data_type and dims"
            )


def _describe(error: Exception) -> TritonError:
    """Clients match on Triton's first words."""
    return TritonError(f"PyTorch execute failure: {error}", describe_failure(error).code())
