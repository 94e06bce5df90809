"""Checks a request, fixes its base model in the store, and queues it, once for each name."""

import hashlib
import math
import secrets
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from google.protobuf.descriptor import FieldDescriptor

from outboard.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    LeaseClosedError,
    LeaseLostError,
    LimitExceededError,
    OutboardError,
    StoreUnavailableError,
)
from outboard.pytorch.v1.jobs_pb2 import JobSpec, SubmitJobRequest
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file
from outboard_workers.core.common import internal_pb2, scratch
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.front import audit
from outboard_workers.core.front.calls import CallerLeftError, Waiters, pauses
from outboard_workers.core.front.identity import Identity
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.datasets.front.stored import check_access
from outboard_workers.jobs.front.facilities import MODEL, Facilities, data_sets_of
from outboard_workers.jobs.front.storage import JobRecord, Storage
from outboard_workers.jobs.member_pb2 import Plan
from outboard_workers.jobs.record_pb2 import Job
from outboard_workers.serving.front.repository import check_name
from outboard_workers.serving.front.settings import Config
from outboard_workers.store.blobs import Blob

MAX_OPEN_JOBS = 1000  # Limit: Jobs that are queued or running (LIMIT_EXCEEDED)
MAX_REPLICAS = 64  # Limit: A job's `replicas` (INVALID_ARGUMENT)
MAX_SPEC_BYTES = 1 << 20  # Limit: A job's request, without its model (LIMIT_EXCEEDED)
#: Each loads a model.
_CHECKS_AT_ONCE = 2


class Submissions:
    def __init__(self, storage: Storage, facilities: Facilities) -> None:
        self._storage = storage
        self._facilities = facilities
        self._checks = threading.Semaphore(_CHECKS_AT_ONCE)

    def submit(
        self,
        request: SubmitJobRequest,
        lease: RuntimeProcess | None,
        caller: Identity,
        waiters: Waiters,
    ) -> Job:
        _check_request(request)
        _check_access(request, caller)
        record = self._storage.record(request.name)
        folder = Path(tempfile.mkdtemp(dir=self._facilities.host.scratch))
        try:
            model = _receive_model(request, folder / MODEL, lease, waiters)
            job = Job(request=request.spec, owner=caller.name, requested_model=model)
            if not record.poll().status.id:
                self._check_room(caller)
                self._create(record, job, folder, caller, waiters)
        finally:
            scratch.remove(folder)
        stored = record.find()
        _check_same(stored, job)
        if not stored.status.state:  # Also for a repeat, as the first may have died just here.
            self._storage.queue.add(stored.status.id, request.name)
        if stored.status.id == job.status.id:
            self._withdraw_if_over_limit(record, stored, caller)
        return stored

    def _check_room(self, caller: Identity, job_id: str = "") -> None:
        """For another job of the caller's, or for one that is in the queue, given those ahead."""
        if caller.max_jobs is None:
            return
        ahead = takewhile(lambda entry: entry[0] != job_id, self._storage.queue.poll().items())
        open_jobs = 0
        for its_id, name in ahead:
            if caller.sees(name):
                job = self._storage.record(name).poll()
                is_open = job.status.id == its_id and not job.status.state
                open_jobs += is_open and job.owner == caller.name
        if open_jobs >= caller.max_jobs:
            raise LimitExceededError(
                f"the token {caller.name!r} is at its max_jobs of {caller.max_jobs} queued or "
                "running; wait for one to end, or cancel it"
            )

    def _withdraw_if_over_limit(self, record: JobRecord, job: Job, caller: Identity) -> None:
        """Submissions to several replicas may all find room. The queue puts them in one order."""
        try:
            self._check_room(caller, job.status.id)
        except LimitExceededError:
            record.change(lambda now: now.Clear() if now.status.id == job.status.id else None)
            audit.record(caller, "delete-job", job=record.name, cause="max_jobs")
            for data_set in data_sets_of(job.request):
                self._facilities.data_sets.release(data_set, record.name)
            raise

    def _create(
        self, record: JobRecord, job: Job, folder: Path, caller: Identity, waiters: Waiters
    ) -> None:
        """Unless another submission gets there first."""
        if len(self._storage.queue.poll()) >= MAX_OPEN_JOBS:
            raise LimitExceededError(
                f"{MAX_OPEN_JOBS} jobs are queued or running; wait for some, or cancel them"
            )
        status, model = job.status, folder / MODEL
        status.name, status.id = record.name, secrets.token_hex(16)
        status.model = job.requested_model
        if job.requested_model and not model.exists():
            snapshot = self._facilities.hub.fetch(job.requested_model, waiters.present)
            model.mkdir()
            snapshot.copy_to(model)
            status.model = snapshot.source
        plan = self._check(record.name, job.request, model if status.model else None, waiters)
        status.spec.CopyFrom(plan.spec)
        status.steps = plan.steps
        status.warnings.extend(plan.warnings)

        def check() -> None:
            if not waiters.present():
                raise CallerLeftError("the caller left before the job was stored")

        def create(existing: Job) -> None:
            if not existing.status.id:
                check()
                status.submit_time.GetCurrentTime()
                existing.CopyFrom(job)

        blobs, in_doubt = record.blobs(status.id), False
        try:
            for path in filter(Path.is_file, sorted(folder.rglob("*"))):
                job.model[str(path.relative_to(folder))] = str(blob := Blob.of(path))
                blobs.put(blob, path, check)
            for data_set in data_sets_of(job.request):
                self._facilities.data_sets.hold(data_set, record.name)
            record.change(create)
        except StoreUnavailableError:
            in_doubt = True  # The record may yet arrive, so its files are for a sweep to judge.
            raise
        finally:
            if record.job.status.id == status.id:
                audit.record(caller, "submit-job", job=record.name)
            elif not in_doubt:
                with suppress(OutboardError):
                    blobs.delete(map(Blob.parse, job.model.values()))

    def _check(self, name: str, spec: JobSpec, model: Path | None, waiters: Waiters) -> Plan:
        with self._turn(waiters), ExitStack() as cleanup:
            assignment = self._facilities.assign(spec, model, cleanup)
            process = self._facilities.new_process(name)
            cleanup.callback(process.end, LeaseClosedError("the job is checked"))
            request = internal_pb2.CheckJobRequest(assignment=assignment.SerializeToString())
            try:
                reply = process.call_internal(request, Waiters(waiters.callers, grace=0))
            except LeaseLostError as error:  # That reason would tell a client that its lease went.
                raise InvalidArgumentError(f"while the job was checked, {error.message}") from None
        return Plan.FromString(internal_pb2.CheckJobResponse.FromString(reply).plan)

    @contextmanager
    def _turn(self, waiters: Waiters) -> Iterator[None]:
        waits = pauses()
        while not self._checks.acquire(timeout=next(waits)):
            if not waiters.present():
                raise CallerLeftError("the caller left before its turn")
        try:
            yield
        finally:
            self._checks.release()


