"""Opens an HDF5 file that keeps all its data in itself, and within a limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from outboard.errors import InvalidModelError
from outboard_workers.core.common.archives import check_expansion
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tensorflow.formats.archive import MakeRoom

SIGNATURE = b"\x89HDF"


@contextmanager
def opened(path: Path, make_room: MakeRoom) -> Iterator[Any]:
    damaged = "the HDF5 file is damaged, or cut short"
    with failing_as(InvalidModelError, damaged):
        file = h5py.File(path, "r", locking=False)  # A read-only mount may have no locks.
    with file:
        with failing_as(InvalidModelError, damaged):
            size = _screen(file)
        check_expansion(path, size)
        make_room(size)
        yield file


def _screen(file: Any) -> int:
    """The bytes that its data sets declare. No link is followed until all are known to be plain."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    for name, link in links.items():
        if not isinstance(link, h5py.HardLink):
            outside = isinstance(link, h5py.ExternalLink)
            raise _refusal(name, "links to a file outside the model" if outside else "is a link")
    size = 0
    for name in links:
        if isinstance(data := file[name], h5py.Dataset):
            if data.external or data.is_virtual:
                raise _refusal(name, "keeps its data in a file outside the model")
            size += data.nbytes
    return size


def _refusal(name: str, hazard: str) -> InvalidModelError:
    return InvalidModelError(f"the model is refused, because its HDF5 entry {name!r} {hazard}")
