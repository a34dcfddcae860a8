"""Which steps of an ensemble a request needs, and where each tensor goes.

The exit, which answers the caller, is a last step with the requested outputs as its inputs.
A tensor's *streams* are the decoupled steps that it descends from.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pb_runtime.repository import Config


@dataclass(frozen=True)
class Step:
    model_name: str
    model_version: int
    inputs: dict[str, str]  # the model's name for each -> the ensemble's
    outputs: dict[str, str]


@dataclass(frozen=True)
class PlannedStep(Step):
    is_decoupled: bool
    streamed: frozenset[str]  # the inputs that have a stream, by the model's names
    # The inputs that serve several runs, because another has all of their streams and more.
    reused: frozenset[str]
    # Of the parameters on a result's way, those of the step with the highest rank reach the caller.
    rank: tuple[int, int]


@dataclass(frozen=True)
class EnsemblePlan:
    steps: list[PlannedStep]  # each after those that it reads from, and so the exit last
    readers: dict[str, list[tuple[int, str]]]  # tensor -> each step, and its name for it
    inputs: dict[str, str]  # the ensemble's own, as a step's `outputs`


def steps_of(config: Config) -> list[Step]:
    return [
        Step(step["model_name"], step["model_version"], step["input_map"], step["output_map"])
        for step in config["ensemble_scheduling"]["step"]
    ]


def make_plan(steps: list[Step], decoupled: Sequence[bool], outputs: Sequence[str]) -> EnsemblePlan:
    exit_step = Step("", -1, {name: name for name in outputs}, {})
    producers = {name: n for n, step in enumerate(steps) for name in step.outputs.values()}
    steps, decoupled = [*steps, exit_step], [*decoupled, False]

    planned: list[PlannedStep] = []
    readers: dict[str, list[tuple[int, str]]] = {}
    streams: dict[str, frozenset[int]] = {}
    for index, number in enumerate(_in_order(steps, producers)):
        step = steps[number]
        of_input = {own: streams.get(name, frozenset()) for own, name in step.inputs.items()}
        of_outputs = frozenset({index} if decoupled[number] else ()).union(*of_input.values())
        streams |= dict.fromkeys(step.outputs.values(), of_outputs)
        for own, name in step.inputs.items():
            readers.setdefault(name, []).append((index, own))
        streamed = [own for own, its in of_input.items() if its]
        reused = [own for own, its in of_input.items() if any(its < o for o in of_input.values())]
        planned.append(
            PlannedStep(
                **vars(step),
                is_decoupled=decoupled[number],
                streamed=frozenset(streamed),
                reused=frozenset(reused),
                rank=(len(of_outputs), index),
            )
        )
    return EnsemblePlan(planned, readers, {name: name for name in readers if name not in producers})


def _in_order(steps: list[Step], producers: dict[str, int]) -> list[int]:
    """The last step and those that it needs: sources first, and otherwise as in the config."""
    sources = [{producers[n] for n in step.inputs.values() if n in producers} for step in steps]
    needed = {len(steps) - 1}
    while more := set().union(*(sources[number] for number in needed)) - needed:
        needed |= more
    order: list[int] = []
    while needed:
        order.append(min(number for number in needed if needed.isdisjoint(sources[number])))
        needed.remove(order[-1])
    return order
