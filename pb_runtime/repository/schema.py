"""Between a config dict and a `ModelConfig` message. The schema loads on first use."""

from collections.abc import Mapping, MutableSequence
from typing import Any

import numpy as np

from .config import Config
from .protos import config_messages


def new_message() -> Any:
    """An empty `ModelConfig` message."""
    return config_messages().ModelConfig()


def config_to_proto(config: Config) -> Any:
    """The config as a `ModelConfig` message."""
    from google.protobuf import json_format

    return json_format.ParseDict(config, new_message())


def proto_to_config(message: Any) -> Config:
    """A message as a dict. Stock protobuf JSON would turn 64-bit integers into strings."""
    config: Config = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if isinstance(value, Mapping):
            entry = field.message_type.fields_by_name["value"]
            config[field.name] = {str(key): _plain(entry, value[key]) for key in sorted(value)}
        elif isinstance(value, MutableSequence):
            config[field.name] = [_plain(field, item) for item in value]
        else:
            config[field.name] = _plain(field, value)
    return config


def _plain(field: Any, value: Any) -> Any:
    if field.message_type is not None:
        return proto_to_config(value)
    if field.enum_type is not None:
        # An enum may be written as any number; one without a name is left for the checks.
        known = field.enum_type.values_by_number.get(value)
        return value if known is None else known.name
    if field.type == field.TYPE_FLOAT:
        return float(str(np.float32(value)))  # 0.1, not 0.10000000149011612
    return value
