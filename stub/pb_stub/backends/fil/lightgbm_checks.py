"""Whether a LightGBM text file is whole, before Treelite reads it.

Treelite counts neither trees nor values. Given a file that has lost some, it answers wrongly,
crashes, or never finishes loading.
"""

from __future__ import annotations

import re
from typing import Any

_TREE = re.compile(rb"^Tree=", re.MULTILINE)
_OF_EACH_SPLIT = ("split_feature", "threshold", "decision_type", "left_child", "right_child")
_CATEGORICAL = 1

Lines = dict[str, list[bytes]]  # the values of each, by its key


def check(source: bytes) -> None:
    """Raise a ValueError that names the damaged part."""
    body, end, _ = source.partition(b"\nend of trees")
    if not end:
        raise ValueError("it is cut short: the line 'end of trees' is missing")
    if (at := body.find(b"\0")) >= 0:
        raise ValueError(f"it is damaged: it holds a zero byte, at offset {at}")
    header, *trees = _TREE.split(body)
    # People delete this line when they edit a model, since LightGBM holds the trees to it.
    if (sizes := _lines(header).get("tree_sizes")) and len(sizes) != len(trees):
        raise ValueError(f"it is damaged: it has {len(trees)} trees, but lists {len(sizes)}")
    for index, tree in enumerate(trees):
        try:
            _check_tree(tree)
        except ValueError as error:
            raise ValueError(f"tree {index} is damaged: {error}") from None


def _lines(part: bytes) -> Lines:
    pairs = (line.partition(b"=") for line in part.split(b"\n"))
    return {key.decode(errors="replace"): values.split() for key, _, values in pairs}


def _check_tree(tree: bytes) -> None:
    lines = _lines(tree)
    [leaves], [category_sets] = (_values(lines, key, 1) for key in ("num_leaves", "num_cat"))
    _values(lines, "leaf_value", leaves)
    if leaves == 1:
        return
    _, thresholds, decisions, left, right = (
        _values(lines, key, leaves - 1) for key in _OF_EACH_SPLIT
    )
    # Leaf N is written as -N - 1. Every leaf, and every split but the first, has one parent.
    if sorted([*left, *right, 0]) != list(range(-leaves, leaves - 1)):
        raise ValueError("its left_child and right_child do not make a tree")
    if category_sets:
        edges = _values(lines, "cat_boundaries", category_sets + 1)
        if edges != sorted(edges) or edges[0]:
            raise ValueError("its cat_boundaries are out of order")
        _values(lines, "cat_threshold", edges[-1])
    for threshold, decision in zip(thresholds, decisions, strict=True):
        if decision & _CATEGORICAL and not 0 <= threshold < category_sets:
            raise ValueError("a split refers to categories that it lacks")


def _values(lines: Lines, key: str, count: int) -> list[Any]:
    if key not in lines:
        raise ValueError(f"its line '{key}' is missing")
    if len(lines[key]) != count:
        raise ValueError(f"its line '{key}' has {len(lines[key])} values, and needs {count}")
    kind = float if key in ("leaf_value", "threshold") else int
    try:
        return list(map(kind, lines[key]))
    except ValueError:
        raise ValueError(f"its line '{key}' holds something other than numbers") from None
