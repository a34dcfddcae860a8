"""What a PyTorch file holds, whatever its name, and whether it is whole."""

from __future__ import annotations

import enum
import zipfile
from dataclasses import dataclass
from pathlib import Path

import triton_python_backend_utils as pb_utils
from pb_stub.backends.loading import cannot_load

_CHUNK = 1 << 20


class Form(enum.Enum):
    """Each value is a part of a member's name that no form below it has."""

    COMPILED = "/aotinductor/"
    SCRIPT = "/constants.pkl"
    EXPORTED = "/models/model.json"
    EXPORTED_BEFORE_2_8 = "/serialized_exported_program.json"


@dataclass(frozen=True)
class FileAtFault:
    """Whatever goes wrong inside is put down to that file.

    With `contextmanager`, the error would have a frame that is not ours, and so show a traceback.
    """

    path: Path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _frames: object) -> None:
        # PyTorch's errors have no common base.
        if isinstance(error, Exception) and not isinstance(error, pb_utils.TritonModelException):
            raise cannot_load("PyTorch", self.path, str(error).strip() or repr(error)) from None


def form_of(path: Path) -> Form:
    if path.is_dir():
        raise IsADirectoryError("it is a folder; set default_model_filename to the model's file")
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(
                "it is not a whole zip archive, as every TorchScript and .pt2 file is;"
                " it may have been cut short, or be of another format"
            )
    names = "".join(f"/{name}\n" for name in verify(path))
    for form in Form:
        if form.value in names:
            return form
    raise ValueError(
        "it holds neither TorchScript nor an exported program. Save the model with torch.jit.save"
        " or torch.export.save. Weights from torch.save need their module in a model.py, and"
        ' runtime: "model.py" in the config'
    )


def verify(path: Path) -> list[str]:
    """Returns the members' names. PyTorch skips their checksums, and would serve bad weights."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:  # PyTorch can be told to write none
                try:
                    with archive.open(member) as stream:
                        while stream.read(_CHUNK):
                            pass
                except Exception as error:  # from zipfile, or from any of its codecs
                    raise ValueError(f"it is damaged: {error}") from None
        return archive.namelist()
