"""A graph's inputs and outputs, and how a config is completed from them and held to them.

A config may narrow a graph's variable size, or leave a fixed one open. Anything else that
differs is a contradiction, and fails the load by the tensor's name.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import triton_python_backend_utils as pb_utils
from pb_stub.backends import ragged
from pb_stub.backends.settings import Config, inner_dims, set_batching

DEFAULT_MAX_BATCH_SIZE = 4  # Triton's

_SIDES = ("input", "output")


@dataclass(frozen=True)
class Terminal:
    """An input or an output of a graph."""

    type_name: str  # in the library's own words
    data_type: str | None  # in a config's, or None if it cannot be served
    shape: list[int]  # -1 for any size; empty for a scalar, and where the rank is unknown


@dataclass(frozen=True)
class Graph:
    required: dict[str, Terminal]
    inputs: dict[str, Terminal]  # the required ones, and those that a request may leave out
    outputs: dict[str, Terminal]


def complete(config: Config, graph: Graph, batch_size: int = DEFAULT_MAX_BATCH_SIZE) -> None:
    """Fill in what the config leaves out: a whole side, or a declared tensor's type or dims."""
    set_batching(config, batch_size if _can_batch(config, graph) else 0)

    implicit = {(side, entry["name"]) for side, entry in _of_sequences(config)}
    implicit |= {("input", name) for name in _targets(config, "batch_input")}
    scattered = _targets(config, "batch_output")
    servable = {name: port for name, port in graph.outputs.items() if port.data_type}
    for side, ports, wanted in (
        ("input", graph.inputs, graph.required),
        ("output", graph.outputs, servable or graph.outputs),
    ):
        config[side] = config[side] or [
            {"name": name, "data_type": "TYPE_INVALID", "dims": []}
            for name in wanted
            if (side, name) not in implicit
        ]
        for entry in config[side]:
            if side == "output" and entry["name"] in scattered and not entry["dims"]:
                raise pb_utils.TritonModelException(
                    f"output '{entry['name']}' is a batch_output, so the graph does not give the"
                    " shape of one request's part; declare its dims in the config"
                )
            _fill(entry, _find(side, entry["name"], ports), config["max_batch_size"] > 0)


def _targets(config: Config, field: str) -> set[str]:
    """The config may be one that the host has yet to check."""
    return {name for entry in config[field] for name in entry["target_name"]}


def _can_batch(config: Config, graph: Graph) -> bool:
    ports = graph.required | {name: p for name, p in graph.outputs.items() if p.data_type}
    # Dims that spell out the graph's whole shape leave no room for a batch.
    spelled_out = any(
        entry["dims"] and len(inner_dims(entry)) == len(ports[entry["name"]].shape)
        for entry in (*config["input"], *config["output"])
        if entry["name"] in ports
    )
    return not spelled_out and all(port.shape[:1] == [-1] for port in ports.values())


def _fill(entry: Config, port: Terminal, batched: bool) -> None:
    if entry["data_type"] == "TYPE_INVALID":
        entry["data_type"] = port.data_type
    if not entry["dims"] and entry.get("allow_ragged_batch"):
        entry["dims"] = [-1]
    elif not entry["dims"]:
        dims = port.shape[1:] if batched else port.shape
        entry["dims"] = dims or [1]
        if batched and not dims:
            entry["reshape"] = {"shape": []}


def check(config: Config, graph: Graph) -> None:
    """Raise unless every request that the config admits is one that the graph can take."""
    if pb_utils.using_decoupled_model_transaction_policy(config):
        raise pb_utils.TritonModelException(
            "this model answers each request once, so it cannot be decoupled"
        )
    tensors = declared(config)
    for side, entry in tensors:
        port = _find(side, entry["name"], graph.inputs if side == "input" else graph.outputs)
        if problem := _contradiction(config, side, entry, port):
            raise pb_utils.TritonModelException(f"{side} '{entry['name']}' {problem}")
    fed = {entry["name"]: entry for side, entry in tensors if side == "input"}
    for name in graph.required:
        if name not in fed or fed[name].get("optional"):
            fault = "makes optional" if name in fed else "does not declare"
            raise pb_utils.TritonModelException(
                f"the graph needs the input '{name}', which the config {fault}"
            )


