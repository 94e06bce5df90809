"""A zip archive with a folder of pictures for each class."""

import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import PurePosixPath
from typing import TypeAlias
from zipfile import ZipFile, ZipInfo

import numpy as np

from outboard.errors import InvalidArgumentError, InvalidDataError, LimitExceededError
from outboard.v1.data_set_pb2 import DataSetOptions
from outboard.wire.columns import clean_name
from outboard.wire.sizes import format_size
from outboard_workers.core.runtime import pictures
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.datasets.manifest import TEXT, Column, Manifest
from outboard_workers.datasets.runtime import choosing
from outboard_workers.datasets.runtime.formats.arrays import MAX_ROW_BYTES
from outboard_workers.datasets.runtime.labels import Classes
from outboard_workers.datasets.runtime.output import Output
from outboard_workers.datasets.runtime.parts import PartWriter

Members: TypeAlias = Mapping[PurePosixPath, ZipInfo]

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")
#: A file with one of these is meant as an example, even if no model can be given it.
_SUFFIXES = frozenset(
    [".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"]
)
_SPLITS = frozenset(["train", "training", "val", "valid", "validation", "test", "testing"])
_UTF8_FLAG = 0x800
_MOST_NAMED = 10


def members(archive: ZipFile) -> Members:
    """Its files, less hidden ones and what file managers leave behind."""
    found = {}
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8, and does not say so.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        name = unicodedata.normalize("NFC", name).replace("\\", "/")
        path = PurePosixPath(name.lstrip("/"))
        hidden = (e.lower() in _CLUTTER or (e[0] == "." and e != "..") for e in path.parts)
        if not (name.endswith("/") or any(hidden)):
            if path in found or ".." in path.parts:
                raise InvalidDataError(f"the archive has {name!r} twice, or outside its folder")
            found[path] = member
    return found


def convert(archive: ZipFile, options: DataSetOptions, output: Output) -> Manifest:
    choosing.refuse_options(options, "a folder of pictures, whose subfolders are its labels,")
    files = members(archive)
    chosen = [path for path in files if _is_picture(archive, path, files[path])]
    if not chosen:
        raise InvalidDataError(
            f"the folder has no pictures; it holds {choosing.some_of([*map(str, files)])}"
        )
    if others := sorted(map(str, files.keys() - chosen)):
        output.warnings.append(f"these are not pictures, and not read: {choosing.some_of(others)}")
    labels = _labels(chosen)
    classes = Classes()
    classes.add_names(Counter(labels.values()).items())
    columns = [Column(name, TEXT, [len(chosen)], at) for at, name in enumerate(("image", "label"))]
    images, names = (PartWriter(output.folder, [column]) for column in columns)
    chosen.sort(key=lambda path: (labels[path], path.parts))
    bad: list[str] = []
    for path in chosen:
        output.check()
        content = _read(archive, path, files[path])
        try:
            pictures.decode(content, repr(str(path)))
        except (InvalidArgumentError, LimitExceededError) as error:
            bad.append(error.message.partition("; ")[0])
            if len(bad) == _MOST_NAMED:
                break
        images.append([np.array([len(content)])], content)
    if bad:
        raise InvalidDataError(f"replace or remove these pictures: {'; '.join(bad)}")
    encoded = [labels[path].encode() for path in chosen]
    names.append([np.array(list(map(len, encoded)))], b"".join(encoded))
    return Manifest("pictures", len(chosen), columns, "label", classes.counts())


def _is_picture(archive: ZipFile, path: PurePosixPath, member: ZipInfo) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return True
    with _reading(path), archive.open(member) as file:
        head = file.read(12)
    return head.startswith((b"\xff\xd8\xff", b"\x89PNG")) or head[8:] == b"WEBP"


def _read(archive: ZipFile, path: PurePosixPath, member: ZipInfo) -> bytes:
    if member.file_size > MAX_ROW_BYTES:
        raise LimitExceededError(f"{str(path)!r} is over {format_size(MAX_ROW_BYTES)}")
    with _reading(path):
        return archive.read(member)


def _reading(path: PurePosixPath) -> AbstractContextManager[None]:
    return failing_as(InvalidDataError, f"{str(path)!r} cannot be read")


def _labels(paths: list[PurePosixPath]) -> dict[PurePosixPath, str]:
    depth = 0  # That of the classes' folders, below any that wrap them all.
    while all(len(p.parts) > depth + 1 and p.parts[depth] == paths[0].parts[depth] for p in paths):
        depth += 1
    if loose := [str(path) for path in paths if len(path.parts) == depth + 1]:
        raise InvalidDataError(
            "each picture must be in the folder of its class, with two classes or more, and these "
            f"are not: {choosing.some_of(loose)}"
        )
    inner = {path.parts[depth : depth + 2] for path in paths if len(path.parts) > depth + 2}
    if len(splits := sorted({outer for outer, _ in inner if outer.lower() in _SPLITS})) > 1 or (
        splits and all(path.parts[depth].lower() in _SPLITS for path in paths)
    ):
        raise InvalidDataError(
            f"the folders {choosing.some_of(splits)} look like parts of a data set, and not its "
            "classes; make a data set of each"
        )
    return {path: clean_name(path.parts[depth]) for path in paths}
