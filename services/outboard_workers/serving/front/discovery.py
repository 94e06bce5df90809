"""Finds a worker's models in a folder, which it may share with other workers.

A model is NAME.ext, with any other NAME.* of this worker's kinds; or NAME/ with the files in it;
or NAME/VERSION/ for each version. Its settings are in NAME.toml.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

#: Changes when a file does: each one's path, size, time of change and inode.
Fingerprint: TypeAlias = tuple[tuple[str, int, int, int], ...]

#: Links are followed, as Kubernetes mounts files through them, and so may form a loop.
MAX_DEPTH = 8  # Limit: Depth of folders that are read in a model


@dataclass(frozen=True)
class Files:
    """One version."""

    root: Path
    fingerprint: Fingerprint

    def copy_to(self, folder: Path) -> None:
        """A restart then finds what was loaded, and no runtime's mapped file changes under it."""
        for relative, *_ in self.fingerprint:
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / relative, folder / relative)


@dataclass(frozen=True)
class Source:
    versions: dict[int, Files]
    settings: Path | None
    settings_fingerprint: Fingerprint


def scan(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Source]:
    """Raises OSError if the folder itself cannot be read, which must not look like an empty one."""
    loose: defaultdict[str, list[Path]] = defaultdict(list)
    found: dict[str, dict[int, Files]] = {}
    for path in _visible(folder.iterdir()):
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises without permission.
            found[path.name] = _versions(path, suffixes)
        elif suffix := next((s for s in suffixes if path.name.lower().endswith(s)), ""):
            loose[path.name[: -len(suffix)]].append(path)
    for name, paths in loose.items():
        # A file is the first version, so a folder of the same name can take over from it.
        found[name] = {1: Files(folder, _fingerprint(folder, paths)), **found.get(name, {})}
    sources = {}
    for name, versions in sorted(found.items()):
        if versions:
            stamp = _fingerprint(folder, [settings := folder / f"{name}.toml"])
            sources[name] = Source(versions, settings if stamp else None, stamp)
    return sources


def is_version(name: str) -> bool:
    return name.isascii() and name.isdecimal() and len(name) < 19


def _versions(folder: Path, suffixes: tuple[str, ...]) -> dict[int, Files]:
    numbered = {int(path.name): path for path in _entries(folder) if is_version(path.name)}
    roots = {number: _root(path, suffixes) for number, path in (numbered or {1: folder}).items()}
    return {n: Files(root, _fingerprint(root, _entries(root))) for n, root in roots.items() if root}


def _root(folder: Path, suffixes: tuple[str, ...]) -> Path | None:
    """The folder with the model's files: this one, or one inside, such as model.savedmodel."""
    for candidate in (folder, *_entries(folder)):
        if any(path.name.lower().endswith(suffixes) for path in _entries(candidate)):
            return candidate
    return None


def _fingerprint(root: Path, paths: Sequence[Path], depth: int = 0) -> Fingerprint:
    entries: list[tuple[str, int, int, int]] = []
    for path in paths:
        try:
            if path.is_file():
                now = path.stat()
                entries.append(
                    (str(path.relative_to(root)), now.st_size, now.st_mtime_ns, now.st_ino)
                )
            elif depth < MAX_DEPTH:
                entries += _fingerprint(root, _entries(path), depth + 1)
        except OSError:
            continue  # It has just been removed.
    return tuple(entries)


def _entries(folder: Path) -> list[Path]:
    try:
        return _visible(folder.iterdir())
    except OSError:
        return []


def _visible(paths: Iterator[Path]) -> list[Path]:
    return sorted(p for p in paths if not p.name.startswith(".") and p.name.isprintable())
