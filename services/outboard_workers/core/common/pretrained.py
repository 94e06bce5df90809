"""A Hugging Face model's folder, as a runtime process gets it."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from outboard.errors import InvalidModelError
from outboard.wire.pretrained import files_in, has_weights, holds_model, is_model, needed
from outboard_workers.core.common.archives import check_expansion

__all__ = ["HUB_FOLDER_PREFIX", "SOURCE_FILE", "holds_model", "opened", "source_of", "unpack"]

#: In a folder that came from the hub, this has "hf:NAME@COMMIT".
SOURCE_FILE = "outboard-source.txt"
#: The front puts a request's hub model in the lease's temporary folder, under such a name.
HUB_FOLDER_PREFIX = "hub-"

_WHAT = "the folder"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def source_of(folder: Path) -> str:
    """Its "hf:NAME@COMMIT", or nothing if the model did not come from the hub."""
    path = folder / SOURCE_FILE
    return path.read_text().strip() if path.exists() else ""


@contextmanager
def opened(path: Path, make_room: Callable[[int], None] = lambda _: None) -> Iterator[Path | None]:
    """The model in a folder or a zip archive of one, or None if the path is anything else."""
    if path.is_dir():
        yield path if holds_model(path) else None
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) if unpack(path, Path(folder), make_room) else None


def unpack(path: Path, folder: Path, make_room: Callable[[int], None]) -> bool:
    """Write only the files that the model needs. False if it is no archive of such a model."""
    try:
        archive = zipfile.ZipFile(path)
    except (*_DAMAGE, OSError):
        return False
    with archive:
        members = _members(archive)
        top = {name for name in members if "/" not in name}
        has_onnx = any(name.lower().endswith(".onnx") for name in members)
        if not is_model(top) or (has_onnx and not has_weights(top)):
            return False

        def read(name: str, size: int) -> bytes:
            with archive.open(members[name]) as file:
                return file.read(size)

        try:
            names = needed(members, read, _WHAT)
            make_room(size := sum(members[name].file_size for name in names))
            check_expansion(path, size)
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                with archive.open(members[name]) as packed, (folder / name).open("wb") as file:
                    shutil.copyfileobj(packed, file, 1 << 20)
        except (*_DAMAGE, FileExistsError, IsADirectoryError) as error:
            raise InvalidModelError(f"the folder's archive is damaged: {error}") from None
    files_in(folder, _WHAT)  # It names a Git LFS pointer.
    return True


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """By their paths in the model's folder, which ``zip -r`` puts before each."""
    named = ((each.filename.removeprefix("./"), each) for each in archive.infolist())
    members = {
        name: each
        for name, each in named
        if not (name.startswith((".", "__MACOSX/")) or name.endswith("/") or not name)
    }
    if len({name.partition("/")[0] for name in members}) == 1 and all("/" in n for n in members):
        return {name.partition("/")[2]: each for name, each in members.items()}
    return members
