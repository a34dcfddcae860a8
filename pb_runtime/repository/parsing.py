"""From the text of a config.pbtxt, or from JSON, to a config dict.

An error names the place and the cause in the user's terms, never in protobuf's.
"""

import difflib
import re
from collections.abc import Iterator

from pb_runtime.errors import Code, InferenceError
from pb_runtime.log import log

from . import loose_json
from .config import Config
from .repeated_keys import repeated_keys
from .schema import config_to_proto, new_message, proto_to_config
from .text import line_at, tidy, undecoded_line

PLACEHOLDER = re.compile(r"\$\{[^}\n]*\}")

_STRING_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*""")

# What to look for, outside strings and comments, once a file has failed to parse.
_KNOWN_CAUSES = (
    (PLACEHOLDER, "unfilled placeholder {}; this file is a template, so put a value in its place"),
    (re.compile("[\u2018\u2019\u201c\u201d]"), "typographic quote {}; use a straight one"),
    (re.compile(r"//|/\*"), "{} does not start a comment here; use #"),
    (re.compile(r"\A\s*(\{)"), "{} suggests JSON, but a config.pbtxt is in protobuf text format"),
    (re.compile(r"[^\s -~]"), "unexpected character {!a}; retype this line"),
)
_UNKNOWN_FIELD = re.compile(r'Message type "(?P<type>[\w.]+)" has no field named "(?P<name>.*?)"')
_UNKNOWN_VALUES = (
    re.compile(r'Enum type "(?P<type>[\w.]+)" has no value named (?P<name>.*)\.'),
    re.compile(r"Invalid enum value (?P<name>.*) for enum type (?P<type>[\w.]*\w)"),
)


def parse_config(text: str, origin: str) -> Config:
    """Parse protobuf text. `origin` names the file in errors."""
    from google.protobuf import text_format

    text = _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else found[0], tidy(text))
    if line := undecoded_line(text):
        raise _error(f"{origin}:{line}", "this line is not UTF-8 text; save the file as UTF-8")
    try:
        config = proto_to_config(text_format.Parse(text, new_message()))
    except text_format.ParseError as error:
        line, problem = _diagnose(text, error.GetLine(), str(error))
        raise _error(f"{origin}:{line}" if line else origin, problem) from None
    for place, key in repeated_keys(text):
        log.warning('%s: %s has the key "%s" twice, and only the last counts', origin, place, key)
    return config


def parse_json_config(text: str, origin: str) -> Config:
    """Parse the JSON form, in which Triton's load API takes a config."""
    try:
        fields = loose_json.loads(text.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise _error(origin, f"not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise _error(origin, f"expected a JSON object, got {type(fields).__name__}")
    return conform(loose_json.respell(fields, new_message().DESCRIPTOR), origin)


def conform(fields: Config, origin: str) -> Config:
    """Check a partly filled dict against the schema, and return it with defaults present."""
    from google.protobuf import json_format

    try:
        return proto_to_config(config_to_proto(fields))
    except (json_format.Error, TypeError, ValueError) as error:
        raise _error(origin, _unknown_name(str(error)) or str(error)) from None


def _error(place: str, problem: str) -> InferenceError:
    return InferenceError(f"{place}: {problem}", Code.INVALID_ARG)


def _diagnose(text: str, line: int | None, complaint: str) -> tuple[int | None, str]:
    """The line and the cause behind a complaint of protobuf's parser."""
    code = _STRING_OR_COMMENT.sub("", text)
    for pattern, problem in _KNOWN_CAUSES:
        for found in pattern.finditer(code):
            if line_at(code, found.end()) == line:
                return line, problem.format(found[0].strip())
    unknown = _unknown_name(complaint)
    # A quote left open hides brackets, so they cannot be counted.
    if not re.search("[\"']", code) and (unbalanced := _unbalanced(code)):
        if unknown is None:
            return unbalanced
        unknown += f" (also, on line {unbalanced[0]}, {unbalanced[1]})"
    return line, unknown or re.sub(r"^\d+(:\d+)? : ", "", complaint)


def _brackets(code: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(code.split("\n"), 1):
        for bracket in re.findall(r"[][{}]", line):
            yield number, bracket


def _unbalanced(code: str) -> tuple[int, str] | None:
    still_open: list[tuple[int, str]] = []
    for line, bracket in _brackets(code):
        if bracket in "[{":
            still_open.append((line, bracket))
        elif not still_open:
            return line, f'"{bracket}" closes nothing'
        else:
            opened_at, opener = still_open.pop()
            if opener + bracket not in ("[]", "{}"):
                return line, f'"{bracket}" does not match the "{opener}" of line {opened_at}'
    if still_open:
        return still_open[-1][0], f'"{still_open[-1][1]}" is never closed'
    return None


def _unknown_name(complaint: str) -> str | None:
    """Reword a complaint about a field or an enum value, adding the nearest valid one."""
    pool = new_message().DESCRIPTOR.file.pool
    if found := _UNKNOWN_FIELD.search(complaint):
        fields = list(pool.FindMessageTypeByName(found["type"]).fields_by_name)
        return f'unknown field "{found["name"]}"; {_suggest(found["name"].lower(), fields)}'
    for pattern in _UNKNOWN_VALUES:
        if found := pattern.search(complaint):
            values = [value.name for value in pool.FindEnumTypeByName(found["type"]).values]
            values = [value for value in values if value != "TYPE_INVALID"]
            name = found["name"].strip("\"'")
            if name in values:
                return f"write {name} without quotes"
            return f'unknown value "{name}"; {_suggest(_respell(name, values), values)}'
    return None


def _respell(name: str, values: list[str]) -> str:
    """An enum value as the schema spells it, given NumPy's or the inference protocol's name."""
    name = name.upper().replace("FLOAT", "FP").replace("BYTES", "STRING")
    return next((value for value in values if value.endswith(f"_{name}")), name)


def _suggest(name: str, valid: list[str]) -> str:
    if nearest := difflib.get_close_matches(name, valid, n=1):
        return f'did you mean "{nearest[0]}"?'
    return f"expected one of {', '.join(valid)}" if valid else "nothing belongs in this block"
