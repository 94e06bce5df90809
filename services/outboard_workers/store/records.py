"""A JSON document that replicas change without a lock: a change is the creation of record N+1.

Each record holds the whole document, so only the newest matters. It also names the latest changes,
which is how a writer learns whether its own was applied.
"""

import hashlib
import json
import logging
import random
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from outboard.errors import (
    OutboardError,
    OutOfSpaceError,
    StoreDamagedError,
    StoreUnavailableError,
    UnsupportedError,
)
from outboard_workers.store.objects import TIMEOUT_SECONDS, Objects

log = logging.getLogger(__name__)

#: Of everything in a store. Each record carries it.
FORMAT = 1
REMEMBERED_CHANGES = 256  # Limit: Changes to the store within which a retry is recognized
#: Listing costs more than reading, so a poll usually only asks for the next record. That one is
#: sure to be there while the last listing is younger than what is kept.
_LIST_SECONDS = 30.0
_KEEP_SECONDS = 2 * _LIST_SECONDS
_KEEP_RECORDS = 3
_NAME = re.compile(r"(\d{12})(\.copy)?")

#: Never changed in place.
Document: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Record:
    number: int = 0
    document: Document = field(default_factory=dict)
    #: What each of the latest changes returned, by its id, oldest first.
    results: Mapping[str, Any] = field(default_factory=dict)


class Records:
    def __init__(self, objects: Objects, folder: str) -> None:
        #: As of the last reading.
        self.newest = Record()
        self._objects = objects
        self._folder = folder
        self._listed_at = -_LIST_SECONDS
        self._advancing = threading.Lock()
        self._writing = threading.Lock()

    def poll(self) -> Record:
        """Like ``read``, for the price of one small request when nothing has changed."""
        recent = time.monotonic() < self._listed_at + _LIST_SECONDS
        if recent and self._objects.read(self._key(self.newest.number + 1)) is None:
            return self.newest
        return self.read()

    def read(self, written: Record | None = None) -> Record:
        """The newest record. ``written`` spares reading one that the caller has just created."""
        known, started = self.newest, time.monotonic()
        self._listed_at = -_LIST_SECONDS
        number = max(self._list(known.number).values(), default=(0, 0))[0]
        if number < known.number and not self._objects.temporary:
            raise StoreUnavailableError(
                f"the store {self._objects.location} had record {known.number}, and has lost it; "
                "if it was emptied or restored on purpose, restart the worker"
            )
        if number > known.number:
            found = written if written and written.number == number else self.load(number)
            with self._advancing:
                self.newest = max(self.newest, found, key=lambda record: record.number)
        self._listed_at = started
        return self.newest

    def change(self, change_id: str, edit: Callable[[Document], tuple[Document, Any]]) -> Any:
        """Apply a change once, however often its id is given, and return its result.

        ``edit`` gives the next document and the result, and runs again after each lost race.
        After StoreUnavailableError the change may have been applied. After any other, it was not.
        """
        self._objects.check()
        give_up_at = time.monotonic() + 2 * TIMEOUT_SECONDS
        if not self._writing.acquire(timeout=TIMEOUT_SECONDS):
            raise self._too_busy()
        try:
            base, pause = self.read(), 0.01
            while change_id not in base.results:
                if time.monotonic() > give_up_at:
                    raise self._too_busy()
                document, result = edit(base.document)
                results = [*base.results.items(), (change_id, result)][-REMEMBERED_CHANGES:]
                base = self._append(Record(base.number + 1, document, dict(results)), pause)
                pause = min(2 * pause, 0.5)
            return base.results[change_id]
        finally:
            self._writing.release()

    def prune(self, keep: int = _KEEP_RECORDS) -> None:
        names = self._list()
        floor = max(names.values(), default=(0, 0))[0] - keep
        old = time.time() - _KEEP_SECONDS
        self._objects.delete(
            [f"{self._folder}/{name}" for name, (n, at) in names.items() if n <= floor and at < old]
        )

    def _append(self, record: Record, pause: float) -> Record:
        """Try to create it, and return the newest record afterwards.

        Only that one tells what happened. A retried request can lose to its own first attempt, and
        a writer that stalled can create a record that had been pruned, which nobody will read.
        """
        key, content, created = self._key(record.number), _encode(record), None
        try:
            if created := self._objects.create(key, content):
                newest = self.read(record)
            else:
                time.sleep(random.uniform(0, pause))
                newest = self.read()
            if newest.number >= record.number + REMEMBERED_CHANGES:
                raise self._too_busy()
        except OutboardError as error:
            if created is None and isinstance(error, OutOfSpaceError):
                raise
            raise StoreUnavailableError(
                f"{error.message}; the change may or may not have been stored"
            ) from None
        if newest == record:
            with suppress(OutboardError):  # Or one bad block could make the whole store unreadable.
                self._objects.create(f"{key}.copy", content)
        return newest

    def load(self, number: int) -> Record:
        key, location = self._key(number), self._objects.location
        for each in (key, f"{key}.copy"):
            checksum, _, body = (self._objects.read(each) or b"").partition(b"\n")
            if checksum == _checksum(body) and (fields := json.loads(body))["number"] == number:
                break
            log.warning("%s in the store %s is missing or fails its checksum", each, location)
        else:
            raise StoreDamagedError(
                f"{key} in the store {location} fails its checksum, and has no good copy; restore "
                "it, or delete both to undo that change"
            )
        if fields["format"] > FORMAT:
            raise UnsupportedError(
                f"the store {location} has format {fields['format']}, and this release reads up "
                f"to {FORMAT}; upgrade the worker"
            )
        return Record(number, fields["document"], dict(fields["results"]))

    def _list(self, first: int = 0) -> dict[str, tuple[int, float]]:
        """Each object's number, and when it was written."""
        listed = self._objects.list(self._folder, f"{first - 1:012}.z" if first else "").items()
        return {
            name: (int(found[1]), at) for name, at in listed if (found := _NAME.fullmatch(name))
        }

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number:012}"

    def _too_busy(self) -> StoreUnavailableError:
        return StoreUnavailableError(
            f"the store {self._objects.location} is too slow for the changes that are being made"
        )


def survey(objects: Objects, folder: str) -> dict[str, set[int]]:
    """The numbers in each of a folder's subfolders of records, for the price of one listing."""
    numbers = defaultdict(set)
    for path in objects.list(folder):
        subfolder, _, name = path.partition("/")
        if found := _NAME.fullmatch(name):
            numbers[subfolder].add(int(found[1]))
    return numbers


def _encode(record: Record) -> bytes:
    fields = {
        "format": FORMAT,
        "number": record.number,
        "document": record.document,
        "results": list(record.results.items()),
    }
    body = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
    return _checksum(body) + b"\n" + body


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
