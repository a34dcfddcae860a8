"""The labels of a model's outputs: the lines of each `label_filename`, read when it loads."""

from pathlib import Path

from pb_runtime.errors import InferenceError
from pb_runtime.log import log

from . import text
from .config import Config


def read_labels(config: Config, directory: Path) -> dict[str, list[bytes] | str]:
    """By output, its labels or why there are none. Only a classification needs them."""
    files = {entry["name"]: entry.get("label_filename") for entry in config["output"]}
    return {output: _read(directory / file) for output, file in files.items() if file}


def _read(path: Path) -> list[bytes] | str:
    try:
        if path.exists() and not path.is_file():
            return f"{path} is not a file"
        lines = text.decode(path.read_bytes(), str(path))
    except (OSError, ValueError, InferenceError) as error:
        return str(error)
    if line := text.undecoded_line(lines):
        log.warning("%s:%d is not UTF-8, so JSON cannot carry it; save it as UTF-8", path, line)
    return lines.encode(errors="surrogateescape").split(b"\n")
