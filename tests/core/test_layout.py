"""What keeps the code readable: a short way for a request, and one meaning for each name."""

import ast
import graphlib
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from support import write_model

ROOT = Path(__file__).parents[2]
OURS = (f"{ROOT}/pb_runtime/", f"{ROOT}/stub/")
SOURCES = {file: ast.parse(file.read_text()) for root in OURS for file in Path(root).rglob("*.py")}

TRACED = """
import sys

requests_seen = []

def note(frame, event, argument):
    requests_seen[-1].add(frame.f_code.co_filename)

def execute(requests):
    x = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()
    requests_seen.append(set())
    sys.setprofile(note)
    if not x.size:
        x = np.array(sorted(min(requests_seen[10:-1], key=len)), object)
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
"""


def test_a_small_request_passes_through_at_most_28_files(tmp_path, open_runtime, monkeypatch):
    """Of many requests the shortest counts, since one may also meet a chore or a cold cache."""
    monkeypatch.delitem(sys.modules, "opentelemetry.trace", raising=False)  # it adds one
    runtime, traces = open_runtime(write_model(tmp_path, "echo", TRACED)), []
    for _ in range(50):
        traces.append(set())
        sys.setprofile(lambda frame, *_: traces[-1].add(frame.f_code.co_filename))
        try:
            runtime.infer("echo", {"X": np.zeros(16, np.float32)})
        finally:
            sys.setprofile(None)
    in_stub = [file.decode() for file in runtime.infer("echo", {"X": np.zeros(0)})["Y"]]
    files = {file for file in (*min(traces, key=len), *in_stub) if file.startswith(OURS)}
    assert 20 < len(files) <= 28


def test_no_two_classes_share_a_name():
    classes = [n for tree in SOURCES.values() for n in tree.body if isinstance(n, ast.ClassDef)]
    names = Counter(each.name for each in classes)
    assert [name for name, count in names.items() if count > 1] == ["TritonPythonModel"]


def test_the_hosts_modules_import_each_other_in_no_circle():
    """Imports that are only for types, or that lie inside a function, count too."""
    modules = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts): tree
        for file, tree in SOURCES.items()
        if file.is_relative_to(ROOT / "pb_runtime") and file.stem != "__init__"
    }
    graph = {
        name: modules.keys() & {
            target
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for target in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
        }
        for name, tree in modules.items()
    }  # fmt: skip
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)
