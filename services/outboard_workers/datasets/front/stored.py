"""The data sets in the store. docs/reference/data-sets.md has their format."""

import hashlib
import json
import secrets
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from google.protobuf.json_format import MessageToDict

from outboard.errors import (
    DataSetInUseError,
    DataSetNotFoundError,
    LimitExceededError,
    StoreDamagedError,
)
from outboard.v1 import data_set_pb2 as pb
from outboard_workers.core.common import scratch
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.front import audit
from outboard_workers.core.front.identity import Identity
from outboard_workers.core.front.process import Host
from outboard_workers.datasets.manifest import FORMAT, MANIFEST, Manifest, kind_named
from outboard_workers.store.blobs import Blob
from outboard_workers.store.catalog import ABANDONED_AFTER_SECONDS, Catalog
from outboard_workers.store.objects import Objects

MAX_DATA_SETS = 1000  # Limit: Data sets in a store (LIMIT_EXCEEDED)
#: For each data set. An older one is parsed again if it is sent again.
_REMEMBERED_FILES = 8
_DIGEST_LENGTH = 32


class Entry(TypedDict):
    kind: str
    rows: int
    label: str
    source: str
    created: float
    #: Each file's blob, by its name in the folder.
    files: dict[str, str]
    #: The warnings that the first file gave.
    warnings: list[str]
    #: Those of the latest files that gave these rows, by ``_file_key``.
    sent: dict[str, list[str]]
    #: When each job took hold of it, by the job's name.
    holders: dict[str, float]


