"""The JSON of a config override, with the liberties that Triton's parser allows.

Those are trailing commas, single quotes, bare keys, line ends inside a string, enum values in
lower case, quoted booleans, and one item in place of a list. Clients write overrides by hand.
"""

import json
import re
from typing import Any

_TOKEN = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    r"""|(?P<unclosed>["'].*)"""  # taken whole, or each later quote would be scanned to the end
    r"|(?P<key>\b[A-Za-z_]\w*(?=\s*:))"
    r"|(?P<empty>[\[{]\s*,)"  # not a trailing comma, since no item comes before it
    r"|(?P<comma>,(?=\s*[\]}]))",
    re.DOTALL,
)
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_IN_DOUBLE_QUOTES = {"\\'": "'", '"': '\\"'}


def loads(text: str) -> Any:
    """Raises ValueError."""
    return json.loads(_TOKEN.sub(_standard, text), strict=False)


def _standard(token: re.Match[str]) -> str:
    text = token[0]
    if token["string"]:
        inside = _ESCAPE_OR_QUOTE.sub(lambda m: _IN_DOUBLE_QUOTES.get(m[0], m[0]), text[1:-1])
        return f'"{inside}"'
    return f'"{text}"' if token["key"] else " " if token["comma"] else text


def respell(fields: Any, descriptor: Any) -> Any:
    """A message's fields as protobuf's own parser wants them. Mistakes are left for it to name."""
    if not isinstance(fields, dict):
        return fields
    known = {name: field for field in descriptor.fields for name in (field.name, field.json_name)}
    return {
        name: _respell_field(value, known[name]) if name in known and value is not None else value
        for name, value in fields.items()
    }


def _respell_field(value: Any, field: Any) -> Any:
    if field.message_type is not None and field.message_type.GetOptions().map_entry:
        if not isinstance(value, dict):
            return value
        inner = field.message_type.fields_by_name["value"]
        return {key: _respell_item(item, inner) for key, item in value.items()}
    if _is_repeated(field):
        items = value if isinstance(value, list) else [value]
        return [_respell_item(item, field) for item in items]
    return _respell_item(value, field)


def _respell_item(value: Any, field: Any) -> Any:
    if field.message_type is not None:
        return respell(value, field.message_type)
    if isinstance(value, str):
        if field.enum_type is not None and value.upper() in field.enum_type.values_by_name:
            return value.upper()
        if field.type == field.TYPE_BOOL:
            return {"true": True, "false": False}.get(value, value)
    return value


def _is_repeated(field: Any) -> bool:
    """Protobuf 5 has only `label`, and protobuf 7 has only `is_repeated`."""
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)
