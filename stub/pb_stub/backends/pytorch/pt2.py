"""What both kinds of `.pt2` file are read as, and how one completes and checks a config.

Such a model is a function of flat lists of tensors, each of a known type and shape.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

import triton_python_backend_utils as pb_utils
from pb_stub.backends import graph
from pb_stub.backends.pytorch import naming
from pb_stub.backends.pytorch.arrays import DATA_TYPES
from pb_stub.backends.pytorch.program import TorchProgram
from pb_stub.backends.settings import Config


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: list[int]  # -1 for a variable size
    limits: dict[int, int] = field(default_factory=dict)  # by axis, the largest size

    def admits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            size == fixed or (fixed == -1 and size <= self.limits.get(axis, size))
            for axis, (size, fixed) in enumerate(zip(shape, self.shape, strict=True))
        )

    def describe(self) -> str:
        sizes = (
            f"at most {self.limits[axis]}" if axis in self.limits else str(size)
            for axis, size in enumerate(self.shape)
        )
        return f"[{', '.join(sizes)}]"


class Pt2File(ABC):
    device: torch.device
    may_write = True
    in_slots: naming.Places
    out_slots: naming.Places
    # For each slot, or None where the file does not say.
    inputs: Sequence[TensorSpec | None]
    outputs: Sequence[TensorSpec | None]

    @abstractmethod
    def run(self, inputs: list[torch.Tensor]) -> list[Any]: ...

    def discover_outputs(self) -> None:  # noqa: B027
        """Fill in `outputs`, where that takes more than reading the file."""


def leaf_keys(spec: Any) -> list[naming.Keys]:
    tree = pytree.tree_unflatten([None] * spec.num_leaves, spec)
    return [keys for keys, _ in naming.leaves(tree)]


def argument_slots(found: Sequence[naming.Keys], positional: Sequence[str] = ()) -> naming.Places:
    """The leaves of `(args, kwargs)`. One that is a whole argument goes by its name too."""
    paths = [naming.path("KWARGS" if keys[0] else "ARGS", keys[1:]) for keys in found]
    names: dict[naming.Keys, str] = {(0, index): name for index, name in enumerate(positional)}
    names |= {keys: str(keys[1]) for keys in found if keys[0] and len(keys) == 2}
    labels = [names.get(keys, path) for keys, path in zip(found, paths, strict=True)]
    by_name = {name: index for each in (labels, paths) for index, name in enumerate(each)}
    return naming.Places("input", labels, by_name)


def complete(config: Config, file: Pt2File) -> None:
    file.discover_outputs()
    ports = {}
    for slots, specs in ((file.in_slots, file.inputs), (file.out_slots, file.outputs)):
        side = slots.side
        if not any(specs):
            raise pb_utils.TritonModelException(
                f"the file does not give its {side}s' types and shapes; declare every input"
                f" and output in the config. By their paths, {slots.describe()}"
            )
        places = naming.assign(config, slots) if config[side] else _default_names(config, slots)
        ports[side] = _ports(places, specs)
    batch_sizes = [spec.limits[0] for spec in file.inputs if spec and 0 in spec.limits]
    batch_size = min([graph.DEFAULT_MAX_BATCH_SIZE, *batch_sizes])
    graph.complete(config, _graph(ports), batch_size)


def _default_names(config: Config, slots: naming.Places) -> dict[str, int]:
    """Paths are awkward in a URL or a keyword, so a leaf with no name of its own gets a number."""
    added = naming.assign(config, dataclasses.replace(slots, has_order=False))
    return added | {
        label if label.isidentifier() and label != "RESULT" else f"{slots.side.upper()}__{at}": at
        for at, label in enumerate(slots.labels)
        if at not in added.values()
    }


def load(config: Config, file: Pt2File) -> TorchProgram:
    places = naming.assign(config, file.in_slots)
    outputs = naming.assign(config, file.out_slots)
    for index in range(len(file.inputs)):
        naming.require(config, places, file.in_slots, index)
    _check(config, file, places, outputs)
    ordered = [(name, file.inputs[places[name]]) for name in sorted(places, key=places.__getitem__)]

    def call(inputs: dict[str, Any]) -> list[Any]:
        return file.run([_fit(name, inputs[name], spec) for name, spec in ordered])

    return TorchProgram(call, file.device, file.may_write, outputs)


def _fit(name: str, tensor: torch.Tensor, spec: TensorSpec | None) -> torch.Tensor:
    """Compiled code checks no shape, and would read past the end of a tensor that is too small."""
    if spec is None or spec.admits(tensor.shape):
        return tensor
    if not spec.shape and tensor.numel() == 1:  # a config has no scalars
        return tensor.reshape(())
    raise ValueError(
        f"input '{name}' has the shape {list(tensor.shape)},"
        f" but the model was exported for {spec.describe()}"
    )


def _check(config: Config, file: Pt2File, inputs: dict[str, int], outputs: dict[str, int]) -> None:
    ports = {"input": _ports(inputs, file.inputs), "output": _ports(outputs, file.outputs)}
    for side, known in ports.items():
        for name, entry in naming.entries(config, side).items():
            # A port with no shape contradicts nothing.
            known.setdefault(name, graph.Terminal("tensor", entry["data_type"], []))
    held = _graph(ports)
    graph.check(config, held)
    if all(file.inputs):
        graph.scalar_inputs(config, held)  # refuses one that is batched
    for entry in config["input"]:
        spec = file.inputs[inputs[entry["name"]]]
        limit = spec.limits.get(0) if spec and not entry.get("allow_ragged_batch") else None
        if limit is not None and limit < config["max_batch_size"]:
            raise pb_utils.TritonModelException(
                f"max_batch_size is {config['max_batch_size']}, but input '{entry['name']}' was"
                f" exported for batches of at most {limit}"
            )


def _ports(places: dict[str, int], specs: Sequence[TensorSpec | None]) -> dict[str, graph.Terminal]:
    return {
        name: graph.Terminal(str(spec.dtype), DATA_TYPES.get(spec.dtype), spec.shape)
        for name, index in places.items()
        if (spec := specs[index])
    }


def _graph(ports: dict[str, dict[str, graph.Terminal]]) -> graph.Graph:
    return graph.Graph(required=ports["input"], inputs=ports["input"], outputs=ports["output"])
