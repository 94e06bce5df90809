"""Unpacks zip and tar archives: plain files only, inside one folder, and within a limit."""

import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias

from outboard.errors import InvalidModelError, LimitExceededError
from outboard_workers.core.common.archives import check_expansion
from outboard_workers.core.runtime.operations import failing_as

MAX_MEMBERS = 10_000  # Limit: Entries in a model's archive (LIMIT_EXCEEDED)

#: Raises if there is no room for this many bytes in all.
MakeRoom: TypeAlias = Callable[[int], None]

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_MAX_TAR_HEADER_BYTES = 1 << 20  # Limit: A tar entry's header (INVALID_MODEL)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    is_folder: bool
    is_file: bool
    open: Callable[[], IO[bytes] | None]


class _BoundedHeader(tarfile.TarInfo):
    """``tarfile`` reads an extended header into memory, whatever size it claims."""

    @classmethod
    def frombuf(cls, *arguments: Any) -> Any:
        header = super().frombuf(*arguments)
        if not header.isfile() and header.size > _MAX_TAR_HEADER_BYTES:
            raise InvalidModelError("the archive has an entry with an oversized header")
        return header


def is_archive(head: bytes) -> bool:
    return (
        head.startswith((b"PK\x03\x04", b"PK\x05\x06", *_COMPRESSED)) or head[257:262] == b"ustar"
    )


def unpack(archive: Path, destination: Path, make_room: MakeRoom) -> None:
    """Both readers stop at a member's declared size, so those sizes bound what is written."""
    total = 0
    with failing_as(InvalidModelError, "the archive is damaged, or cut short"):
        for count, member in enumerate(_members(archive)):
            if count >= MAX_MEMBERS:
                raise LimitExceededError(f"a model's archive has at most {MAX_MEMBERS} entries")
            name = PurePosixPath(member.name.replace("\\", "/"))  # Some Windows tools write these.
            if name.is_absolute() or ".." in name.parts:
                raise InvalidModelError(f"the archive's {member.name!r} is outside its folder")
            if member.is_folder:
                continue
            if not (source := member.open() if member.is_file else None):
                raise InvalidModelError(
                    f"the archive's {member.name!r} is a link or a device; archive the files "
                    "themselves, as 'tar -h' does"
                )
            with source:
                make_room(total := total + member.size)
                check_expansion(archive, total)
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                with (destination / name).open("wb") as file:
                    shutil.copyfileobj(source, file)


def pack(folder: Path, archive: Path) -> None:
    """Not compressed, since weights hardly shrink."""
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as members:
        for path in sorted(folder.rglob("*")):
            members.write(path, path.relative_to(folder))


def _members(archive: Path) -> Iterator[_Member]:
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                is_link = stat.S_ISLNK(info.external_attr >> 16)
                is_folder, opener = info.filename.endswith(("/", "\\")), partial(zipped.open, info)
                yield _Member(info.filename, info.file_size, is_folder, not is_link, opener)
        return
    with tarfile.open(archive, tarinfo=_BoundedHeader) as tar:
        for entry in tar:
            extract = partial(tar.extractfile, entry)
            yield _Member(entry.name, entry.size, entry.isdir(), entry.isfile(), extract)
