"""What Treelite takes on trust: that every index in a model points at something.

A damaged file can load, and then answer wrongly, loop for ever or crash at some request.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Fields = Callable[[str], NDArray[Any]]

_LEAF, _NUMERICAL, _CATEGORICAL = 0, 1, 2  # Treelite's node types
_FIRST_OPERATOR, _LAST_OPERATOR = 1, 5
_ALL = -1  # a tree's target or class, if its leaves are vectors
_LISTS = ("leaf_vector", "category_list")
_OF_EACH_NODE = (
    "node_type", "cright", "split_index", "default_left", "leaf_value", "threshold", "cmp",
    "category_list_right_child",
    *(f"{name}_{edge}" for name in _LISTS for edge in ("begin", "end")),
)  # fmt: skip


def check(model: Any) -> None:
    """Raise a ValueError that names the damaged part."""
    if not _header_is_sound(model.get_header_accessor().get_field, model.num_tree):
        raise ValueError("its header is damaged: it refers to targets or classes that it lacks")
    for index in range(model.num_tree):
        if not _tree_is_sound(model.get_tree_accessor(index).get_field, model.num_feature):
            raise ValueError(f"tree {index} is damaged: it refers to nodes or values that it lacks")


def _header_is_sound(field: Fields, trees: int) -> bool:
    classes, target_ids, class_ids = field("num_class"), field("target_id"), field("class_id")
    return bool(
        0 < len(classes) == field("num_target")[0]
        and classes.min() > 0
        and len(field("base_scores")) == len(classes) * int(classes.max())
        and len(target_ids) == len(class_ids) == trees
        and _within(target_ids, _ALL, len(classes) - 1)
        and _within(class_ids, _ALL, classes.max() - 1)
    )


def _tree_is_sound(field: Fields, features: int) -> bool:
    left = field("cleft")
    if not len(left):  # Treelite cannot even give the other fields of such a tree
        return False
    nodes = {name: field(name) for name in _OF_EACH_NODE}
    if any(len(values) != len(left) for values in nodes.values()):
        return False
    is_split = nodes["node_type"] != _LEAF
    children = np.concatenate([left[is_split], nodes["cright"][is_split]])
    return (
        _within(nodes["node_type"], _LEAF, _CATEGORICAL)
        # No node has two parents and the root has none, so every walk ends.
        and _within(children, 1, len(left) - 1)
        and len(np.unique(children)) == len(children)
        and _within(left[~is_split], -1, -1)
        and _within(nodes["split_index"][is_split], 0, features - 1)
        and _within(nodes["cmp"][nodes["node_type"] == _NUMERICAL], _FIRST_OPERATOR, _LAST_OPERATOR)
        and all(_within(nodes[f"{name}_end"], 0, len(field(name))) for name in _LISTS)
        and all(_within(nodes[f"{name}_begin"], 0, nodes[f"{name}_end"]) for name in _LISTS)
    )


def _within(values: NDArray[Any], lowest: int, highest: Any) -> bool:
    return bool(((values >= lowest) & (values <= highest)).all())
