"""Which Python file runs a model.

A `python` model brings its own. Any other backend is one `NAME/model.py` that all its models
share: in the runtime's backend directory, or else among the built-in ones.
"""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from pb_runtime import repository
from pb_runtime.errors import Code, InferenceError
from pb_runtime.repository import Config, ModelSource
from pb_runtime.repository.config import parameter
from pb_runtime.repository.discovery import SCRIPT_FILE, subfolders
from pb_runtime.repository.model_files import file_name


@dataclass(frozen=True)
class ModelProgram:
    file: Path
    import_path: tuple[Path, ...]  # the folders whose modules it may import
    config: Config  # as the program sees it
    reads_gpu_inputs: bool = False  # so they need no copy to the CPU, unless its config asks


def _reads_gpu_inputs(config: Config) -> bool:
    if config["backend"] == "onnxruntime":  # an environment of its own may have no CuPy
        return not any(parameter(config, key) for key in ("EXECUTION_ENV_PATH", "PB_REQUIREMENTS"))
    return bool(config["backend"] == "pytorch")


def find_program(
    source: ModelSource, config: Config, version_dir: Path, backend_directory: Path | None
) -> ModelProgram:
    name = config["backend"]
    if name == "python":
        file = repository.model_file(source, config, version_dir)
        is_object = source.added is not None and source.added.model is not None
        return ModelProgram(file, () if is_object else (version_dir, source.directory), config)

    # A name is looked up, never joined to a path: a load request can supply the config.
    ours, theirs = _backends_in(_built_in_directory()), _backends_in(backend_directory)
    if name in theirs:
        config = config | {"runtime": config["runtime"] or SCRIPT_FILE}
        return ModelProgram(theirs[name], (theirs[name].parent,), config)
    if name in ours:
        repository.model_file(source, config, version_dir)  # says what is wrong with the layout
        config = _with_file(config, version_dir)
        return ModelProgram(ours[name], (), config, reads_gpu_inputs=_reads_gpu_inputs(config))
    raise InferenceError(
        f"there is no backend '{name}'; this runtime has"
        f" {', '.join(sorted({'python', *ours, *theirs}))}. {_how_to_add(name, backend_directory)}",
        Code.UNSUPPORTED,
    )


def _with_file(config: Config, version_dir: Path) -> Config:
    """A built-in backend is told which file to load, since versions can differ in that."""
    name = file_name(config, version_dir)
    config = config | {"default_model_filename": name}
    if config["backend"] == "pytorch" and not config["platform"]:
        config["platform"] = "torch_aoti" if name.endswith(".pt2") else "pytorch_libtorch"
    return config


def _backends_in(directory: Path | None) -> dict[str, Path]:
    files = [folder / SCRIPT_FILE for folder in subfolders(directory)] if directory else []
    return {file.parent.name: file for file in files if os.path.isfile(file)}


def _built_in_directory() -> Path:
    spec = importlib.util.find_spec("pb_stub")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).with_name("backends")


def _how_to_add(name: str, directory: Path | None) -> str:
    if directory is None:
        return (
            f"For a Python-based backend, pass the folder that holds {name}/{SCRIPT_FILE} as"
            " backend_directory to Runtime, or as --backend-directory on the command line"
        )
    if not os.path.isdir(directory):
        return f"The backend directory {directory} is not a folder"
    return f"The backend directory {directory} has no {name}/{SCRIPT_FILE}"
