"""Whether every array of a Treelite checkpoint lies within its file, before Treelite reads it.

Treelite sets aside room for whatever length it finds, so a damaged one can crash it or fill the
memory. This follows version 4 of the format, and leaves any other to Treelite.
"""

from __future__ import annotations

_VERSION = 4
_FLOAT_BYTES = {2: 4, 3: 8}  # by Treelite's code for the type


class _CheckpointReader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0
        self.part = "its header"

    def skip(self, size: int) -> None:
        self._at += size
        if self._at > len(self._data):
            raise ValueError(f"it is cut short or damaged: {self.part} runs past its end")

    def number(self, size: int) -> int:
        self.skip(size)
        return int.from_bytes(self._data[self._at - size : self._at], "little")

    def skip_array(self, item_size: int) -> int:
        """Returns its length."""
        self.skip((length := self.number(8)) * item_size)
        return length

    def skip_extensions(self) -> None:
        """The named fields that a later release may add."""
        for _ in range(self.number(4)):
            self.skip_array(1)
            self.skip_array(self.number(8))


def check(data: bytes) -> None:
    """Raise a ValueError that names the damaged part."""
    reader = _CheckpointReader(data)
    if reader.number(4) != _VERSION:
        return
    reader.skip(8)  # the rest of the version
    threshold, leaf = (_FLOAT_BYTES.get(reader.number(1)) for _ in range(2))
    if threshold is None or leaf is None:
        raise ValueError("its header is damaged: it names a type that Treelite lacks")
    trees = reader.number(8)
    reader.skip(10)  # num_feature, task_type, average_tree_output and num_target
    for size in (4, 4, 4, 4, 1):  # num_class, leaf_vector_shape, target_id, class_id, postprocessor
        reader.skip_array(size)
    reader.skip(8)  # sigmoid_alpha and ratio_c
    for size in (8, 1):  # base_scores and attributes
        reader.skip_array(size)
    reader.skip_extensions()
    for index in range(trees):
        reader.part = f"tree {index}"
        _check_tree(reader, threshold, leaf)


def _check_tree(reader: _CheckpointReader, threshold: int, leaf: int) -> None:
    nodes = reader.number(4)
    reader.skip(1)  # has_categorical_split
    for size in (1, 4, 4, 4, 1, leaf, threshold, 1, 1):  # node_type to category_list_right_child
        if reader.skip_array(size) != nodes:
            raise ValueError(f"{reader.part} is damaged: its arrays differ in length")
    for size in (leaf, 8, 8, 4, 8, 8):  # leaf_vector and category_list, each with its bounds
        reader.skip_array(size)
    for size in (8, 1) * 3:  # data_count, sum_hess and gain, each with its marks of presence
        reader.skip_array(size)
    reader.skip_extensions()  # of the tree
    reader.skip_extensions()  # of its nodes
