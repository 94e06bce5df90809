"""A worker's temporary folder.

The front removes it, or the fork server if the front was killed. When both were, as in a container
that ran out of memory, the next worker does: a folder whose marker nobody has locked is abandoned.

A cleaner may delete any part of it meanwhile, so what the worker needs is put back.
"""

import fcntl
import os
import shutil
import stat
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

_MARKER = ".outboard-scratch"
_REMOVALS_TRIED = 3


class Scratch:
    def __init__(self, worker: str) -> None:
        for folder in Path(tempfile.gettempdir()).glob("outboard-*"):
            _remove_if_abandoned(folder)
        self.folder = Path(tempfile.mkdtemp(prefix=f"outboard-{worker}-"))
        self._locks = ExitStack()
        self._mark()

    def is_whole(self) -> bool:
        return os.path.lexists(self.folder / _MARKER)

    def repair(self) -> None:
        """Raises OSError if the folder is gone, and cannot be made again."""
        ensure(self.folder)
        if not self.is_whole():
            self._locks.close()
            self._mark()

    def close(self) -> None:
        remove(self.folder)
        self._locks.close()

    def _mark(self) -> None:
        with suppress(OSError):  # Where nothing can be locked, nothing is marked.
            marker = self._locks.enter_context((unmarked := self.folder / "marker").open("w"))
            fcntl.flock(marker, fcntl.LOCK_EX)
            unmarked.rename(self.folder / _MARKER)
            # systemd-tmpfiles passes over a folder that is locked.
            self._locks.callback(os.close, descriptor := os.open(self.folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


class Backup:
    """Holds a file, or a folder's files, open. Their content then outlasts their names."""

    def __init__(self, root: Path) -> None:
        paths = [root, *root.rglob("*")]
        self._lock = threading.Lock()
        self._folders = [path for path in paths if path.is_dir()] or [root.parent]
        self._files: dict[Path, BinaryIO] = {}
        try:
            for path in filter(Path.is_file, paths):
                self._files[path] = path.open("rb", buffering=0)
        except OSError:
            self.close()
            raise

    def restore(self) -> None:
        """Put back what was deleted."""
        with self._lock:
            for folder in self._folders:
                if not folder.exists():
                    folder.mkdir(0o700, parents=True, exist_ok=True)
            for path, original in self._files.items():
                if not path.exists():
                    original.seek(0)
                    with tempfile.NamedTemporaryFile(dir=path.parent) as copy:
                        shutil.copyfileobj(original, copy)
                        copy.flush()
                        path.hardlink_to(copy.name)
                    self._files[path] = path.open("rb", buffering=0)
                    original.close()

    def close(self) -> None:
        with self._lock:
            self._folders = []
            while self._files:
                self._files.popitem()[1].close()


def ensure(folder: Path) -> Path:
    """Make a private folder again if it was deleted, unless another user has taken its name."""
    with suppress(FileExistsError):
        folder.mkdir(0o700, parents=True)
    found = folder.lstat()
    # Some file systems give everything one owner.
    is_ours = found.st_uid in (os.geteuid(), folder.parent.stat().st_uid)
    if not (is_ours and stat.S_ISDIR(found.st_mode)):
        raise FileExistsError(f"{folder} is no longer the worker's own folder")
    return folder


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
