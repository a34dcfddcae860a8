"""Which argument each of a config's inputs is, and which part of the result each output.

A tensor is found by its name, by the N of `ANYTHING__N`, or by its position in the config. As in
Triton, one name that fits neither of the first two rules puts them all in the config's order.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton_python_backend_utils as pb_utils
from pb_stub.backends import graph, ragged
from pb_stub.backends.settings import Config

Keys = tuple[object, ...]  # the way to a leaf, through tuples, lists and dicts

_PATH_STARTS = ("ARGS[", "KWARGS[", "RESULT[")


@dataclass(frozen=True)
class Places:
    """A model's arguments, or the leaves of its result."""

    side: str  # "input" or "output"
    labels: Sequence[str]  # one for each, as errors show it
    by_name: Mapping[str, int]
    has_order: bool = True  # a dict's is too easily changed to rely on

    def describe(self) -> str:
        return f"the model {'takes' if self.side == 'input' else 'returns'} {list(self.labels)}"


def entries(config: Config, side: str) -> dict[str, Config]:
    """By name: the declared tensors, and then those that the batchers add."""
    return {entry["name"]: entry for each, entry in graph.declared(config) if each == side}


def is_python_runtime(config: Config) -> bool:
    return bool(config["runtime"] == "model.py" or config["default_model_filename"].endswith(".py"))


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """A list of strings or of numbers is one leaf."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, (*keys, str(key)))
    elif isinstance(value, tuple) or (isinstance(value, list) and not _is_plain(value)):
        for index, item in enumerate(value):
            yield from leaves(item, (*keys, index))
    else:
        yield keys, value


def _is_plain(items: list[Any]) -> bool:
    return all(isinstance(item, str | bytes | int | float) for item in items)


def path(root: str, keys: Keys) -> str:
    return root + "".join(f"[{key}]" for key in keys)


def result_slots(found: Sequence[Keys]) -> Places:
    """A leaf of a dict goes by its key, and any leaf by its path, such as `RESULT[boxes][0]`."""
    paths = [path("RESULT", keys) for keys in found]
    labels = [
        keys[0] if len(keys) == 1 and isinstance(keys[0], str) else full
        for keys, full in zip(found, paths, strict=True)
    ]
    by_name = {name: index for names in (labels, paths) for index, name in enumerate(names)}
    has_order = not any(isinstance(key, str) for keys in found for key in keys)
    return Places("output", labels, by_name, has_order)


def assign(config: Config, slots: Places, *, may_mix: bool = True) -> dict[str, int]:
    """The slot of each tensor. With `may_mix`, some can go by name and others by number."""
    declared = list(dict.fromkeys(entry["name"] for entry in config[slots.side]))
    places = _by_own_names(declared, slots, may_mix)
    if places is None or (slots.has_order and is_python_runtime(config)):
        batch_inputs = ragged.batch_inputs(config) if slots.side == "input" else {}
        places = _in_order([*declared, *batch_inputs], slots)
    for name in entries(config, slots.side):
        if name not in places:
            own = slots.by_name.get(name, _number(name))
            if own is None and not slots.has_order:
                raise _unknown(name, slots)
            free = min(set(range(len(places) + 1)).difference(places.values()))
            places[name] = free if own is None else own
    _check(places, slots)
    return places


def _by_own_names(names: list[str], slots: Places, may_mix: bool) -> dict[str, int] | None:
    named = {name: slots.by_name[name] for name in names if name in slots.by_name}
    numbered = {name: number for name in names if (number := _number(name)) is not None}
    for places in (named, numbered, *([numbered | named] if may_mix else [])):
        if len(places) == len(names):
            return places
    for name in names:
        is_unknown = name not in named and name not in numbered
        if is_unknown and (name.startswith(_PATH_STARTS) or not slots.has_order):
            raise _unknown(name, slots)
    return None


def _in_order(names: list[str], slots: Places) -> dict[str, int]:
    for index, name in enumerate(names[: len(slots.labels)]):
        if slots.by_name.get(name, index) != index:
            pb_utils.Logger.log_warn(
                f"{slots.side} '{name}' is taken for '{slots.labels[index]}', because the"
                f" {slots.side}s go by their order in the config; {slots.describe()}"
            )
    return {name: index for index, name in enumerate(names)}


def _number(name: str) -> int | None:
    digits = name.partition("__")[2]
    return int(digits) if digits.isdecimal() else None


def _check(places: dict[str, int], slots: Places) -> None:
    taken: dict[int, str] = {}
    for name, index in places.items():
        if index >= len(slots.labels):
            raise pb_utils.TritonModelException(
                f"the config's {slots.side} '{name}' is number {index}, counting from 0,"
                f" but {slots.describe()}"
            )
        if taken.setdefault(index, name) != name and slots.side == "input":
            raise pb_utils.TritonModelException(
                f"the config's inputs '{taken[index]}' and '{name}' are both the model's"
                f" '{slots.labels[index]}'; {slots.describe()}"
            )


def _unknown(name: str, slots: Places) -> pb_utils.TritonModelException:
    return pb_utils.TritonModelException(
        f"the config declares the {slots.side} '{name}', but {slots.describe()}"
    )


def require(config: Config, places: Mapping[str, int], slots: Places, index: int) -> None:
    """Raise unless every request has the input for that slot."""
    optional = {entry["name"] for entry in config["input"] if entry.get("optional")}
    name = next((name for name, place in places.items() if place == index), None)
    if name is None or name in optional:
        fault = "does not declare" if name is None else "makes optional"
        raise pb_utils.TritonModelException(
            f"the model needs the input '{slots.labels[index]}', which the config {fault};"
            f" {slots.describe()}"
        )
