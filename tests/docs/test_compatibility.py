"""docs/compatibility.md is complete, and each of its claims names a test that exists."""

import inspect
import re
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

import triton_python_backend_utils as pb_utils

ROOT = Path(__file__).parents[2]
HOOKS = {
    "auto_complete_config", "initialize", "execute", "is_ready", "finalize", "sequence_expired",
    "after_fork",
}  # fmt: skip


def read_rows():
    """Each row's names, status and tests."""
    for line in (ROOT / "docs/compatibility.md").read_text(encoding="utf-8").splitlines():
        if line.startswith("| `"):
            names, status, _, tests = line.split("|")[1:-1]
            yield re.findall("`(.+?)`", names), status.strip(), re.findall("`(.+?)`", tests)


ROWS = list(read_rows())
LISTED = [name for names, _, _ in ROWS for name in names]


def api_members():
    for name in pb_utils.__all__:
        yield name
        if inspect.isclass(member := getattr(pb_utils, name)):
            yield from (f"{name}.{own}" for own in vars(member) if re.match("[^_]|__dlpack", own))


def config_fields(message, prefix=""):
    for field in message.fields:
        yield prefix + field.name, field.message_type is None
        if field.message_type is not None:
            yield from config_fields(field.message_type, f"{prefix}{field.name}.")


def test_every_api_member_is_listed():
    assert {*api_members(), *HOOKS} - set(LISTED) == set()


def test_every_config_field_is_listed_or_inside_one_that_is():
    leaves = [field for field, is_leaf in config_fields(ModelConfig.DESCRIPTOR) if is_leaf]
    assert [f for f in leaves if not any(f"{f}.".startswith(f"{n}.") for n in LISTED)] == []


def test_every_listed_name_exists_and_is_listed_once():
    known = {*api_members(), *HOOKS, *dict(config_fields(ModelConfig.DESCRIPTOR))}
    assert [name for name in LISTED if name not in known or LISTED.count(name) > 1] == []


def test_every_supported_row_names_tests_that_exist():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    existing = set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
    for names, status, tests in ROWS:
        assert status in ("same", "better", "differs", "unsupported"), names
        assert tests or status == "unsupported", names
        assert set(tests) - existing == set()