class DataSets:
    """Any thread may call any method. An unknown id is a DataSetNotFoundError.

    An id is its creator's prefix and a digest of the rows. So two teams that send one file each get
    a data set of their own, and only the blobs are shared.
    """

    def __init__(self, objects: Objects, worker: str, host: Host) -> None:
        #: Whether the job of this name is queued or running, or None if there is no such job.
        #: With it, a hold that a killed replica never released does not last for ever.
        self.is_unfinished: Callable[[str], bool | None] = lambda _: None
        self.catalog = Catalog(objects, f"{worker}/data", _blobs_of)
        self._host = host
        self._copies: dict[str, _Copy] = {}
        self._users = Counter[str]()
        self._lock = threading.Lock()

    def describe(self, data_set: str) -> pb.DataSetInfo:
        entry = _existing(data_set, self._entries().get(data_set))
        return self._describe(data_set, entry, entry["warnings"])

    def summaries(self, caller: Identity) -> list[pb.DataSetInfo]:
        entries = sorted(self._entries().items(), key=lambda item: item[1]["created"])
        return [_summary(*each) for each in entries if caller.sees(_prefix_of(each[0]))]

    def find(
        self, sha256: str, options: pb.DataSetOptions, caller: Identity
    ) -> pb.DataSetInfo | None:
        key = _file_key(sha256, options)
        for data_set, entry in self._entries().items():
            if key in entry["sent"] and _prefix_of(data_set) == caller.prefix:
                with suppress(StoreDamagedError):
                    return self._describe(data_set, entry, entry["sent"][key])
        return None

    def add(
        self,
        folder: Path,
        sha256: str,
        request: pb.CreateDataSetRequest,
        warnings: Sequence[str],
        caller: Identity,
        check: Callable[[], None],
    ) -> pb.DataSetInfo:
        """Store what a file was parsed into. ``check`` runs now and then, and raises to stop."""
        manifest = Manifest.read(folder)
        blobs = {path: Blob.of(path) for path in sorted(folder.iterdir())}
        data_set = caller.prefix + _digest(
            [(path.name, blob.sha256) for path, blob in blobs.items()]
        )
        key = _file_key(sha256, request.options)

        def edit(entry: Entry | None, names: Mapping[Path, str]) -> tuple[Entry, None]:
            if not entry and len(self.catalog.entries) >= MAX_DATA_SETS:
                raise LimitExceededError(
                    f"the store already has {MAX_DATA_SETS} data sets; delete some"
                )
            entry = entry or Entry(
                kind=manifest.kind,
                rows=manifest.rows,
                label=manifest.label,
                source=request.source,
                created=time.time(),
                files={},
                warnings=list(warnings),
                sent={},
                holders={},
            )
            sent = [*entry["sent"].items(), (key, list(warnings))][-_REMEMBERED_FILES:]
            files = {path.name: name for path, name in names.items()}
            return {**entry, "files": files, "sent": dict(sent)}, None

        self.catalog.records.read()  # So that files which another replica stored are found.
        self.catalog.change(data_set, secrets.token_hex(16), edit, blobs, check)
        audit.record(caller, "create-data-set", data_set=data_set)
        info = manifest.describe()
        info.MergeFrom(_summary(data_set, _existing(data_set, self.catalog.entries.get(data_set))))
        info.warnings.extend(warnings)
        return info

    def delete(self, data_set: str, request_id: str, caller: Identity) -> None:
        check_access(data_set, caller)

        def edit(entry: Entry | None, _: object) -> tuple[None, None]:
            holders = _existing(data_set, entry)["holders"]
            if jobs := [job for job, since in holders.items() if self._holds(job, since)]:
                seen = list(filter(caller.sees, jobs))
                user = f"the job {listing(seen)}" if seen else "another token's job"
                raise DataSetInUseError(
                    f"data set {data_set} is in use by {user}; wait for that to end, or cancel it"
                )
            return None, None

        self.catalog.change(data_set, request_id or secrets.token_hex(16), edit)
        audit.record(caller, "delete-data-set", data_set=data_set)

    def hold(self, data_set: str, job: str) -> None:
        """Keep it from deletion. A job calls this before it is stored, and may do so again."""

        def edit(entry: Entry | None, _: object) -> tuple[Entry, None]:
            entry = _existing(data_set, entry)
            return {**entry, "holders": {**entry["holders"], job: time.time()}}, None

        self.catalog.change(data_set, secrets.token_hex(16), edit)

    def release(self, data_set: str, job: str) -> None:
        """When the job has ended, was deleted, or was refused. It need not be holding."""

        def edit(entry: Entry | None, _: object) -> tuple[Entry | None, None]:
            if not entry:
                return None, None
            holders = {name: since for name, since in entry["holders"].items() if name != job}
            return {**entry, "holders": holders}, None

        if (entry := self._entries().get(data_set)) and job in entry["holders"]:
            self.catalog.change(data_set, secrets.token_hex(16), edit)

    @contextmanager
    def local(self, data_set: str) -> Iterator[Path]:
        """A folder for a ``Reader``, until the block ends. Its users at one time share a copy."""
        with self._lock:
            if data_set not in self._copies:
                self._copies[data_set] = _Copy(Path(tempfile.mkdtemp(dir=self._host.scratch)))
            copy = self._copies[data_set]
            self._users[data_set] += 1
        try:
            with copy.fetching:
                files = _existing(data_set, self._entries().get(data_set))["files"]
                for name, blob in files.items():
                    if not (path := scratch.ensure(copy.folder) / name).exists():
                        self._fetch(data_set, blob, path)
            yield copy.folder
        finally:
            with self._lock:
                self._users -= {data_set: 1}
                if unused := data_set not in self._users:
                    del self._copies[data_set]
            if unused:
                scratch.remove(copy.folder)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self._host.scratch))
        try:
            yield folder
        finally:
            scratch.remove(folder)

    def _entries(self) -> Mapping[str, Entry]:
        self.catalog.records.read()
        return self.catalog.entries

    def _fetch(self, data_set: str, blob: str, path: Path) -> None:
        def forget_files(entry: Entry | None, _: object) -> tuple[Entry | None, None]:
            return entry and {**entry, "sent": {}}, None

        try:
            self.catalog.blobs.get(Blob.parse(blob), path)
        except StoreDamagedError as error:
            # Or a client would be told that there is no need to send it.
            self.catalog.change(data_set, secrets.token_hex(16), forget_files)
            raise StoreDamagedError(f"{error.message}; send the data set again") from None

    def _holds(self, job: str, since: float) -> bool:
        unfinished = self.is_unfinished(job)
        # With no job yet, its submission may be under way.
        return time.time() < since + ABANDONED_AFTER_SECONDS if unfinished is None else unfinished

    def _describe(self, data_set: str, entry: Entry, warnings: list[str]) -> pb.DataSetInfo:
        with self.staging() as folder:
            self._fetch(data_set, entry["files"][MANIFEST], folder / MANIFEST)
            info = Manifest.read(folder).describe()
        info.MergeFrom(_summary(data_set, entry))
        info.warnings.extend(warnings)
        return info


class _Copy:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.fetching = threading.Lock()


def check_access(data_set: str, caller: Identity) -> None:
    caller.check_name(data_set, "data set")
    if not caller.sees(_prefix_of(data_set)):  # Too short to be one of its own, as by a typo.
        _existing(data_set, None)


def _prefix_of(data_set: str) -> str:
    """Or a prefix such as "a" would reach the digests that happen to start with it."""
    return data_set[:-_DIGEST_LENGTH]


def _existing(data_set: str, entry: Entry | None) -> Entry:
    if not entry:
        raise DataSetNotFoundError(f"the store has no data set {data_set[:96]!r}; send its file")
    return entry


def _summary(data_set: str, entry: Entry) -> pb.DataSetInfo:
    info = pb.DataSetInfo(
        id=data_set,
        kind=kind_named(entry["kind"]),
        rows=entry["rows"],
        label=entry["label"],
        source=entry["source"],
        size_bytes=sum(Blob.parse(blob).size for blob in entry["files"].values()),
    )
    info.create_time.FromNanoseconds(int(entry["created"] * 1e9))
    return info


def _file_key(sha256: str, options: pb.DataSetOptions) -> str:
    return _digest([FORMAT, sha256.lower(), MessageToDict(options)])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def _blobs_of(entry: Entry) -> Iterable[str]:
    return entry["files"].values()
