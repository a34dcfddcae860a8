"""Which versions of a model to serve, and the file to load for each.

There is always at least one version; where there is none, the error names the layout's fault.
"""

import os
from pathlib import Path

from pb_runtime.errors import Code, InferenceError

from .config import Config, invalid, is_ensemble
from .discovery import ModelSource, entries, subfolders, version_folders
from .model_files import file_name


def versions(source: ModelSource, config: Config) -> dict[int, Path]:
    """The folder of each version that `version_policy` selects, oldest first."""
    if source.added is not None and source.added.model is not None:
        return {1: source.directory}
    if source.script is not None:
        return {1: source.script.parent}
    present = version_folders(source.directory)
    if not present:
        if not is_ensemble(config):
            _refuse_file_outside_version(source, config, source.directory / "1")
            raise _no_version(source, config)
        # An ensemble's version folder is empty, and git does not keep empty folders.
        present = {1: source.directory / "1"}

    policy = config.get("version_policy", {})
    if "all" in policy:
        chosen = list(present)
    elif "specific" in policy:
        chosen = sorted(policy["specific"]["versions"])
    else:
        count = policy["latest"]["num_versions"] if "latest" in policy else 1
        chosen = list(present)[-count:] if count else []
    if not chosen:
        raise invalid(config, "version_policy selects no version; set num_versions or versions")
    for number in chosen:
        if number not in present:
            raise InferenceError(
                f"model '{source.name}': version_policy asks for version {number}, but "
                f"{source.directory} has only {', '.join(map(str, present))}",
                Code.NOT_FOUND,
            )
    return {number: present[number] for number in chosen}


def model_file(source: ModelSource, config: Config, version_dir: Path) -> Path:
    """The file that one version's backend loads."""
    name = file_name(config, version_dir)
    file = source.script or version_dir / name
    if os.path.exists(file):
        return file
    _refuse_file_outside_version(source, config, version_dir)
    held = ", ".join(entry.name for entry in entries(version_dir))
    if os.path.islink(file):
        detail = "it is a link to nothing"
    elif held:
        detail = f"its folder holds {held}. Rename the model's file, or set default_model_filename"
    else:
        detail = "its folder is empty"
    raise InferenceError(f"model '{source.name}': {file} does not exist; {detail}", Code.NOT_FOUND)


def _refuse_file_outside_version(source: ModelSource, config: Config, version_dir: Path) -> None:
    name = file_name(config, source.directory)
    if os.path.exists(source.directory / name):
        raise InferenceError(
            f"model '{source.name}': {source.directory / name} is outside a version folder; "
            f"move it to {version_dir / name}",
            Code.NOT_FOUND,
        )


def _no_version(source: ModelSource, config: Config) -> InferenceError:
    first = source.directory / "1"
    problem = f"{source.directory} has no version folder; create {first / file_name(config, first)}"
    for folder in subfolders(source.directory):
        if os.path.exists(folder / file_name(config, folder)):
            problem = (
                f"{folder} is not a version folder, whose name is a whole number "
                f"with no leading zero; rename it to {first}"
            )
    return InferenceError(f"model '{source.name}': {problem}", Code.NOT_FOUND)
