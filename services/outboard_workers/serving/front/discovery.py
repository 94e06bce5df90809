"""Finds a worker's models in a folder, which it may share with other workers.

A model is NAME.ext, with any other NAME.* of this worker's kinds; or NAME/ with the files in it;
or NAME/VERSION/ for each version. Its settings are in NAME.toml and NAME/config.pbtxt.
A Hugging Face model is such a folder, or a NAME.toml that names it on the hub.
"""

import errno
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from outboard.errors import OutboardError
from outboard.wire import pretrained
from outboard.wire.text import peek_text
from outboard_workers.core.spec import WorkerSpec

#: Changes when a file does: each one's path, size, time of change and inode.
Fingerprint: TypeAlias = tuple[tuple[str, int, int, int], ...]

#: Links are followed, as Kubernetes mounts files through them, and so may form a loop.
MAX_DEPTH = 8  # Limit: Folders inside each other in a model
TRITON_CONFIG = "config.pbtxt"
NO_MODEL = "its folder holds no model"
#: Unlike an .onnx or a .pt, these are never a by-product in a Hugging Face model's folder.
_EXPORTS = (".bundle", ".pt2")
_MODEL_SETTING = re.compile(r"""^[ \t]*["']?model["']?[ \t]*=""", re.MULTILINE)


@dataclass(frozen=True)
class Files:
    """One version."""

    root: Path
    fingerprint: Fingerprint
    #: They are in the worker's temporary folder, where nothing changes them.
    private: bool = False

    @staticmethod
    def in_scratch(root: Path) -> "Files":
        return Files(root, _fingerprint(root, _entries(root)), private=True)

    def copy_to(self, folder: Path) -> None:
        """A restart then finds what was loaded, and no runtime's mapped file changes under it."""
        paths = [self.root / relative for relative, *_ in self.fingerprint]
        for path in paths:
            (copy := folder / path.relative_to(self.root)).parent.mkdir(parents=True, exist_ok=True)
            (os.link if self.private else shutil.copyfile)(path, copy)
        if _fingerprint(self.root, paths) != self.fingerprint:
            raise OSError(errno.EAGAIN, "its files are being changed", str(self.root))


@dataclass
class Listing:
    """What the folder has under one name."""

    #: In place of a version's files, why there are none.
    versions: dict[int, Files | str] = field(default_factory=dict)
    #: Those of the two files that exist, by their path in the folder.
    settings: Fingerprint = ()
    #: Why it cannot be read.
    problem: str = ""
    #: Hidden files among the model's. Tools such as rsync copy to one, and then rename it.
    hidden: Fingerprint = ()
    #: Its NAME.toml says which model it is.
    names_model: bool = False


def scan(folder: Path, spec: WorkerSpec) -> dict[str, Listing]:
    """Raises OSError if the folder itself cannot be read, which must not look like an empty one."""
    suffixes = sorted((*spec.model_suffixes, *spec.weight_suffixes), key=len, reverse=True)
    claims: defaultdict[str, list[Path]] = defaultdict(list)
    for path in _visible(folder.iterdir()):
        suffix = next((s for s in suffixes if path.name.lower().endswith(s)), "")
        # The functions of os.path answer False where Path's raise, as without permission.
        if suffix and not os.path.isdir(path):  # noqa: PTH112
            claims[path.name[: -len(suffix)]].append(path)
        elif not os.path.isfile(path) and path.suffix != ".toml" and path.name != "lost+found":  # noqa: PTH113
            claims[path.name].append(path)
    on_hub = set(_naming_models(folder)) if spec.loads_pretrained else set()
    listings = {}
    for name in sorted(claims.keys() | on_hub):
        try:
            listings[name] = _list(folder, name, claims[name], spec)
            listings[name].names_model = name in on_hub
        except OSError as error:
            listings[name] = Listing(problem=_unreadable(error, folder))
    return listings


def is_version(name: str) -> bool:
    return name.isascii() and name.isdecimal() and len(name) < 19


def _naming_models(folder: Path) -> Iterator[str]:
    """Without parsing them, so that a mistake in such a file is reported as its model's."""
    for path in _visible(folder.glob("*.toml")):
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    if _MODEL_SETTING.search(peek_text(file.read(1 << 16))):
                        yield path.stem