def scalar_inputs(config: Config, graph: Graph) -> set[str]:
    """A config has no scalars, so one element stands for one where the graph gives no shape."""
    one_element = [] if config["max_batch_size"] else [1]
    names = {
        entry["name"]
        for side, entry in declared(config)
        if side == "input"
        and not graph.inputs[entry["name"]].shape
        and not entry.get("allow_ragged_batch")
        and "kind" not in entry
        and inner_dims(entry) == one_element
    }
    # The graph would take a batch of them, and broadcast one request's value over another's.
    if names and config["max_batch_size"] > 1:
        raise pb_utils.TritonModelException(
            f"input '{min(names)}' has no dimensions in the graph, so it cannot be batched;"
            " set max_batch_size to 0, or export the graph with a variable first dimension"
        )
    return names


def declared(config: Config) -> list[tuple[str, Config]]:
    """Every tensor that the graph is given or asked for. Only a batch input has a `kind`."""
    return [
        *((side, entry) for side in _SIDES for entry in config[side]),
        *_of_sequences(config),
        *(
            ("input", entry | {"name": name})
            for entry in config["batch_input"]
            for name in entry["target_name"]
        ),
    ]


def _find(side: str, name: str, ports: dict[str, Terminal]) -> Terminal:
    if name not in ports:
        raise pb_utils.TritonModelException(
            f"the config declares the {side} '{name}', but the graph has only {list(ports)}"
        )
    if ports[name].data_type is None:
        raise pb_utils.TritonModelException(
            f"{side} '{name}' is a {ports[name].type_name}, which this backend cannot serve"
        )
    return ports[name]


def _contradiction(config: Config, side: str, entry: Config, port: Terminal) -> str | None:
    if entry["data_type"] != port.data_type:
        return f"is {entry['data_type']} in the config, but {port.data_type} in the graph"
    if not port.shape or (side == "output" and entry["name"] in ragged.batch_outputs(config)):
        return None
    if entry.get("allow_ragged_batch") and port.shape != [-1]:
        return (
            "has allow_ragged_batch, so it reaches the graph flat, with the shape [-1];"
            f" the graph takes {port.shape}"
        )
    if "kind" in entry:
        rank = 2 if entry["kind"] == "BATCH_ITEM_SHAPE" else 1
        if len(port.shape) != rank:
            return f"is a {entry['kind']}, of rank {rank}, but the graph takes {port.shape}"
    if entry.get("allow_ragged_batch") or "kind" in entry:
        return None
    return _shape_contradiction(entry, port, config["max_batch_size"])


def _shape_contradiction(entry: Config, port: Terminal, max_batch_size: int) -> str | None:
    if max_batch_size and port.shape[0] != -1 and (port.shape[0], max_batch_size) != (1, 1):
        return (
            f"has the shape {port.shape} in the graph, whose fixed first dimension cannot be a"
            " batch; set max_batch_size to 0, or export the graph with a variable first dimension"
        )
    shape = [-1, *inner_dims(entry)] if max_batch_size else inner_dims(entry)
    if len(shape) == len(port.shape) and all(
        -1 in sizes or sizes[0] == sizes[1] for sizes in zip(shape, port.shape, strict=True)
    ):
        return None
    note = " (max_batch_size adds the first dimension)" if max_batch_size else ""
    return f"has the shape {shape} in the config{note}, but {port.shape} in the graph"


def _of_sequences(config: Config) -> Iterator[tuple[str, Config]]:
    """The tensors that the sequence batcher gives and takes, as if the config declared them."""
    sequences = config.get("sequence_batching", {})
    flags = {"int32": "TYPE_INT32", "fp32": "TYPE_FP32", "bool": "TYPE_BOOL"}
    for entry in sequences.get("control_input", ()):
        for control in entry["control"]:
            types = (name for prefix, name in flags.items() if control[f"{prefix}_false_true"])
            data_type = next(types, control["data_type"])
            yield "input", {"name": entry["name"], "data_type": data_type, "dims": [1]}
    for state in sequences.get("state", ()):
        for side in _SIDES:
            yield side, state | {"name": state[f"{side}_name"]}
