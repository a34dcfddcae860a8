"""Which models a path holds.

Discovery looks at names only and opens no file, so one bad model does not hide the others.
Symlinks are followed, and a model is named after the link, not its target.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.model_object import ModelObject

if TYPE_CHECKING:
    from .buckets.client import RemoteFolder

CONFIG_FILE = "config.pbtxt"
CONFIGS_FOLDER = "configs"
SCRIPT_FILE = "model.py"

_VERSION = re.compile(r"0|[1-9][0-9]*")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]*://")
_CLUTTER = ("__pycache__", "__MACOSX")


@dataclass(frozen=True)
class Added:
    """What `Runtime.add` was given, besides a name and a path."""

    config: str | None  # as JSON, in place of the model's own
    model: ModelObject | None  # in place of its files


@dataclass(frozen=True)
class ModelSource:
    """Where one model's files are."""

    name: str
    directory: Path  # the model's own folder, absolute
    config_file: Path | None
    script: Path | None  # set only where the model is one Python file, not a set of versions
    added: Added | None = None
    # Set for a model in a bucket. Its paths lead nowhere until it has been fetched.
    remote: RemoteFolder | None = None

    def at(self, directory: Path) -> ModelSource:
        """The same model, with its folder in another place."""
        config_file, script = (
            file and directory / file.relative_to(self.directory)
            for file in (self.config_file, self.script)
        )
        return replace(self, directory=directory, config_file=config_file, script=script)

    @property
    def place(self) -> str:
        """Its folder, as its user knows it."""
        return str(self.remote.url if self.remote else self.directory)


def absolute(path: str | os.PathLike[str]) -> Path:
    """A user's path, with `~` expanded and its links left as they are."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def is_url(location: str | os.PathLike[str]) -> bool:
    return isinstance(location, str) and _SCHEME.match(location) is not None


def check_config_name(name: str) -> str:
    """Raises ValueError for a name that cannot be the NAME of configs/NAME.pbtxt."""
    if not isinstance(name, str) or re.search(r"[\s/\0]|\.pbtxt$", name):
        raise ValueError(
            f"a model config name is the NAME of {CONFIGS_FOLDER}/NAME.pbtxt, with no space,"
            f" slash or suffix; got {name!r}"
        )
    return name


def discover(path: str | os.PathLike[str], config_name: str = "") -> dict[str, ModelSource]:
    """The models at `path`: a repository, one model's folder, or a lone .py file.

    A model that has configs/`config_name`.pbtxt gets that file in place of its config.pbtxt.
    """
    root = absolute(path)
    try:
        root.stat()
        sources = (
            _in_folder(root, config_name) if root.is_dir() else [_from_file(root, config_name)]
        )
    except (FileNotFoundError, NotADirectoryError):
        problem = "is a link to nothing" if os.path.islink(root) else "does not exist"
        raise InferenceError(f"{root} {problem}", Code.NOT_FOUND) from None
    except OSError as error:
        raise unreadable(root, error) from None
    return {source.name: source for source in sources}


def overlooked(root: Path, config_name: str) -> list[Path]:
    """Configs that lie in a version folder, where nothing else makes their folder a model."""
    return [
        version / CONFIG_FILE
        for folder in subfolders(root)
        for version in version_folders(folder).values()
        if _config_file(version, "") and not _is_model(folder, config_name)
    ]


def unreadable(path: Path, error: OSError) -> InferenceError:
    return InferenceError(f"cannot read {path}: {error.strerror}", Code.INVALID_ARG)


def entries(folder: Path) -> list[Path]:
    """What a folder holds, by name, without hidden files and tools' clutter."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        # One folder that cannot be listed, such as lost+found, must not hide its neighbours.
        return []
    return [folder / name for name in names if not is_clutter(name)]


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if os.path.isdir(entry)]


def is_version_name(name: str) -> bool:
    return _VERSION.fullmatch(name) is not None


