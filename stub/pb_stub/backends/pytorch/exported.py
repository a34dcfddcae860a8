"""A `.pt2` file from `torch.export.save`, which PyTorch runs operator by operator."""

from __future__ import annotations

import logging
import operator
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

import triton_python_backend_utils as pb_utils
from pb_stub.backends.pytorch import naming, pt2
from pb_stub.backends.pytorch.options import CPU


class ExportedFile(pt2.Pt2File):
    def __init__(self, path: Path, device: torch.device | None) -> None:
        program = _read(path)
        if device is not None:
            program = move_to_device_pass(program, device)
        signature, self._in_spec = program.graph_signature, program.call_spec.in_spec
        self._ranges = program.range_constraints
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        given = [each.arg for each in signature.input_specs if each.kind == InputKind.USER_INPUT]
        results = [s.arg for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT]

        # An argument that was no tensor is fixed at the value that it was exported with.
        self._arguments = [getattr(each, "value", None) for each in given]
        self._open = [index for index, each in enumerate(given) if not hasattr(each, "value")]
        keys = pt2.leaf_keys(self._in_spec)
        names = program.module_call_graph[0].signature.forward_arg_names or ()
        self.in_slots = pt2.argument_slots([keys[index] for index in self._open], names)
        self.out_slots = naming.result_slots(pt2.leaf_keys(program.call_spec.out_spec))
        examples = [values[given[index].name] for index in self._open]
        if not all(isinstance(example, torch.Tensor) for example in examples):
            raise ValueError("it has a variable argument that is no tensor")
        self.inputs = [self._describe(example) for example in examples]
        self.outputs = [self._describe(values.get(each.name)) for each in results]
        self.device = device or next((example.device for example in examples), CPU)
        self._module = program.module()
        self.may_write = any(map(_may_write, self._module.graph.nodes))

    def warn_of_training(self, path: Path) -> None:
        """The mode is fixed in the file, so `eval` cannot be applied as it is to TorchScript."""
        if node := next(filter(_trains, self._module.graph.nodes), None):
            pb_utils.Logger.log_warn(
                f"{path} runs {node.target} in training mode, so its answers may be random or"
                " depend on their batch; call eval() on the module before you export it"
            )

    def _describe(self, example: Any) -> pt2.TensorSpec | None:
        if not isinstance(example, torch.Tensor):
            return None
        shape, limits = [], {}
        for axis, size in enumerate(example.shape):
            symbol = size.node.expr if isinstance(size, torch.SymInt) else None
            shape.append(int(size) if symbol is None or symbol.is_number else -1)
            if symbol in self._ranges and self._ranges[symbol].upper < 1 << 62:
                limits[axis] = int(self._ranges[symbol].upper)
        return pt2.TensorSpec(example.dtype, shape, limits)

    def run(self, inputs: list[torch.Tensor]) -> list[Any]:
        flat = list(self._arguments)
        for index, tensor in zip(self._open, inputs, strict=True):
            flat[index] = tensor
        args, kwargs = pytree.tree_unflatten(flat, self._in_spec)
        return list(pytree.tree_leaves(self._module(*args, **kwargs)))


def _read(path: Path) -> Any:
    """PyTorch only logs why it cannot read a file, and then fails at reading it as an older one."""
    causes: list[BaseException] = []

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return True

    logger = logging.getLogger("torch.export")
    logger.addFilter(note)
    try:
        with path.open("rb") as file:  # given a path, PyTorch insists on its suffix
            return torch.export.load(file)
    except RuntimeError as error:
        cause = causes[0] if causes else error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(str(cause)) from None
    finally:
        logger.removeFilter(note)


def _trains(node: Any) -> bool:
    names = (each.name for each in getattr(getattr(node.target, "_schema", None), "arguments", ()))
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return given.get("train") is True or given.get("training") is True


def _may_write(node: Any) -> bool:
    """To any tensor at all. What has no schema may hide a graph of its own."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    schema = getattr(node.target, "_schema", None)
    return schema is None or bool(schema.is_mutable)
