"""One claim on one job, and all that its holder may ask of the store.

Every change checks the claim in the record that it replaces. So a member that was frozen, evicted
and woken can commit nothing, however long after its last look the write arrives.
"""

import logging
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from outboard.errors import (
    OutboardError,
    StoreDamagedError,
    StoreUnavailableError,
)
from outboard.pytorch.v1.jobs_pb2 import JobStatus
from outboard_workers.jobs.front import transitions
from outboard_workers.jobs.front.keys import Keyring
from outboard_workers.jobs.front.progress import advanced
from outboard_workers.jobs.front.storage import JobRecord, referred_to
from outboard_workers.jobs.front.transitions import FencedError, claim_of
from outboard_workers.jobs.member_pb2 import Rendezvous
from outboard_workers.jobs.record_pb2 import Job
from outboard_workers.store.blobs import Blob

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 2.0


class _DroppedError(Exception):
    """A file that the last checkpoint had, and that was not sent again, has gone with it."""


def _signed(job: Job) -> tuple[object, ...]:
    return job.generation, job.rendezvous_version, job.rendezvous_state


class Membership:
    """Each method waits out a store that is down, and raises FencedError once the claim is lost."""

    def __init__(self, record: JobRecord, job_id: str, member: str, keys: Keyring) -> None:
        self.record = record
        self.job_id = job_id
        self.id = member
        #: Set when the claim is lost, or the worker is closing.
        self.over = threading.Event()
        self._keys = keys
        self._blobs = record.blobs(job_id)

    def is_active(self) -> bool:
        """Asks the store. With this it is a Caller, on whose behalf a result is published."""
        with suppress(FencedError):
            return bool(self.current())
        return False

    def invocation_metadata(self) -> tuple[()]:
        return ()

    def current(self) -> Job:
        claim_of(job := self.patiently(self.record.poll), self.id)
        return job

    def patiently(self, attempt: Callable[[], T]) -> T:
        pause = _FIRST_PAUSE_SECONDS
        while not self.over.is_set():
            try:
                return attempt()
            except StoreUnavailableError as error:
                if pause == _FIRST_PAUSE_SECONDS:
                    log.warning("the job %r waits: %s", self.record.name, error.message)
            self.over.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise FencedError

    def change(self, edit: Callable[[Job], Any]) -> Any:
        def fenced(job: Job) -> Any:
            claim_of(job, self.id)
            return edit(job)

        change_id = secrets.token_hex()
        return self.patiently(lambda: self.record.change(fenced, change_id))

    def download(self, files_of: Callable[[Job], Mapping[str, str]], folder: Path) -> bool:
        """Whether there are any. They are asked for again if a commit replaces them meanwhile."""
        while files := dict(files_of(self.current())):
            try:
                self.patiently(lambda: self.record.download(self.job_id, files, folder))
            except StoreDamagedError:
                if files == dict(files_of(self.current())):
                    raise
                for name in files:
                    (folder / name).unlink(missing_ok=True)
            else:
                return True
        return False

    def commit_checkpoint(self, progress: JobStatus, files: Mapping[str, Path]) -> None:
        def edit(job: Job, blobs: Mapping[str, str]) -> None:
            if progress.step >= job.status.step and not job.result:
                transitions.set_checkpoint(job, advanced(job.status, progress), blobs)

        self._commit(files, edit)

    def commit_result(self, progress: JobStatus, files: Mapping[str, Path]) -> None:
        def edit(job: Job, blobs: Mapping[str, str]) -> None:
            if not job.result:
                transitions.set_result(job, self.id, advanced(job.status, progress), blobs)

        self._commit(files, edit)

    def add_keys(self, keys: Keyring) -> None:
        """Those of new tokens, so that a replica that never had the old ones can join."""
        self._keys.add(keys)
        checks = self._keys.checks
        if any(c.id == self.id and c.key_checks != checks for c in self.record.job.members):
            self.record.change(lambda job: transitions.set_key_checks(job, self.id, checks))

    def rendezvous(self) -> Rendezvous:
        """The process unpickles the state, so it gets none that a member did not sign."""
        job = self.current()
        if job.rendezvous_state and not self._keys.verify(job.rendezvous_signature, *_signed(job)):
            log.error("the job %r has a rendezvous state with a bad signature", self.record.name)
            self.change(transitions.next_generation)
            return self.rendezvous()
        return Rendezvous(
            generation=job.generation, version=job.rendezvous_version, state=job.rendezvous_state
        )

    def swap_rendezvous(self, wanted: Rendezvous) -> bool:
        def edit(job: Job) -> bool:
            if (job.generation, job.rendezvous_version) != (wanted.generation, wanted.version):
                return False
            job.rendezvous_version += 1
            job.rendezvous_state = wanted.state
            job.rendezvous_signature = self._keys.sign(*_signed(job))
            return True

        return bool(self.change(edit))

    def _commit(
        self, files: Mapping[str, Path], edit: Callable[[Job, Mapping[str, str]], None]
    ) -> None:
        fresh = {name: Blob.of(path, self.id) for name, path in files.items()}
        stored = {blob.sha256: blob for blob in map(Blob.parse, self.current().checkpoint.values())}
        blobs = {name: stored.get(blob.sha256, blob) for name, blob in fresh.items()}
        try:
            self._upload_and_change(files, blobs, {*stored.values()}, edit)
        except _DroppedError:
            self._commit(files, edit)

    def _upload_and_change(
        self,
        files: Mapping[str, Path],
        blobs: Mapping[str, Blob],
        stored: set[Blob],
        edit: Callable[[Job, Mapping[str, str]], None],
    ) -> None:
        new = {blob: files[name] for name, blob in blobs.items() if blob not in stored}
        suspects = {str(blob) for blob in new}

        def check() -> None:
            if self.over.is_set():
                raise FencedError

        def refer(job: Job) -> None:
            if {str(blob) for blob in blobs.values() if blob in stored} - referred_to(job):
                raise _DroppedError
            suspects.update(job.checkpoint.values())
            edit(job, {name: str(blob) for name, blob in blobs.items()})

        try:
            for blob, path in new.items():
                self.patiently(lambda: self._blobs.put(blob, path, check))  # noqa: B023
            self.change(refer)
        except FencedError:
            # If the worker is closing instead, its last write may yet arrive.
            if any(claim.id == self.id for claim in self.record.job.members):
                suspects.clear()
            raise
        finally:
            with suppress(OutboardError):  # They then go when the job ends.
                self._blobs.delete(map(Blob.parse, suspects - referred_to(self.record.job)))