def _list(folder: Path, name: str, paths: list[Path], spec: WorkerSpec) -> Listing:
    home, listing, suffixes = folder / name, Listing(), spec.model_suffixes
    settings = [folder / f"{name}.toml"]
    #: Each version's folder, and what in it is the version's.
    places: dict[int, tuple[Path, list[Path] | None]] = {}
    if home in paths and stat.S_ISDIR(home.stat().st_mode):
        settings.append(home / TRITON_CONFIG)
        inside = [path for path in home.iterdir() if path.name != TRITON_CONFIG]
        numbered = [path for path in inside if is_version(path.name) and not path.is_file()]
        places = {int(path.name): (path, None) for path in numbered}
        rest = [path for path in inside if not is_version(path.name)]
        # Beside numbered folders, only a model's own file makes a first version.
        has_own = _has_model(rest, suffixes) or _is_pretrained(rest, spec)
        if 1 not in places and (has_own if places else rest):
            places[1] = (home, rest)
    for number, (root, entries) in places.items():
        try:
            entries = list(root.iterdir()) if entries is None else entries
            files = _files(root, _visible(entries), spec)
            hidden = [path for path in entries if path.name.startswith(".") and path.is_file()]
            listing.hidden += _fingerprint(root, sorted(hidden))
            if root != home or files != NO_MODEL or hidden:  # Or only labels and notes are left.
                listing.versions[number] = files
        except OSError as error:
            listing.versions[number] = _unreadable(error, folder)
    # A file is the first version, so a folder of the same name can take over from it.
    loose = [path for path in paths if path != home]
    if _has_model(loose, suffixes) and not isinstance(listing.versions.get(1), Files):
        listing.versions[1] = Files(folder, _fingerprint(folder, loose))
    listing.settings = _fingerprint(folder, filter(os.path.lexists, settings))
    return listing


def _files(root: Path, entries: list[Path], spec: WorkerSpec) -> Files | str:
    """The model is among the entries, or in one of them, such as model.savedmodel."""
    inner = ((each, _entries(each)) for each in filter(Path.is_dir, entries))
    for place, inside in chain([(root, entries)], inner):
        if _is_pretrained(inside, spec):
            if export := next((p.name for p in inside if p.name.lower().endswith(_EXPORTS)), ""):
                return f"its folder holds both a Hugging Face model and {export}; keep one there"
            try:
                needed = pretrained.files_in(place, "the folder")
            except OutboardError as error:
                return error.message
            return Files(place, _fingerprint(place, needed.values()))
        if _has_model(inside, spec.model_suffixes):
            return Files(place, _fingerprint(place, inside))
    return NO_MODEL


def _is_pretrained(paths: list[Path], spec: WorkerSpec) -> bool:
    """Without PyTorch weights, a config.json may go with another worker's model."""
    names = {path.name for path in paths}
    return (
        bool(spec.loads_pretrained) and pretrained.is_model(names) and pretrained.has_weights(names)
    )


def _has_model(paths: Iterable[Path], suffixes: tuple[str, ...]) -> bool:
    return any(path.name.lower().endswith(suffixes) for path in _visible(paths))


def _fingerprint(root: Path, paths: Iterable[Path]) -> Fingerprint:
    def walk(paths: Iterable[Path], depth: int) -> Iterator[tuple[str, int, int, int]]:
        for path in paths:
            now = path.stat()
            if stat.S_ISREG(now.st_mode):
                yield str(path.relative_to(root)), now.st_size, now.st_mtime_ns, now.st_ino
            elif stat.S_ISDIR(now.st_mode) and depth < MAX_DEPTH:
                yield from walk(_entries(path), depth + 1)

    return tuple(walk(paths, 0))


def _unreadable(error: OSError, folder: Path) -> str:
    return f"cannot read {os.path.relpath(error.filename or folder, folder)}: {error.strerror}"


def _entries(folder: Path) -> list[Path]:
    return _visible(folder.iterdir())


def _visible(paths: Iterable[Path]) -> list[Path]:
    return sorted(p for p in paths if not p.name.startswith(".") and p.name.isprintable())