def version_folders(folder: Path) -> dict[int, Path]:
    """A model's version folders, oldest first."""
    numbered = (entry for entry in subfolders(folder) if is_version_name(entry.name))
    return dict(sorted((int(entry.name), entry) for entry in numbered))


def _source(folder: Path, config_name: str, script: Path | None = None) -> ModelSource:
    return ModelSource(folder.name, folder, _config_file(folder, config_name), script)


def _config_file(folder: Path, config_name: str) -> Path | None:
    named = [folder / CONFIGS_FOLDER / f"{config_name}.pbtxt"] if config_name else []
    # A dangling link counts, so that it is reported instead of meaning "no config".
    return next(filter(os.path.lexists, [*named, folder / CONFIG_FILE]), None)


def _has_script(folder: Path) -> bool:
    return os.path.isfile(folder / SCRIPT_FILE)


def _has_versions(folder: Path) -> bool:
    """Whether a numbered folder holds a model file, unlike, say, logs/2024."""
    return any(
        entry.suffix == ".py" or entry.stem == "model"
        for version in version_folders(folder).values()
        for entry in entries(version)
    )


def _is_model(folder: Path, config_name: str) -> bool:
    return _config_file(folder, config_name) is not None or _has_versions(folder)


def _is_version(folder: Path, config_name: str) -> bool:
    return is_version_name(folder.name) and not _is_model(folder, config_name)


def _from_file(file: Path, config_name: str) -> ModelSource:
    folder = file.parent
    model = folder.parent if _is_version(folder, config_name) else folder
    if file.suffix != ".py":
        is_in_model = _is_model(model, config_name)
        hint = f"; to load the model that it belongs to, pass {model}" if is_in_model else ""
        raise InferenceError(
            f"{file} is not a repository, a model's folder or a .py file{hint}", Code.INVALID_ARG
        )
    if file.name != SCRIPT_FILE:
        return ModelSource(file.stem, folder, None, file)
    return _source(model, config_name, file)


def _in_folder(root: Path, config_name: str) -> list[ModelSource]:
    os.listdir(root)  # the path given must be readable, whereas `entries` forgives
    if _has_versions(root):
        return [_source(root, config_name)]
    if _is_version(root, config_name) and _is_model(root.parent, config_name):
        raise InferenceError(
            f"{root} is one level too deep: it is a version folder of model "
            f"'{root.parent.name}'; pass {root.parent}",
            Code.INVALID_ARG,
        )
    folders = subfolders(root)
    # These are models laid out wrongly, which `versions` explains.
    misplaced = [
        folder
        for folder in folders
        if _has_script(folder) or any(map(_has_script, _misnamed_versions(folder)))
    ]
    if models := [folder for folder in folders if _is_model(folder, config_name)]:
        return [_source(folder, config_name) for folder in sorted({*models, *misplaced})]
    if _has_script(root):
        return [_source(root, config_name, None if version_folders(root) else root / SCRIPT_FILE)]
    if _config_file(root, config_name) or any(map(_has_script, _misnamed_versions(root))):
        return [_source(root, config_name)]
    deeper = [
        folder
        for folder in folders
        if any(_is_model(each, config_name) for each in subfolders(folder))
    ]
    if deeper:
        raise InferenceError(
            f"{root} is one level too high: it holds no model itself; "
            f"pass {' or '.join(map(str, deeper))}",
            Code.INVALID_ARG,
        )
    if misplaced:
        return [_source(folder, config_name) for folder in misplaced]
    raise _no_models(root)


def _misnamed_versions(folder: Path) -> list[Path]:
    return [entry for entry in subfolders(folder) if re.fullmatch(r"[vV]?[0-9.]+", entry.name)]


def _no_models(root: Path) -> InferenceError:
    held = entries(root)
    problem = "holds no model" if held else "is empty"
    message = f"{root} {problem}; a repository holds NAME/1/{SCRIPT_FILE} for each model"
    if scripts := [entry for entry in held if entry.suffix == ".py"]:
        message += f". To run one file as a model, pass that file, as in {scripts[0]}"
    return InferenceError(message, Code.NOT_FOUND)
