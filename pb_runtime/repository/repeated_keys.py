"""Keys that a config.pbtxt gives twice in one map. Protobuf keeps the last, and says nothing.

The text is parsed again with a twin of the schema, in which each map is a plain list of entries.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator, MutableSequence
from typing import Any

from .schema import new_message

_KEY = re.compile(r"""\bkey\s*:\s*["']([^"']*)""")


def repeated_keys(text: str) -> list[tuple[str, str]]:
    """Each such key of a text that parses, after the place of its map."""
    from google.protobuf import text_format

    keys = _KEY.findall(text)
    if len(set(keys)) == len(keys):  # most configs are spared the second parse
        return []
    return list(_search(text_format.Merge(text, _twin_class()()), ""))


def _search(message: Any, place: str) -> Iterator[tuple[str, str]]:
    for field, value in message.ListFields():
        if field.message_type is None:
            continue
        if not isinstance(value, MutableSequence):
            yield from _search(value, f"{place}{field.name}.")
        elif list(field.message_type.fields_by_name) == ["key", "value"]:
            counts = Counter(entry.key for entry in value)
            yield from ((place + field.name, key) for key, count in counts.items() if count > 1)
        else:
            for index, item in enumerate(value):
                yield from _search(item, f"{place}{field.name}[{index}].")


@functools.cache
def _twin_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    descriptor = new_message().DESCRIPTOR
    file = descriptor_pb2.FileDescriptorProto.FromString(descriptor.file.serialized_pb)
    types = list(file.message_type)
    while types:
        each = types.pop()
        each.options.map_entry = False
        types += each.nested_type
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(descriptor.full_name))
