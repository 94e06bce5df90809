"""The one way that the client writes the user's files: whole or not at all, alone or together."""

import errno
import os
import secrets
import shutil
import stat
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, BinaryIO

from outboard._client.files import FilePath, writing
from outboard.errors import InvalidArgumentError

_DESCRIPTORS = "/proc/self/fd"
# A file with no name holds a descriptor until it is committed.
_MAX_NAMELESS_FILES = 64

_current: ContextVar["_Transaction | None"] = ContextVar("outboard_outputs", default=None)


@contextmanager
def all_or_none(*paths: FilePath) -> Iterator[None]:
    """Hold back what the block writes to these files or folders, and commit it when the block ends.

    After a failure none has changed. Until then, reading one gives its old content. Other paths
    are written at once.
    """
    with _transaction(*paths):
        yield


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A seekable file whose content goes to ``path`` if the block succeeds."""
    with _transaction(path) as transaction, transaction.stage(path) as file:
        yield file


def unpack(archive: IO[bytes], folder: FilePath) -> None:
    """Write a zip archive's files into a folder, which is made if it is missing."""
    with _transaction(folder) as transaction, zipfile.ZipFile(archive) as members:
        for member in reversed(members.infolist()):  # A manifest comes first, and is put last.
            name = Path(member.filename)
            if name.anchor or ".." in name.parts:
                raise InvalidArgumentError(f"the archive's {name} would lie outside {folder}")
            if member.is_dir():
                transaction.folders.append(Path(folder, name))
            else:
                with transaction.stage(Path(folder, name), parents=True) as file:
                    shutil.copyfileobj(members.open(member), file)


@contextmanager
def _transaction(*paths: FilePath) -> Iterator["_Transaction"]:
    """The enclosing one if it holds back any of these paths, and else a new one."""
    targets = [_real(path) for path in paths]
    for index, target in enumerate(targets):
        if target in targets[:index] and (target.is_file() or not target.exists()):
            raise InvalidArgumentError(f"two outputs name the same file, {target}")
    outer = _current.get()
    if outer and any(t.is_relative_to(held) for t in targets for held in outer.targets):
        outer.targets += targets
        yield outer
        return
    transaction = _Transaction(targets)
    token = _current.set(transaction)
    try:
        with transaction.cleanup:
            yield transaction
            transaction.commit()
    finally:
        transaction.targets = []  # A task that inherited it may outlast the block.
        _current.reset(token)


class _Transaction:
    def __init__(self, targets: list[Path]) -> None:
        self.targets = targets
        self.cleanup = ExitStack()
        #: To make even if no file lies in them.
        self.folders: list[Path] = []
        self._nameless: dict[Path, BinaryIO] = {}
        #: What cannot be replaced, such as a FIFO or a device, with its spooled content.
        self._streams: list[tuple[FilePath, BinaryIO]] = []
        #: Each file or new folder to put in place, and where it is staged.
        self._renames: dict[Path, Path] = {}

    @contextmanager
    def stage(self, path: FilePath, parents: bool = False) -> Iterator[BinaryIO]:
        with writing(path):
            target = _real(path)
            if _is_stream(path, target):
                yield (spool := self._temporary(tempfile.TemporaryFile()))  # noqa: SIM115
                self._streams.append((path, spool))
                return
            # A new folder is staged whole, so that it too appears with one rename.
            root = target
            while parents and not root.parent.exists():
                root = root.parent
            staged_root = self._renames.get(root) if root != target else None
            staged_root = staged_root or _hidden(root, "partial")
            self.cleanup.callback(_remove, staged_root)
            staged = staged_root / target.relative_to(root)
            mode = 0o600 if target.exists() else 0o666  # The old one may be private.
            nameless = len(self._nameless) < _MAX_NAMELESS_FILES and _nameless(root.parent, mode)
            file = self._temporary(nameless or _create(staged, root.parent, mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                self._nameless[staged] = file
            else:
                file.close()
            self._renames[root] = staged_root

    def commit(self) -> None:
        with writing(next(iter(self._renames), "")):
            for staged, file in self._nameless.items():
                staged.parent.mkdir(parents=True, exist_ok=True)
                # Only with a src_dir_fd, unused as it is, does Python follow the link.
                os.link(f"{_DESCRIPTORS}/{file.fileno()}", staged, src_dir_fd=file.fileno())
        # These cannot be undone, so they go while a failure still leaves every file as it was.
        for path, spool in self._streams:
            with writing(path), Path(path).open("wb") as stream:
                spool.seek(0)
                shutil.copyfileobj(spool, stream)
        backups: list[Path] = []
        with ExitStack() as undo:
            for target, staged in self._renames.items():
                with writing(target):
                    if target.is_file():
                        _copy_permissions(target, staged)
                        if len(self._renames) > 1:
                            backups.append(_back_up(target))
                            undo.callback(_restore, backups[-1], target)
                    elif not target.exists():
                        undo.callback(_undo_creation, staged, target)
                    staged.replace(target)
            for folder in self.folders:
                with writing(folder):
                    folder.mkdir(parents=True, exist_ok=True)
            undo.pop_all()
        for backup in backups:
            _remove(backup)

    def _temporary(self, file: BinaryIO) -> BinaryIO:
        self.cleanup.callback(_close, file)
        return file


def _real(path: FilePath) -> Path:
    """A symbolic link stays, and the file that it names is replaced."""
    return Path(os.path.realpath(path))


def _is_stream(path: FilePath, target: Path) -> bool:
    """Whether it must be written to in place. What cannot be written at all is refused."""
    try:
        mode = Path(path).stat().st_mode
    except FileNotFoundError:
        return False
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not os.access(path, os.W_OK):  # A rename would ignore the file's write protection.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return not target.is_file()  # /dev/stdout may lead to a regular file that has no name.


def _nameless(folder: Path, mode: int) -> BinaryIO | None:
    """A file of which nothing is left if this process is killed, where the system has those."""
    if sys.platform == "linux" and Path(_DESCRIPTORS).is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None


def _create(path: Path, existing: Path, mode: int) -> BinaryIO:
    if path.parent != existing:
        path.parent.mkdir(parents=True, exist_ok=True)
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode))


def _copy_permissions(old: Path, new: Path) -> None:
    """The mode and the access list, and the group and owner as far as this user may give them."""
    before = old.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(new, -1, before.st_gid)
            os.chown(new, before.st_uid, -1)
    with suppress(OSError):  # Some file systems have no modes. The file then stays private.
        shutil.copystat(old, new)
        os.utime(new)
        if new.stat().st_gid != before.st_gid:  # Another group gets only what everyone had.
            new.chmod(before.st_mode & 0o707 | (before.st_mode & 0o7) << 3)


def _hidden(target: Path, kind: str) -> Path:
    return target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.{kind}")


def _back_up(target: Path) -> Path:
    backup = _hidden(target, "old")
    try:
        backup.hardlink_to(target)
    except OSError:  # Not every file system has hard links.
        target.rename(backup)
    return backup


def _restore(backup: Path, target: Path) -> None:
    with writing(target):
        backup.replace(target)
    _remove(backup)  # A rename between two links to one file leaves both.


def _undo_creation(staged: Path, target: Path) -> None:
    if not staged.exists():
        target.rename(staged)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # It flushes again what a full disk has just refused.
        file.close()