def _check_request(request: SubmitJobRequest) -> None:
    """What the front itself acts on. The rest is for the job's process to judge."""
    spec = request.spec
    check_name(request.name, "a job")
    if spec.ByteSize() > MAX_SPEC_BYTES:
        raise LimitExceededError(f"a job's request may have at most {MAX_SPEC_BYTES} bytes")
    if not spec.data:
        raise InvalidArgumentError("a job needs data: the id of a data set")
    if spec.loss.weight.HasField("handle") or spec.loss.pos_weight.HasField("handle"):
        raise InvalidArgumentError("a job outlasts any lease, so send its loss's weights by value")
    if spec.HasField("replicas") and not 1 <= spec.replicas <= MAX_REPLICAS:
        raise InvalidArgumentError(
            f"replicas must be from 1 to {MAX_REPLICAS}, not {spec.replicas}"
        )
    if spec.publish:
        check_name(spec.publish, "a model")
        Config().updated(spec.publish_settings)
    elif spec.HasField("min_score") or spec.publish_settings.ByteSize():
        raise InvalidArgumentError(
            "min_score and publish_settings are for a job that publishes; give a name to publish"
        )
    if not math.isfinite(spec.min_score):
        raise InvalidArgumentError(f"min_score must be a finite number, not {spec.min_score}")


def _check_access(request: SubmitJobRequest, caller: Identity) -> None:
    """The job later reads and publishes with no token, so all that it names is checked here."""
    caller.check_name(request.name, "job")
    if request.spec.publish:
        caller.check_name(request.spec.publish, "model")
    for data_set in data_sets_of(request.spec):
        check_access(data_set, caller)


def _receive_model(
    request: SubmitJobRequest, path: Path, lease: RuntimeProcess | None, waiters: Waiters
) -> str:
    """Put a model that came with the request at the path. Returns what tells it from others."""
    if not request.WhichOneof("model"):
        return ""
    if request.HasField("pretrained") or request.file.HasField("hub"):
        if not (name := request.pretrained or request.file.hub):
            raise InvalidArgumentError("the name of the pretrained model is empty")
        return name
    if not lease:
        path.write_bytes(request.file.content)
    elif request.HasField("handle"):
        saving = internal_pb2.SaveBaseModelRequest(model=request.handle, path=str(path))
        saved = internal_pb2.SaveBaseModelResponse.FromString(lease.call_internal(saving, waiters))
        if saved.gpu and not request.spec.options.device:  # It trains where it was.
            request.spec.options.device = saved.gpu
        return saved.digest
    else:
        files = internal_pb2.SaveFilesRequest(files={str(path): request.file})
        lease.call_internal(files, waiters)
    with path.open("rb") as file:
        refuse_wrong_file(file.read(HEAD_BYTES), "the model")
    return f"sha256:{_digest(path)}"


def _digest(path: Path) -> str:
    """An archive's is that of its table of contents, as each client zips a folder differently."""
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as z:
        members = sorted((m.filename, m.file_size, m.CRC) for m in z.infolist() if not m.is_dir())
        return hashlib.sha256(repr(members).encode()).hexdigest()
    return Blob.of(path).sha256


def _check_same(stored: Job, given: Job) -> None:
    differing = [
        field.name
        for field in JobSpec.DESCRIPTOR.fields
        if _value(stored.request, field) != _value(given.request, field)
    ]
    if given.requested_model not in (stored.requested_model, stored.status.model):
        differing.insert(0, "model")
    if differing:
        raise AlreadyExistsError(
            f"the job {stored.status.name!r} exists, and differs in {listing(differing)}; choose "
            "another name, or delete that job"
        )


def _value(spec: JobSpec, field: FieldDescriptor) -> object:
    """A message that is absent equals one that is empty, since libraries differ in that."""
    unset = field.has_presence and not field.message_type and not spec.HasField(field.name)  # type: ignore[arg-type]
    return None if unset else getattr(spec, field.name)
