"""A worker's temporary folder.

The front removes it, or the fork server if the front was killed. When both were, as in a container
that ran out of memory, the next worker does: a folder whose marker nobody has locked is abandoned.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MARKER = ".outboard-scratch"
_REMOVALS_TRIED = 3


@contextmanager
def held(worker: str) -> Iterator[Path]:
    for folder in Path(tempfile.gettempdir()).glob("outboard-*"):
        _remove_if_abandoned(folder)
    folder = Path(tempfile.mkdtemp(prefix=f"outboard-{worker}-"))
    try:
        with (unmarked := folder / "marker").open("x") as marker:
            with suppress(OSError):  # Where nothing can be locked, nothing is marked.
                fcntl.flock(marker, fcntl.LOCK_EX)
                unmarked.rename(folder / _MARKER)
            yield folder
    finally:
        remove(folder)


def remove(folder: Path) -> None:
    for _ in range(_REMOVALS_TRIED):  # A process that is being killed may still add a file.
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):
        if folder.lstat().st_uid == os.getuid():
            with (folder / _MARKER).open("r+") as marker:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(folder)
