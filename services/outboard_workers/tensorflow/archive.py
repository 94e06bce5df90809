"""Unpacks an uploaded SavedModel."""

import zipfile
from collections.abc import Callable
from pathlib import Path

from outboard.errors import InvalidModelError
from outboard_workers.core.runtime.operations import failing_as

_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")


def unpack(archive: Path, destination: Path, make_room: Callable[[int], None]) -> Path:
    """Returns the folder that holds the graph.

    ``zipfile`` keeps every member inside the destination, writes no links, and reads no more of a
    member than its declared size, so the sum of those sizes bounds what is written.
    """
    unreadable = "expected a SavedModel's folder, or a zip archive of it"
    with failing_as(InvalidModelError, unreadable), zipfile.ZipFile(archive) as members:
        make_room(sum(member.file_size for member in members.infolist()))
        members.extractall(destination)
    for pattern in ("", "*/"):
        found = sorted(
            {p.parent for name in _GRAPH_FILES for p in destination.glob(pattern + name)}
        )
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(folder.name for folder in found)
            raise InvalidModelError(f"there are several SavedModels here ({names}); send one")
    raise InvalidModelError("there is no saved_model.pb here, so this is not a SavedModel")
