"""A TorchScript file. It gives its arguments' names and kinds, but no data types or shapes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import triton_python_backend_utils as pb_utils
from pb_stub.backends.pytorch import naming
from pb_stub.backends.pytorch.arrays import to_argument
from pb_stub.backends.pytorch.options import CPU
from pb_stub.backends.pytorch.program import TorchProgram
from pb_stub.backends.settings import Config, inner_dims

_TENSOR, _STRINGS = "Tensor", "List[str]"
_WRITTEN_TENSOR = re.compile(r"Tensor\(\w+!")  # as an operator's schema marks one
_OPAQUE_CALLS = ("prim::CallFunction", "prim::CallMethod", "prim::PythonOp")


def load(config: Config, path: Path, device: torch.device | None) -> TorchProgram:
    module = torch.jit.load(path, map_location=device).eval()  # type: ignore[no-untyped-call,unused-ignore]
    if not module._c._has_method("forward"):
        raise ValueError("its module has no forward method")
    schema = module.forward.schema
    _check_outputs(config, schema.returns[0].type)
    arguments = schema.arguments[1:]
    if len(arguments) == 1 and isinstance(arguments[0].type, torch.DictType):
        call = _call_with_dict(config, module, arguments[0])
    else:
        call = _call_with_arguments(config, module, arguments)
    may_write = any(map(_may_write, _nodes(module.inlined_graph)))
    return TorchProgram(call, device or CPU, may_write)


def _call_with_dict(config: Config, module: Any, argument: Any) -> Callable[[dict[str, Any]], Any]:
    for entry in naming.entries(config, "input").values():
        _check_input(config, entry, f"a value of '{argument.name}'", argument.type.getValueType())
    return lambda inputs: module({name: to_argument(array) for name, array in inputs.items()})


def _call_with_arguments(
    config: Config, module: Any, arguments: list[Any]
) -> Callable[[dict[str, Any]], Any]:
    names = [argument.name for argument in arguments]
    slots = naming.Places("input", names, {name: index for index, name in enumerate(names)})
    places = naming.assign(config, slots, may_mix=False)
    for name, entry in naming.entries(config, "input").items():
        argument = arguments[places[name]]
        _check_input(config, entry, f"the argument '{argument.name}'", argument.type)
    absent: dict[str, None] = {}
    for index, argument in enumerate(arguments):
        if not argument.has_default_value():
            absent[argument.name] = None
            if not isinstance(argument.type, torch.OptionalType):
                naming.require(config, places, slots, index)

    def call(inputs: dict[str, Any]) -> Any:
        given = {names[places[name]]: to_argument(array) for name, array in inputs.items()}
        return module.forward(**absent | given)

    return call


def _check_input(config: Config, entry: Config, label: str, type_: Any) -> None:
    if isinstance(type_, torch.OptionalType):
        type_ = type_.getElementType()
    _check_kind("input", entry, label, type_)
    if entry["data_type"] == "TYPE_STRING" and not entry.get("allow_ragged_batch"):
        shape = [-1] * bool(config["max_batch_size"]) + inner_dims(entry)
        if len(shape) != 1:
            raise pb_utils.TritonModelException(
                f"input '{entry['name']}' has the shape {shape} in the config, but a {_STRINGS} has"
                " one dimension. In a batched model, that is the batch: give the input dims: [1]"
                " and reshape { shape: [] }"
            )


def _check_kind(side: str, entry: Config, label: str, type_: Any) -> None:
    expected = _STRINGS if entry["data_type"] == "TYPE_STRING" else _TENSOR
    if type_.annotation_str != expected:
        raise pb_utils.TritonModelException(
            f"{side} '{entry['name']}' is {entry['data_type']} in the config, which makes it a"
            f" {expected}, but {label} has the type {type_.annotation_str}"
        )


def _check_outputs(config: Config, returned: Any) -> None:
    """What a dict or a list of tensors holds is known only once the model has run."""
    types = dict(naming.leaves(_unfold(returned)))
    if all(each.annotation_str in (_TENSOR, _STRINGS) for each in types.values()):
        slots, found = naming.result_slots(list(types)), list(types.values())
        places = naming.assign(config, slots)
        for name, entry in naming.entries(config, "output").items():
            _check_kind("output", entry, slots.labels[places[name]], found[places[name]])


def _unfold(type_: Any) -> Any:
    return tuple(map(_unfold, type_.elements())) if isinstance(type_, torch.TupleType) else type_


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _may_write(node: Any) -> bool:
    """To any tensor at all: some operators, such as dropout, return their input undeclared."""
    is_opaque = node.kind() in _OPAQUE_CALLS or node.hasAttribute("Subgraph")
    return is_opaque or _WRITTEN_TENSOR.search(node.schema()) is not None
