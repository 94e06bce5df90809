"""Named entries that refer to blobs, and the collection of the blobs that none refers to.

Collection is safe beside any writer, whatever the clocks say, because a change may only refer to:

- a blob that the record before it refers to. So one that a change drops can be deleted at once.
- a blob that its writer uploaded since the last sweep. A sweep, which deletes what killed writers
  left, counts itself in a record first, and a writer that was merely slow then uploads again.
"""

import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from outboard.errors import OutboardError, StoreUnavailableError
from outboard_workers.store.blobs import Blob, Blobs
from outboard_workers.store.objects import STAGING, Objects
from outboard_workers.store.records import Document, Records

log = logging.getLogger(__name__)

ABANDONED_AFTER_SECONDS = 3600
_UPLOADS_TRIED = 3

#: JSON, which is never changed in place.
Entry: TypeAlias = Any
#: From the entry, if any, and the names of the change's blobs, to the next entry and a result.
#: An entry of None removes it.
Edit: TypeAlias = Callable[[Entry | None, Mapping[Path, str]], tuple[Entry, Any]]


class _CollectedError(Exception):
    """A blob that the change needs may have been deleted."""


class Catalog:
    def __init__(
        self, objects: Objects, folder: str, blobs_of: Callable[[Entry], Iterable[str]]
    ) -> None:
        self.objects = objects
        self.records = Records(objects, f"{folder}/records")
        self.blobs = Blobs(objects, f"{folder}/blobs")
        self._blobs_of = blobs_of

    @property
    def entries(self) -> Mapping[str, Entry]:
        """As of the last reading of the records."""
        return _entries(self.records.newest.document)

    def result_of(self, name: str, request_id: str) -> Any:
        """That of an earlier change, or None."""
        return self.records.read().results.get(_change_id(name, request_id))

    def change(
        self,
        name: str,
        request_id: str,
        edit: Edit,
        files: Mapping[Path, Blob] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> Any:
        """Store the files, and then replace one entry, as ``Records.change`` does.

        ``check`` runs now and then until the change is made, and raises to stop it.
        """
        change_id, files = _change_id(name, request_id), files or {}
        self.objects.check()
        for _ in range(_UPLOADS_TRIED):
            try:
                return self._change(name, change_id, edit, files, check)
            except _CollectedError:
                files = {path: Blob.of(path) for path in files}
        raise StoreUnavailableError(f"the upload to the store {self.objects.location} is too slow")

    def sweep(self, abandoned_after: float = ABANDONED_AFTER_SECONDS) -> None:
        """Delete old records, and what writers left when they were killed or cut off."""
        old = time.time() - abandoned_after
        staged = self.objects.list(STAGING)
        self.objects.delete([f"{STAGING}/{name}" for name, at in staged.items() if at < old])
        self.records.prune()
        suspects = {str(blob) for blob, at in self.blobs.list().items() if at < old}
        if suspects := suspects - self._referred_to(self.records.read().document):
            self.records.change(
                secrets.token_hex(8), lambda now: ({**now, "sweeps": _sweeps(now) + 1}, None)
            )
            self._collect(suspects)

    def _change(
        self,
        name: str,
        change_id: str,
        edit: Edit,
        files: Mapping[Path, Blob],
        check: Callable[[], None],
    ) -> Any:
        before = self.records.newest.document
        stored = {blob.sha256: blob for blob in map(Blob.parse, self._referred_to(before))}
        named: dict[Path, str] = {}
        uploaded: set[str] = set()
        dropped: set[str] = set()

        def edit_document(document: Document) -> tuple[Document, Any]:
            check()
            entries = _entries(document)
            reused = {*named.values()} - uploaded
            if (uploaded and _sweeps(document) != _sweeps(before)) or (
                reused and reused - self._referred_to(document)
            ):
                raise _CollectedError
            entry, result = edit(entries.get(name), named)
            dropped.update(self._blobs_of(entries[name]) if name in entries else ())
            entries = {n: each for n, each in {**entries, name: entry}.items() if each is not None}
            return {**document, "entries": entries}, result

        try:
            for path, blob in files.items():
                twin = stored.get(blob.sha256)
                if not (twin and self.blobs.holds(twin, path)):
                    uploaded.add(str(twin := blob))
                    self.blobs.put(blob, path, check)
                named[path] = str(twin)
            result = self.records.change(change_id, edit_document)
        except StoreUnavailableError:
            raise  # The change may yet arrive, so its blobs are for a sweep to judge.
        except Exception:
            self._collect(uploaded)
            raise
        self._collect(uploaded | dropped)
        return result

    def _collect(self, blobs: set[str]) -> None:
        """Delete those that nothing refers to. No later change may be able to refer to them."""
        try:
            unused = blobs - self._referred_to(self.records.newest.document)
            self.blobs.delete(map(Blob.parse, unused))
        except OutboardError as error:
            log.warning("unused files stay until the next sweep: %s", error.message)

    def _referred_to(self, document: Document) -> set[str]:
        return {blob for entry in _entries(document).values() for blob in self._blobs_of(entry)}


def _entries(document: Document) -> Mapping[str, Entry]:
    entries: Mapping[str, Entry] = document.get("entries", {})
    return entries


def _sweeps(document: Document) -> int:
    return int(document.get("sweeps", 0))


def _change_id(name: str, request_id: str) -> str:
    return hashlib.sha256(f"{name}\0{request_id}".encode()).hexdigest()[:24]
