"""Tells an ONNX model from other files, without the onnx package."""

import re
import zipfile
from pathlib import Path

# The IR version, then any later field of a model. A saved_model.pb opens alike, with version 1.
_OPENING = re.compile(rb"\x08[\x03-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")


def holds_onnx(path: Path) -> bool:
    """Whether it is an ONNX file, or a zip archive of one and its external data."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        head = file.read(3)
    if not head.startswith(b"PK"):
        return bool(_OPENING.match(head))
    try:
        with zipfile.ZipFile(path) as archive:
            others = any(name.endswith("saved_model.pb") for name in archive.namelist())
            return bool(onnx_members(archive)) and not others
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        return False


def onnx_members(archive: zipfile.ZipFile) -> list[str]:
    names = (name for name in archive.namelist() if not name.startswith("__MACOSX/"))
    return [name for name in names if name.lower().endswith(".onnx")]
