"""The format that an output's name asks for."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from outboard._client.file_names import check_name
from outboard._client.files import FilePath
from outboard.errors import InvalidArgumentError
from outboard.pytorch import bundle
from outboard.wire.onnx_files import holds_onnx

#: The member by which an archive's format is known.
_MEMBERS = {
    bundle.MANIFEST: "bundle",
    "archive_format": "pt2",
    "constants.pkl": "pt",
    "data.pkl": "torch.save",
}


def output_format(path: FilePath, writable: Sequence[str], what: str) -> str:
    """One of ``writable``: the first, for a name with no known suffix."""
    suffixes = {f".{name}": name for name in writable} | (
        {".pth": "pt"} if "pt" in writable else {}
    )
    wanted = suffixes.get(check_name(path, what, *suffixes), writable[0])
    _refuse_other_format(path, wanted)
    return wanted


def exported_format(path: FilePath) -> str:
    return output_format(path, ["bundle", "pt2"], "an exported module")


def check_checkpoint_name(path: FilePath) -> None:
    """It is a safetensors file, under any of the names that PyTorch's users give a checkpoint."""
    check_name(path, "a checkpoint", ".safetensors", ".ckpt", ".pt", ".pth")
    _refuse_other_format(path, "safetensors")


def _refuse_other_format(path: FilePath, wanted: str) -> None:
    if (existing := _format_of(Path(path))) not in (None, wanted):
        raise InvalidArgumentError(
            f"{path} is a {existing} file, and would be replaced by a {wanted} file; choose "
            "another name, or remove it first"
        )


def _format_of(path: Path) -> str | None:
    with suppress(OSError, ValueError, zipfile.BadZipFile):  # Writing reports what matters.
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if file.read(10)[7:] == b'\0{"':  # The end of a header's length, then its JSON.
                return "safetensors"
        if zipfile.is_zipfile(path):  # First, since a bundle may hold an ONNX file.
            with zipfile.ZipFile(path) as archive:
                members = {name.rpartition("/")[2] for name in archive.namelist()}
            if found := [name for member, name in _MEMBERS.items() if member in members]:
                return found[0]
        return "onnx" if holds_onnx(path) else None
    return None
