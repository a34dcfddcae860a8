"""Reading a model's config, and adding to it in `auto_complete_config`.

A model may fill in what config.pbtxt leaves open, but not contradict it. As in Triton, a
contradiction raises `ValueError`; it also leaves the config as it was.
"""

import json
from collections.abc import Mapping
from typing import Any

_REQUIRED = ("name", "data_type", "dims")


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    """The config's entry for the input `name`, or None."""
    return _find(model_config, "input", name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    """The config's entry for the output `name`, or None."""
    return _find(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    """Whether the model may send any number of responses to a request."""
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled", False))


def _find(config: Mapping[str, Any], side: str, name: str) -> dict[str, Any] | None:
    return next((entry for entry in config.get(side, ()) if entry["name"] == name), None)


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a model config cannot hold a {type(value).__name__}: {value!r}")
    return value.tolist()


def _plain(value: Any) -> Any:
    """A copy made of JSON's types: shapes often come as tuples, or hold NumPy integers."""
    return json.loads(json.dumps(value, default=_from_numpy))


class ModelConfig:
    """The config that `auto_complete_config` receives, edits and returns."""

    def __init__(self, model_config: str) -> None:
        # Some models reach for this attribute by its name in Triton.
        self._model_config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config, default=_from_numpy)

    def as_dict(self) -> dict[str, Any]:
        """The config itself, not a copy: changes to it count."""
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        """Set the largest batch, which must be at least what the config already allows."""
        configured = self._model_config.get("max_batch_size", 0)
        if max_batch_size < configured:
            raise self._refusal(
                f"cannot lower max_batch_size to {max_batch_size}; the config has {configured}"
            )
        self._model_config["max_batch_size"] = _plain(max_batch_size)

    def set_dynamic_batching(self) -> None:
        """Turn the dynamic batcher on, keeping any settings that the config has for it."""
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise self._refusal(f"cannot set dynamic_batching; the config has {scheduler}")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        """Declare an input by its `name`, `data_type` and `dims`.

        It may also set `optional` and `allow_ragged_batch`.
        """
        self._declare("input", input, (*_REQUIRED, "optional", "allow_ragged_batch"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        """Declare an output by its `name`, `data_type` and `dims`."""
        self._declare("output", output, _REQUIRED)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        """Say whether the model is decoupled, as in `{"decoupled": True}`."""
        label, wanted = "model_transaction_policy", _plain(dict(transaction_policy_dict))
        self._check_keys(label, wanted, ("decoupled",))
        self._check_agrees(label, wanted, self._model_config.get(label, {}))
        self._model_config.setdefault(label, {}).update(wanted)

    def _declare(self, side: str, tensor: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        wanted = _plain(dict(tensor))
        label = f"{side} '{wanted['name']}'" if "name" in wanted else f"an {side}"
        self._check_keys(label, wanted, allowed)
        for key in _REQUIRED:
            if key not in wanted:
                raise self._refusal(f"{label} is missing '{key}'")
        declared = _find(self._model_config, side, wanted["name"])
        if declared is None:
            self._model_config.setdefault(side, []).append(wanted)
        else:
            self._check_agrees(label, wanted, declared)
            declared.update(wanted)

    def _check_keys(self, label: str, wanted: dict[str, Any], allowed: tuple[str, ...]) -> None:
        for key in wanted:
            if key not in allowed:
                raise self._refusal(f"{label} cannot set '{key}', only {', '.join(allowed)}")

    def _check_agrees(self, label: str, wanted: dict[str, Any], declared: dict[str, Any]) -> None:
        left_open: tuple[object, ...] = (None, [], "TYPE_INVALID")
        for key, value in wanted.items():
            if key == "allow_ragged_batch" and not declared.get(key):
                continue  # a config that does not mention it has False
            if declared.get(key) not in (value, *left_open):
                raise self._refusal(f"{label} has {key} {value}; the config has {declared[key]}")

    def _refusal(self, problem: str) -> ValueError:
        name = self._model_config.get("name", "")
        return ValueError(f"auto_complete_config of model '{name}': {problem}")
