"""Jobs in the store: the records and files of each, and the queue of those that have not ended.

Each job has records of its own, so the cost of a change does not grow with the number of jobs.
"""

import base64
import hashlib
import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

from outboard.errors import JobNotFoundError, StoreDamagedError, UnsupportedError
from outboard_workers.jobs.front.progress import abridge
from outboard_workers.jobs.record_pb2 import Job
from outboard_workers.store.blobs import Blob, Blobs
from outboard_workers.store.catalog import ABANDONED_AFTER_SECONDS
from outboard_workers.store.objects import Objects, in_parallel
from outboard_workers.store.records import Document, Record, Records, survey

log = logging.getLogger(__name__)

FORMAT = 1
_CACHED_JOBS = 256
_READS_AT_ONCE = 16


class _UnchangedError(Exception):
    """The edit changed nothing, so nothing is written. Its argument is the edit's result."""


class JobRecord:
    """What one name stands for. That is an empty Job before a submission, and after a deletion."""

    def __init__(self, objects: Objects, folder: str, name: str) -> None:
        self.name = name
        self._objects = objects
        self._blobs = f"{folder}/blobs/{_key(name)}"
        self._records = Records(objects, f"{folder}/records/{_key(name)}")
        self._parsed = (0, Job())
        self._polled_at = float("-inf")

    @property
    def job(self) -> Job:
        """As of the last reading. It must not be changed."""
        record, (number, job) = self._records.newest, self._parsed
        if number != record.number:
            self._parsed = (record.number, job := _decode(record.document))
        return job

    def poll(self, max_age: float = 0.0) -> Job:
        if (now := time.monotonic()) >= self._polled_at + max_age:
            self._records.poll()
            self._polled_at = now
        return self.job

    def find(self, max_age: float = 0.0) -> Job:
        if not (job := self.poll(max_age)).status.id:
            raise self.not_found()
        return job

    def not_found(self) -> JobNotFoundError:
        return JobNotFoundError(f"there is no job {self.name!r}")

    def change(self, edit: Callable[[Job], Any], change_id: str = "") -> Any:
        """As ``Records.change``, with an edit that changes the job in place."""

        def edit_document(document: Document) -> tuple[Document, Any]:
            result = edit(job := copy(before := _decode(document)))
            if job == before:
                raise _UnchangedError(result)
            return _encode(job), result

        try:
            return self._records.change(_key(change_id or secrets.token_hex())[:16], edit_document)
        except _UnchangedError as unchanged:
            return unchanged.args[0]

    def blobs(self, job_id: str) -> Blobs:
        return Blobs(self._objects, f"{self._blobs}/{job_id}")

    def download(self, job_id: str, files: Mapping[str, str], folder: Path) -> None:
        for relative, blob in files.items():
            (path := folder / relative).parent.mkdir(parents=True, exist_ok=True)
            self.blobs(job_id).get(Blob.parse(blob), path)

    def collect(self, job_id: str) -> None:
        """Delete the files of a submitted job that it does not refer to, and never can.

        A file's name starts with the id of the member that sent it. They are listed before the
        record is read, so a sender that is not a member then has lost its claim for good.
        """
        listed = self.blobs(job_id).list()
        self._records.read()  # A poll may lag if a replica with a fast clock prunes too soon.
        job = self.job
        kept = referred_to(job) if job.status.id == job_id else set()
        senders = tuple(claim.id for claim in job.members)
        self.blobs(job_id).delete(
            blob for blob in listed if str(blob) not in kept and not blob.upload.startswith(senders)
        )


class Queue:
    """The names of the jobs that have not ended, by id, oldest first.

    It only spares replicas the reading of every job: a job's own record has the truth.
    """

    def __init__(self, objects: Objects, folder: str) -> None:
        self.records = Records(objects, f"{folder}/queue")

    def poll(self) -> Mapping[str, str]:
        return self.records.poll().document

    def add(self, job_id: str, name: str) -> None:
        if job_id not in self.poll():
            self.records.change(secrets.token_hex(8), lambda jobs: ({**jobs, job_id: name}, None))

    def remove(self, ids: Iterable[str]) -> None:
        if gone := self.poll().keys() & set(ids):
            self.records.change(
                secrets.token_hex(8),
                lambda jobs: ({key: name for key, name in jobs.items() if key not in gone}, None),
            )


class Storage:
    def __init__(self, objects: Objects, worker: str) -> None:
        self.objects = objects
        self.folder = folder = f"{worker}/jobs"
        self.queue = Queue(objects, folder)
        self.record = lru_cache(_CACHED_JOBS)(lambda name: JobRecord(objects, folder, name))
        self._summaries: dict[str, tuple[int, Job]] = {}
        self._unreadable: set[str] = set()
        self._listing = threading.Lock()

    def summaries(self) -> list[Job]:
        """Every job, without its history. Only those that changed since the last call are read."""
        with self._listing:
            numbers = survey(self.objects, f"{self.folder}/records")
            known = self._summaries
            stale = [key for key, each in numbers.items() if known.get(key, (0,))[0] < max(each)]

            def read(at: int) -> None:
                number = max(numbers[key := stale[at]])
                try:
                    known[key] = (number, _summary(self._records(key).load(number)))
                except (StoreDamagedError, UnsupportedError) as error:
                    log.error("a job is left out of the list: %s", error.message)
                    self._unreadable.add(key)

            in_parallel(read, len(stale), _READS_AT_ONCE)
            return [job for _, job in known.values() if job.status.id]

    def sweep(self, abandoned_after: float = ABANDONED_AFTER_SECONDS) -> None:
        """Delete old records, and mend what a replica left when it was killed between writes."""
        old = time.time() - abandoned_after
        written: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for path, at in self.objects.list(f"{self.folder}/blobs").items():
            with suppress(ValueError):  # Not ours.
                key, job_id, part = path.split("/")
                written[key, job_id][part] = at
        jobs = {job.status.id: job for job in self.summaries()}
        for job_id, job in jobs.items():
            if not job.status.state:
                self.queue.add(job_id, job.status.name)
        for (key, job_id), parts in written.items():
            if job_id in jobs:
                if {part.rpartition(".")[0] for part in parts} - referred_to(jobs[job_id]):
                    self.record(jobs[job_id].status.name).collect(job_id)
            elif key not in self._unreadable and max(parts.values()) < old:
                self.objects.delete([f"{self.folder}/blobs/{key}/{job_id}/{p}" for p in parts])
        self.queue.records.prune()
        for key, numbers in survey(self.objects, f"{self.folder}/records").items():
            if len(numbers) > 1:
                self._records(key).prune(keep=1)

    def _records(self, key: str) -> Records:
        return Records(self.objects, f"{self.folder}/records/{key}")


def referred_to(job: Job) -> set[str]:
    return {*job.model.values(), *job.checkpoint.values(), *job.result.values()}


def _key(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def _encode(job: Job) -> Document:
    return {"format": FORMAT, "job": base64.b64encode(job.SerializeToString()).decode()}


def _decode(document: Document) -> Job:
    if document.get("format", FORMAT) > FORMAT:
        raise UnsupportedError(
            f"a job in the store has format {document['format']}, and this release reads up to "
            f"{FORMAT}; upgrade the worker"
        )
    return Job.FromString(base64.b64decode(document.get("job", "")))


def _summary(record: Record) -> Job:
    job = _decode(record.document)
    abridge(job.status)
    return Job.FromString(job.SerializeToString())  # A message keeps the memory of what it lost.
