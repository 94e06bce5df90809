"""Files in the store, named by their content, and checked against that name when they are read."""

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from outboard.errors import StoreDamagedError, StoreUnavailableError
from outboard_workers.store.objects import Objects, in_parallel

#: Part of the format. Each part is one request, so a file of any size needs little memory, fits
#: the timeout, and leaves no unfinished multipart upload in a bucket.
PART_BYTES = 8 << 20


class Blob(NamedTuple):
    sha256: str
    size: int
    #: Tells one upload of the content from another, so that a deleted key is never written again.
    upload: str

    @classmethod
    def of(cls, path: Path, sender: str = "") -> Self:
        """A new name for the file's content, whose ``upload`` starts with ``sender``."""
        return cls(_sha256(path), path.stat().st_size, sender + secrets.token_hex(8))

    @classmethod
    def parse(cls, text: str) -> Self:
        sha256, size, upload = text.split("-")
        return cls(sha256, int(size), upload)

    @property
    def parts(self) -> int:
        return -(-self.size // PART_BYTES)

    def __str__(self) -> str:
        return f"{self.sha256}-{self.size}-{self.upload}"


class Blobs:
    def __init__(self, objects: Objects, folder: str) -> None:
        self._objects = objects
        self._folder = folder

    def put(self, blob: Blob, path: Path, check: Callable[[], None]) -> None:
        """``check`` runs before each part, and raises to stop."""

        def put_part(part: int) -> None:
            check()
            key, content = self._key(blob, part), _read_part(path, part)
            if not self._objects.create(key, content) and self._objects.read(key) != content:
                raise StoreUnavailableError(f"the store {self._objects.location} refused {key}")

        in_parallel(put_part, blob.parts)

    def holds(self, blob: Blob, path: Path) -> bool:
        """Whether the stored copy of this file is whole."""
        return all(
            self._objects.read(self._key(blob, part)) == _read_part(path, part)
            for part in range(blob.parts)
        )

    def get(self, blob: Blob, path: Path) -> None:
        def get_part(part: int) -> None:
            if (content := self._objects.read(self._key(blob, part))) is None:
                raise self._damaged(self._key(blob, part), "is missing")
            with path.open("r+b") as file:
                file.seek(part * PART_BYTES)
                file.write(content)

        path.write_bytes(b"")
        try:
            in_parallel(get_part, blob.parts)
            if _sha256(path) != blob.sha256:
                raise self._damaged(f"{self._folder}/{blob}", "fails its checksum")
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def read(self, blob: Blob) -> Iterator[bytes]:
        """Its parts in order. They end without an error only if they pass the checksum."""
        digest = hashlib.sha256()
        for part in range(blob.parts):
            if (content := self._objects.read(self._key(blob, part))) is None:
                raise self._damaged(self._key(blob, part), "is missing")
            digest.update(content)
            yield content
        if digest.hexdigest() != blob.sha256:
            raise self._damaged(f"{self._folder}/{blob}", "fails its checksum")

    def delete(self, blobs: Iterable[Blob]) -> None:
        self._objects.delete([self._key(b, part) for b in blobs for part in range(b.parts)])

    def list(self) -> dict[Blob, float]:
        """When each was last written to, whether it is whole or not."""
        written: defaultdict[Blob, float] = defaultdict(float)
        for name, at in self._objects.list(self._folder).items():
            try:
                blob = Blob.parse(name.rpartition(".")[0])
            except ValueError:  # Not ours.
                continue
            written[blob] = max(written[blob], at)
        return written

    def _key(self, blob: Blob, part: int) -> str:
        return f"{self._folder}/{blob}.{part}"

    def _damaged(self, key: str, problem: str) -> StoreDamagedError:
        return StoreDamagedError(f"{key} in the store {self._objects.location} {problem}")


def _read_part(path: Path, part: int) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), PART_BYTES, part * PART_BYTES)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
