"""torchvision's operators, such as NMS, which PyTorch knows only once torchvision is imported.

Triton has them built in, so a detector's file comes with nothing that would import them.
"""

from __future__ import annotations

import importlib
import re
import sys
import zipfile
from pathlib import Path

_CODE = (".py", ".json")  # the members that name operators, in any form of file
_OPERATOR = re.compile(rb"(?:ops\.torchvision\.|torchvision::)(\w+)")


def register(path: Path) -> None:
    """The import takes seconds, so it is left out for a file that has no use for it."""
    with zipfile.ZipFile(path) as archive:
        sources = (archive.read(name) for name in archive.namelist() if name.endswith(_CODE))
        used = next(filter(None, map(_OPERATOR.search, sources)), None)
    if used is None:
        return
    try:
        importlib.import_module("torchvision")
    except Exception as error:  # a build for another PyTorch raises a RuntimeError
        raise ValueError(
            f"it uses the operator torchvision::{used[1].decode()}, so {sys.executable} needs the"
            f" torchvision that fits its PyTorch: {error}"
        ) from None
