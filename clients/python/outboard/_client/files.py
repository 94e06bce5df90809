"""Reading the user's files, and failures of reading and writing as OutboardErrors."""

import errno
import os
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NoReturn, TypeAlias

from outboard.errors import InvalidArgumentError, OutOfSpaceError
from outboard.wire import pretrained

FilePath: TypeAlias = str | os.PathLike[str]
#: A path, or the content itself.
FileSource: TypeAlias = FilePath | bytes

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def reading(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = error.filename or os.fspath(path)
        if error.errno in _FULL:
            raise OutOfSpaceError(
                f"cannot copy {name} to {tempfile.gettempdir()}: {error.strerror}"
            ) from None
        raise InvalidArgumentError(f"cannot read {name}: {error.strerror}") from None


@contextmanager
def writing(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = OutOfSpaceError if error.errno in _FULL else InvalidArgumentError
        raise kind(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def read_bytes(path: FilePath) -> bytes:
    with reading(path):
        return Path(path).read_bytes()


@contextmanager
def open_seekable(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that can be measured and read twice. A folder reads as a zip archive."""
    with reading(path):
        mode = Path(path).stat().st_mode
        if stat.S_ISREG(mode):
            with Path(path).open("rb") as file:
                yield file
            return
        with tempfile.TemporaryFile() as copy:
            if stat.S_ISDIR(mode):
                _archive(Path(path), copy)
            else:
                with Path(path).open("rb") as pipe:
                    shutil.copyfileobj(pipe, copy)
            yield copy


def pretrained_files(folder: Path) -> dict[str, Path] | None:
    """Those that a Hugging Face model needs, or None if the folder holds something else."""
    with reading(folder):
        if (
            reference := folder / "refs" / "main"
        ).is_file():  # A model's folder in the hub's cache.
            folder = folder / "snapshots" / reference.read_text(errors="replace").strip()
        if not pretrained.holds_model(folder):
            return None
        # A config.json may also lie beside a folder with a SavedModel or an ONNX file.
        if not pretrained.has_weights({each.name for each in folder.iterdir()}):
            return None
        return pretrained.files_in(folder, str(folder))


def _archive(folder: Path, destination: BinaryIO) -> None:
    """With no times or modes, so that the same files give the same bytes, and are sent once."""

    def add(path: Path, name: str) -> None:
        member = zipfile.ZipInfo(name)
        member.file_size = path.stat().st_size  # It decides whether the member needs zip64.
        with path.open("rb") as file, archive.open(member, "w") as packed:
            shutil.copyfileobj(file, packed)

    with zipfile.ZipFile(destination, "w") as archive:
        if needed := pretrained_files(folder):
            for name, path in needed.items():
                add(path, name)
            return
        for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
            folders.sort()
            for path in sorted(Path(parent, name) for name in names):
                add(path, path.relative_to(folder).as_posix())


def _raise(error: OSError) -> NoReturn:
    raise error
