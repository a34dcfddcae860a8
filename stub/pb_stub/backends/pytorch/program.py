"""What every form of PyTorch model is loaded as, and how its result becomes the outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from pb_stub.backends.pytorch import naming
from pb_stub.backends.pytorch.arrays import DATA_TYPES, TORCH_TYPES
from pb_stub.backends.settings import Config


@dataclass(frozen=True)
class TorchProgram:
    # Takes the inputs by their names in the config, and returns what the model does.
    call: Callable[[dict[str, Any]], Any]
    device: torch.device  # where it wants its inputs
    may_write: bool = True  # to its inputs
    # The slot of each output, if the file fixes those. The result is then a flat list.
    outputs: dict[str, int] | None = None


class OutputPicker:
    def __init__(self, config: Config, places: dict[str, int] | None) -> None:
        self._places = places
        self._types = {n: each["data_type"] for n, each in naming.entries(config, "output").items()}
        # Triton's Python runtime sends a tensor of any type, and the others refuse a wrong one.
        self._checks_types = not naming.is_python_runtime(config)
        self._assign = lru_cache(maxsize=16)(
            lambda found: naming.assign(config, naming.result_slots(found))
        )

    def pick(self, result: Any, wanted: list[str]) -> dict[str, Any]:
        values, places = result, self._places
        if places is None:
            leaves = dict(naming.leaves(result))
            values, places = list(leaves.values()), self._assign(tuple(leaves))
        return {name: self._to_array(name, values[places[name]]) for name in wanted}

    def _to_array(self, name: str, value: Any) -> Any:
        declared = self._types[name]
        if isinstance(value, torch.Tensor):
            found = DATA_TYPES.get(value.dtype)
            if found == declared or (found and not self._checks_types):
                return value
            came = found or str(value.dtype)
        elif isinstance(value, str | bytes | int | float | list):
            items = value if isinstance(value, list) else [value]
            are_strings = [isinstance(item, str | bytes) for item in items]
            if declared == "TYPE_STRING" and all(are_strings):
                return np.array(items, object)
            if declared != "TYPE_STRING" and not any(are_strings):
                dtype = TORCH_TYPES[declared]
                if not items or torch.can_cast(torch.tensor(items).dtype, dtype):
                    return torch.tensor(items, dtype=dtype)
            came = type(items[0]).__name__
        else:
            came = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(
            f"output '{name}' is {declared} in the config, but the model returned {came}"
        )
