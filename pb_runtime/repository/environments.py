"""A model's own Python environment: one that it names, or one that is built from its requirements.

Only its own packages are visible in it. Nothing is installed into one that the user has made.
"""

import os
import subprocess
from pathlib import Path

from .archives import unpack_once
from .config import Config, invalid, parameter
from .installer import Installer

OPTION, REQUIREMENTS = "EXECUTION_ENV_PATH", "PB_REQUIREMENTS"
_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
# These would show the host's packages to the environment's Python, or name the host's prefix.
_THE_HOSTS = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX")
# A built-in backend that lacks its library reads this, to say where the library belongs.
_SOURCE = "_PB_ENVIRONMENT_SOURCE"

# Changes to the host's variables. None removes one.
Variables = dict[str, str | None]


def find_environment(config: Config, model_directory: Path) -> tuple[Path, Variables]:
    """The Python that the config asks for. Blocks while an archive is unpacked."""
    text = parameter(config, OPTION) or ""
    path = Path(os.path.expanduser(text.replace(_MODEL_DIRECTORY, str(model_directory)))).absolute()
    try:
        if not path.exists():
            hint = f"; for a path inside the model's folder, start with {_MODEL_DIRECTORY}/"
            raise ValueError("it does not exist" + ("" if text.startswith(("/", "$$")) else hint))
        if path.is_dir():
            return _activate(path, OPTION)
        if path.parent.name == "bin" and path.name.startswith("python"):
            raise ValueError(f"it is an interpreter; name its environment, {path.parents[1]}")
        return _activate(_prefix_in(unpack_once(path, _relocate)), OPTION)
    except (OSError, ValueError) as error:
        raise invalid(config, f"cannot use the {OPTION} {path}: {error}") from None


def build_environment(
    config: Config, model_directory: Path, installer: Installer
) -> tuple[Path, Variables]:
    """The Python that has the config's requirements. Blocks while they are installed."""
    text = parameter(config, REQUIREMENTS) or ""
    name = Path(os.path.normpath(text.removeprefix(f"{_MODEL_DIRECTORY}/")))
    file = model_directory / name
    try:
        # A load request can supply the config, and uv quotes the lines that it cannot parse.
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(
                "it must lie in the model's folder; a file there can include another with -r"
            )
        if not file.is_file():
            raise ValueError(f"there is no file {file}")
        if file.suffix == ".toml" or file.name in ("setup.py", "setup.cfg"):
            raise ValueError("it must be in pip's requirements format, which `uv export` writes")
        return _activate(installer.environment_for(file), REQUIREMENTS)
    except (OSError, ValueError) as error:
        raise invalid(config, f"cannot install the {REQUIREMENTS} {text!r}: {error}") from None


def _prefix_in(unpacked: Path) -> Path:
    """conda-pack puts bin/ at the top, and `tar -c env/` puts it one folder down."""
    folders = [folder for folder in unpacked.iterdir() if folder.is_dir()]
    return folders[0] if len(folders) == 1 and folders[0].name != "bin" else unpacked


def _relocate(unpacked: Path) -> None:
    """Let conda-pack's script correct the paths that are written into the environment's files."""
    prefix = _prefix_in(unpacked)
    python = _python_of(prefix)
    if (script := prefix / "bin/conda-unpack").exists():
        _run([python, script], _variables(prefix), "conda-unpack")


def _python_of(prefix: Path) -> Path:
    for python in (prefix / "bin/python", prefix / "bin/python3"):
        if python.exists():
            return python
        if python.is_symlink():
            raise ValueError(
                f"its Python is a link to {os.path.realpath(python)}, which is missing"
            )
    raise ValueError("it has no bin/python, so it is not a venv or a conda environment")


def _variables(prefix: Path) -> Variables:
    variables: Variables = dict.fromkeys(_THE_HOSTS)
    variables |= {"PYTHONNOUSERSITE": "1", "PATH": _ahead_of("PATH", prefix / "bin")}
    if (prefix / "pyvenv.cfg").exists():
        return variables | {"VIRTUAL_ENV": str(prefix)}
    libraries = _ahead_of("LD_LIBRARY_PATH", prefix / "lib")  # as in Triton
    return variables | {"CONDA_PREFIX": str(prefix), "LD_LIBRARY_PATH": libraries}


def _activate(prefix: Path, source: str) -> tuple[Path, Variables]:
    """Some conda packages find their data through variables that a script of theirs sets."""
    python, variables = _python_of(prefix), _variables(prefix) | {_SOURCE: source}
    if scripts := sorted(prefix.glob("etc/conda/activate.d/*.sh")):
        program = 'for script; do . "$script" >&2; done; env -0'
        listing = _run(["bash", "-c", program, "bash", *scripts], variables, "activation")
        variables |= dict(entry.split("=", 1) for entry in listing.split("\0") if "=" in entry)
    return python, variables


def _ahead_of(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _run(command: list[str | Path], variables: Variables, what: str) -> str:
    merged = {name: value for name, value in (os.environ | variables).items() if value is not None}
    done = subprocess.run(command, env=merged, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise ValueError(f"its {what} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
