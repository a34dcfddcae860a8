"""The rules for an ensemble that need no other model's config.

In a graph that passes, each tensor has one source and a use, and every step can run.
"""

from .config import Config, invalid


def check_ensemble(config: Config) -> None:
    if config["platform"] != "ensemble":
        raise invalid(config, 'ensemble_scheduling needs platform: "ensemble"')
    if config["instance_group"]:
        problem = "an ensemble has no instance_group; set it on the models of its steps"
        raise invalid(config, problem)
    steps = config.get("ensemble_scheduling", {}).get("step")
    if not steps:
        raise invalid(config, "an ensemble needs ensemble_scheduling with at least one step")
    for number, step in enumerate(steps, 1):
        for field in ("model_name", "input_map", "output_map"):
            if not step[field]:
                raise invalid(config, f"step {number} must specify '{field}'")
    labelled = {f"step {n} ('{step['model_name']}')": step for n, step in enumerate(steps, 1)}
    _check_wiring(config, labelled)
    _check_order(config, labelled)


def _check_wiring(config: Config, steps: dict[str, Config]) -> None:
    sources = {tensor["name"]: "the ensemble's input" for tensor in config["input"]}
    for label, step in steps.items():
        for tensor in step["output_map"].values():
            if tensor in sources:
                raise invalid(
                    config, f"tensor '{tensor}' comes from both {sources[tensor]} and {label}"
                )
            sources[tensor] = label

    uses = {tensor["name"]: "the ensemble's output" for tensor in config["output"]}
    for label, step in steps.items():
        uses.update(dict.fromkeys(step["input_map"].values(), label))
    for tensor, user in uses.items():
        if tensor not in sources:
            raise invalid(
                config,
                f"{user} needs tensor '{tensor}', which is neither an input nor a value in any "
                f"output_map; there are {', '.join(sources)}",
            )
    for tensor, source in sources.items():
        if tensor not in uses:
            raise invalid(config, f"tensor '{tensor}', from {source}, is never used")


def _check_order(config: Config, steps: dict[str, Config]) -> None:
    ready = {tensor["name"] for tensor in config["input"]}
    waiting = dict(steps)
    while waiting:
        runnable = [
            label for label, step in waiting.items() if ready.issuperset(step["input_map"].values())
        ]
        if not runnable:
            raise invalid(config, f"the steps form a cycle, so {', '.join(waiting)} can never run")
        for label in runnable:
            ready.update(waiting.pop(label)["output_map"].values())
