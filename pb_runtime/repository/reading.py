"""A model's config as its author wrote it, plus the name and backend that its files imply.

Nothing else is filled in or checked yet, because `auto_complete_config` may still add to it.
"""

import os

from pb_runtime.errors import Code, InferenceError

from .config import DEFAULT_FILES, Config, empty_config, is_ensemble
from .discovery import CONFIG_FILE, ModelSource, entries, unreadable, version_folders
from .model_files import EXPORTED_FILE, TORCH_PLATFORM_FILES
from .parsing import PLACEHOLDER, parse_config, parse_json_config
from .text import decode

_PLATFORM_BACKENDS = {
    "onnxruntime_onnx": "onnxruntime",
    "tensorrt_plan": "tensorrt",
    "pytorch_libtorch": "pytorch",
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
}


def read_config(source: ModelSource, override: str | None = None) -> Config:
    """Read the model's config.pbtxt, or the JSON `override` that a load request gives instead."""
    if override is not None:
        origin = f"config override of model '{source.name}'"
        config = parse_json_config(override, origin)
    elif source.added is not None and source.added.config is not None:
        origin = f"config of model '{source.name}'"
        config = parse_json_config(source.added.config, origin)
    elif source.config_file is not None:
        origin = str(source.config_file)
        try:
            data = source.config_file.read_bytes()
        except OSError as error:
            raise unreadable(source.config_file, error) from None
        config = parse_config(decode(data, origin), origin)
    else:
        _refuse_misnamed_config(source)
        origin, config = str(source.directory), empty_config()

    # Elsewhere a quoted placeholder is a value: some models take it to mean "not set".
    for field in ("name", "backend", "platform", "default_model_filename"):
        if found := PLACEHOLDER.search(config[field]):
            raise InferenceError(
                f"{origin}: unfilled placeholder {found[0]} in {field}; "
                "this file is a template, so put a value in its place",
                Code.INVALID_ARG,
            )
    if config["name"] not in ("", source.name) and source.added is None:
        raise InferenceError(
            f'{origin}: name "{config["name"]}" differs from the name of the model\'s folder, '
            f'"{source.name}"; make them the same, or leave the name out',
            Code.INVALID_ARG,
        )
    config["name"] = source.name
    if is_ensemble(config):
        config["platform"] = config["platform"] or "ensemble"
    else:
        config["backend"] = config["backend"] or _implied_backend(source, config)
        if config["backend"] == "onnxruntime":
            config["platform"] = config["platform"] or "onnxruntime_onnx"
    return config


def unfilled_parameters(config: Config) -> dict[str, str]:
    """The `${placeholder}` left in each `parameters` entry that has one.

    Such a config loads, as in Triton, but it is the likely cause if the model then fails.
    """
    return {
        key: found[0]
        for key, entry in config["parameters"].items()
        if (found := PLACEHOLDER.search(entry["string_value"]))
    }


def _refuse_misnamed_config(source: ModelSource) -> None:
    """Serving without a config that its author meant to give would be a silent misread."""
    if source.script is not None and source.script.name != DEFAULT_FILES["python"]:
        return
    for entry in entries(source.directory):
        if entry.name != CONFIG_FILE and entry.name.lower() in (CONFIG_FILE, f"{CONFIG_FILE}.txt"):
            raise InferenceError(
                f"{entry} is not read under that name; rename it to {CONFIG_FILE}", Code.INVALID_ARG
            )
    for folder in version_folders(source.directory).values():
        if os.path.isfile(folder / CONFIG_FILE):
            raise InferenceError(
                f"{folder / CONFIG_FILE} is not read in a version folder; "
                f"move it to {source.directory / CONFIG_FILE}",
                Code.INVALID_ARG,
            )


def _implied_backend(source: ModelSource, config: Config) -> str:
    if config["platform"] in _PLATFORM_BACKENDS:
        return _PLATFORM_BACKENDS[config["platform"]]
    if source.script is not None:
        return "python"
    if named := config["default_model_filename"]:
        present = {"model" + os.path.splitext(named)[1]}
    else:
        folders = version_folders(source.directory).values()
        present = {entry.name for folder in folders for entry in entries(folder)}
    # Python comes first: a model.onnx beside a model.py is that script's data.
    for backend, file in DEFAULT_FILES.items():
        if file in present:
            return backend
    is_torch = EXPORTED_FILE in present or config["platform"] in TORCH_PLATFORM_FILES
    return "pytorch" if is_torch else "python"
