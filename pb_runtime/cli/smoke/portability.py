"""What works here and would not on Triton, as far as a model's files show it. No code is run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pb_runtime import repository
from pb_runtime.repository import Config, ModelSource
from pb_runtime.repository.discovery import entries, version_folders
from pb_runtime.repository.text import encoding_of

_UTILS = "triton_python_backend_utils"
_ONLY_HERE = ("batched", "empty")
# Triton adds these to the module only after it has imported the model.
_LATE = {
    *("Tensor", "InferenceRequest", "InferenceResponse", "TritonError", "TritonModelException"),
    *("Logger", "MetricFamily", "PreferredMemory", "get_model_dir"),
    *("load_model", "unload_model", "is_model_ready"),
}


def obstacles(source: ModelSource, config: Config) -> list[str]:
    found = [*_in_layout(source), *_in_config(config)]
    if config["backend"] == "python":
        for folder in repository.versions(source, config).values():
            main = repository.model_file(source, config, folder)
            siblings = [] if source.script else [f for f in entries(folder) if f.suffix == ".py"]
            for file in dict.fromkeys([main, *siblings]):
                if file == main or not file.name.startswith("test_"):
                    found += _in_file(file, source.directory, file == main)
    return list(dict.fromkeys(found))


def _in_layout(source: ModelSource) -> Iterator[str]:
    if source.script is not None and source.script.parent == source.directory:
        yield f"a lone file is not loaded; move it to {source.name}/1/model.py"
    elif not version_folders(source.directory):
        yield "an ensemble needs a version folder too; create an empty folder named 1"
    if source.config_file is not None and encoding_of(source.config_file.read_bytes()) != "utf-8":
        yield "config.pbtxt is refused for its encoding; save it as UTF-8 without a BOM"


def _in_config(config: Config) -> Iterator[str]:
    for side in ("input", "output"):
        if not config[side]:
            yield f"{side}s must be declared, in config.pbtxt or by auto_complete_config"
    for key in config["parameters"]:
        if key == "PB_REQUIREMENTS":
            yield f"{key} installs nothing; put the packages in the image, or an EXECUTION_ENV_PATH"
        elif key.startswith("PB_"):
            yield f"the parameter {key} has no effect"
    if repository.parameter(config, "EXECUTION_ENV_PATH"):
        yield "EXECUTION_ENV_PATH must be a conda environment with the Python of Triton's stub"
    if config["backend"] == "python" and config.get("sequence_batching", {}).get("state"):
        yield "sequence_batching.state is not stored for a Python model"


def _in_file(file: Path, directory: Path, is_main: bool) -> list[str]:
    with suppress(OSError, SyntaxError, ValueError):  # a sibling that nothing imports
        tree = ast.parse(file.read_bytes())
        scan = _Scan()
        scan.visit(tree)
        name = file.relative_to(directory)
        found = [f"{name}:{line}: {problem}" for problem, line in scan.problems.items()]
        if is_main and not any(_names_the_class(node) for node in ast.walk(tree)):
            found.append(f"{name}: execute must be a method of a class TritonPythonModel")
        return found
    return []


def _names_the_class(node: ast.AST) -> bool:
    names = {getattr(node, field, None) for field in ("name", "asname", "id")}
    return bool(names & {"TritonPythonModel", "*"})


class _Scan(ast.NodeVisitor):
    def __init__(self) -> None:
        self.problems: dict[str, int] = {}  # each with its first line
        self._aliases: set[str] = set()
        self._function = ""  # none while the file is being imported
        self._annotations_run = True

    def visit_Import(self, node: ast.Import) -> None:
        self._aliases |= {each.asname or each.name for each in node.names if each.name == _UTILS}

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for each in node.names:
            if node.module == _UTILS:
                self._use(each.name, node.lineno)
            elif (node.module, each.name) == ("__future__", "annotations"):
                self._annotations_run = False

    def visit_If(self, node: ast.If) -> None:
        if not ast.unparse(node.test).endswith(("TYPE_CHECKING", "== '__main__'")):
            self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        if node.name == "sequence_expired":
            self.problems.setdefault("sequence_expired() is never called", node.lineno)
        for part in (*node.decorator_list, node.args):
            self.visit(part)
        self._annotation(node.returns)
        self._inside(node.name, *node.body)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self._inside("lambda", node.body)

    def visit_arg(self, node: ast.arg) -> None:
        self._annotation(node.annotation)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._annotation(node.annotation)
        if node.value is not None:
            self.visit(node.value)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if isinstance(node.value, ast.Name) and node.value.id in self._aliases:
            self._use(node.attr, node.lineno)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        if method == "as_numpy" and any(keyword.arg == "copy" for keyword in node.keywords):
            self.problems.setdefault("as_numpy() takes no `copy`", node.lineno)
        elif method == "triton_dtype":
            self.problems.setdefault("triton_dtype() raises", node.lineno)
        elif method in ("exec", "async_exec") and self._function == "initialize":
            self.problems.setdefault("a BLS call fails in initialize()", node.lineno)
        self.generic_visit(node)

    def _inside(self, function: str, *body: ast.AST) -> None:
        outer, self._function = self._function, function
        for node in body:
            self.visit(node)
        self._function = outer

    def _annotation(self, node: ast.expr | None) -> None:
        if node is not None and self._annotations_run:
            self.visit(node)

    def _use(self, name: str, line: int) -> None:
        if name in _ONLY_HERE:
            self.problems.setdefault(f"pb_utils.{name} does not exist", line)
        elif name in _LATE and not self._function:
            self.problems.setdefault(f"pb_utils.{name} does not exist yet during the import", line)
