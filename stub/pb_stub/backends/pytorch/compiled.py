"""A `.pt2` package from AOTInductor, which holds a model as machine code.

Its only record of its inputs is the C++ source of checks that it skips by default, so their types
and shapes are read from that. Turning the checks on is no substitute: they refuse a batch of one.
Only a run tells the types and shapes of its outputs.
"""

from __future__ import annotations

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pb_stub.backends.pytorch import naming, pt2
from pb_stub.backends.pytorch.options import CPU, warn_of_cpu
from pb_stub.backends.settings import Config

_CHECK = re.compile(r"void check_input_\d+\((.*?)\n}", re.DOTALL)
_NAME = re.compile(r"ConstantHandle (\w+) =")
_DTYPE = re.compile(r"_expected_dtype = aoti_torch_dtype_(\w+)\(")
_FIXED = re.compile(r"\((\d+) != \w+_(size|stride)\[(\d+)\]")
_BOUND = re.compile(r"_size\[(\d+)\] ([<>]) (\d+)")


class CompiledFile(pt2.Pt2File):
    def __init__(self, config: Config, path: Path, device: torch.device | None) -> None:
        with zipfile.ZipFile(path) as archive:
            metadata = json.loads(_read(archive, "wrapper_metadata.json") or "{}")
            source = _read(archive, "wrapper.cpp")
        checks = _CHECK.findall(source)
        self.device = _choose_device(config, metadata.get("AOTI_DEVICE_KEY"), device)
        self._loader = torch._inductor.aoti_load_package(str(path)).loader
        taken, returned = map(pytree.treespec_loads, self._loader.get_call_spec())
        if checks and len(checks) != taken.num_leaves:
            raise ValueError("it was compiled with an argument that is no tensor")
        self.in_slots = pt2.argument_slots(pt2.leaf_keys(taken))
        self.out_slots = naming.result_slots(pt2.leaf_keys(returned))
        self._checks = [_InputCheck(check, source) for check in checks]
        self.inputs = [check.spec for check in self._checks] or [None] * taken.num_leaves
        self.outputs = [None] * returned.num_leaves

    def run(self, inputs: list[torch.Tensor]) -> list[Any]:
        if self._checks:
            self._check_shared_sizes(inputs)
            inputs = [check.lay_out(x) for check, x in zip(self._checks, inputs, strict=True)]
        return list(self._loader.run(inputs))

    def _check_shared_sizes(self, inputs: list[torch.Tensor]) -> None:
        """The code reads a shared size from one input, and would run past the end of another."""
        seen: dict[str, tuple[int, str]] = {}
        for label, check, tensor in zip(self.in_slots.labels, self._checks, inputs, strict=True):
            for axis, symbol in check.symbols.items():
                size, where = tensor.shape[axis], f"axis {axis} of '{label}'"
                first_size, first_where = seen.setdefault(symbol, (size, where))
                if size != first_size:
                    raise ValueError(
                        f"{where} has the size {size}, but the model was exported for it to equal"
                        f" {first_where}, which has {first_size}"
                    )

    def discover_outputs(self) -> None:
        """A size is variable if it differs between two runs on inputs of different sizes."""
        # A sample would not satisfy a size that is a formula of others, such as 2*s0.
        symbols = (symbol for check in self._checks for symbol in check.symbols.values())
        if self._checks and all(map(str.isidentifier, symbols)):
            runs = [
                self.run([c.sample(more, self.device) for c in self._checks]) for more in (0, 1)
            ]
            self.outputs = [
                pt2.TensorSpec(
                    first.dtype,
                    [a if a == b else -1 for a, b in zip(first.shape, second.shape, strict=True)],
                )
                for first, second in zip(*runs, strict=True)
            ]


class _InputCheck:
    """What one `check_input_N` function demands."""

    def __init__(self, source: str, wrapper: str) -> None:
        facts: dict[str, dict[int, int]] = {"size": {}, "stride": {}, "<": {}, ">": {}}
        for value, kind, axis in _FIXED.findall(source):
            facts[kind][int(axis)] = int(value)
        for axis, kind, value in _BOUND.findall(source):
            facts[kind][int(axis)] = int(value)
        rank = 1 + max((axis for each in facts.values() for axis in each), default=-1)
        dtype, name = _DTYPE.search(source), _NAME.search(source)
        if dtype is None or name is None:
            raise ValueError("it was compiled with an argument that is no tensor")
        shape = [facts["size"].get(axis, -1) for axis in range(rank)]
        self.spec = pt2.TensorSpec(getattr(torch, dtype[1]), shape, facts[">"])
        # By axis, the variable sizes as the code names them. Older packages do not list these.
        sizes = re.search(rf"assert_size_stride\({name[1]}, {{([^{{}}]*)}}", wrapper)
        texts = sizes[1].split(", ") if sizes else []
        self.symbols = {
            axis: text for axis, text in enumerate(texts) if len(texts) == rank and shape[axis] < 0
        }
        self._least = facts["<"]
        self._strides = facts["stride"]

    def lay_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """The code assumes the strides of its example, which may have been channels-last."""
        if self._has_strides(tensor):
            return tensor
        # The strides that vary are the outer ones.
        axes = sorted(range(tensor.ndim), key=lambda axis: -self._strides.get(axis, 1 << 62))
        moved = torch.empty_permuted(tensor.shape, axes, dtype=tensor.dtype, device=tensor.device)
        if not self._has_strides(moved):
            raise RuntimeError(
                f"the package was compiled for an input with the strides {self._strides}, which"
                " leave gaps or overlap; compile it with contiguous examples"
            )
        return moved.copy_(tensor)

    def _has_strides(self, tensor: torch.Tensor) -> bool:
        return all(
            tensor.stride(axis) == stride or tensor.shape[axis] < 2
            for axis, stride in self._strides.items()
        )

    def sample(self, more: int, device: torch.device) -> torch.Tensor:
        shape = list(self.spec.shape)
        for axis in (axis for axis, size in enumerate(self.spec.shape) if size == -1):
            size = self._least.get(axis, 2) + more
            shape[axis] = min(size, self.spec.limits.get(axis, size))
        return torch.ones(shape, dtype=self.spec.dtype, device=device)  # a zero may be a divisor


def _read(archive: zipfile.ZipFile, ending: str) -> str:
    names = (n for n in archive.namelist() if "/aotinductor/model/" in n and n.endswith(ending))
    return next((archive.read(name).decode(errors="replace") for name in names), "")


def _choose_device(config: Config, built: str | None, asked: torch.device | None) -> torch.device:
    """A package runs only on the kind of device that it was compiled for."""
    if asked is None or built in (None, asked.type):
        return asked or torch.device(built or CPU)
    if built != CPU.type:
        raise ValueError(f"it was compiled for {built}, but this instance runs on {asked}")
    warn_of_cpu(config, "its package was compiled for that")
    return CPU
