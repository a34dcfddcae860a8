"""The rules for ragged inputs, `batch_input` and `batch_output`.

They bind only the backends that join a batch for their model. Any other gets each request's own
tensors, so these fields mean nothing to it, whatever they hold.
"""

from .config import Config, invalid

JOINING_BACKENDS = ("onnxruntime", "pytorch")


def check_ragged(config: Config) -> None:
    if config["backend"] not in JOINING_BACKENDS:
        return
    for tensor in config["input"]:
        if tensor["allow_ragged_batch"] and tensor["optional"]:
            raise invalid(
                config, f"input '{tensor['name']}' has allow_ragged_batch, so cannot be optional"
            )
    _check_batch_inputs(config)
    _check_batch_outputs(config)


def _check_batch_inputs(config: Config) -> None:
    taken = {tensor["name"] for tensor in config["input"]}
    sequences = config.get("sequence_batching", {})
    taken |= {control["name"] for control in sequences.get("control_input", ())}
    taken |= {state["input_name"] for state in sequences.get("state", ())}
    for entry in config["batch_input"]:
        label, _ = _check_entry(config, "batch_input", entry)
        if entry["data_type"] not in ("TYPE_INT32", "TYPE_FP32"):
            raise invalid(
                config,
                f"{label} needs the data_type TYPE_INT32 or TYPE_FP32, got {entry['data_type']}",
            )
        for name in entry["target_name"]:
            if name in taken:
                raise invalid(
                    config, f"batch_input '{name}' has the name of another input; rename one"
                )
            taken.add(name)


def _check_batch_outputs(config: Config) -> None:
    outputs = {tensor["name"]: tensor for tensor in config["output"]}
    seen = set()
    for entry in config["batch_output"]:
        _, source = _check_entry(config, "batch_output", entry)
        for name in entry["target_name"]:
            label = f"batch_output '{name}'"
            if name not in outputs:
                raise invalid(config, f"{label} must be one of the outputs, {list(outputs)}")
            if name in seen:
                raise invalid(config, f"{label} is named more than once")
            seen.add(name)
            dims, source_dims = _inner_dims(outputs[name]), _inner_dims(source)
            if -1 in dims[len(source_dims) :]:
                raise invalid(
                    config,
                    f"{label} takes each -1 of its dims {dims} from the same axis of input"
                    f" '{source['name']}', which has only {source_dims}",
                )


def _check_entry(config: Config, field: str, entry: Config) -> tuple[str, Config]:
    """What both fields require. It gives the entry's name for errors, and its source."""
    if not entry["target_name"] or not all(entry["target_name"]):
        raise invalid(config, f"each {field} must specify 'target_name'")
    label = f"{field} '{entry['target_name'][0]}'"
    if not isinstance(entry["kind"], str):
        raise invalid(config, f"{label} has the unknown kind {entry['kind']}")
    inputs = {tensor["name"]: tensor for tensor in config["input"]}
    sources = entry["source_input"]
    if len(sources) != 1 or sources[0] not in inputs:
        raise invalid(
            config, f"{label} needs exactly one source_input out of {list(inputs)}, got {sources}"
        )
    return label, inputs[sources[0]]


def _inner_dims(tensor: Config) -> list[int]:
    dims: list[int] = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
    return dims
