"""JobService."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from outboard.errors import (
    InvalidArgumentError,
    LeaseRequiredError,
    OutboardError,
    StoreUnavailableError,
    WrongJobStateError,
)
from outboard.pytorch.v1 import jobs_pb2 as pb
from outboard.v1.transfer_pb2 import TransferHeader
from outboard.wire import chunks
from outboard.wire.methods import method_for
from outboard_workers.core.front import audit
from outboard_workers.core.front.calls import Caller, Waiters
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.core.front.relay import Relay, lease_id
from outboard_workers.jobs.front import transitions
from outboard_workers.jobs.front.facilities import Facilities
from outboard_workers.jobs.front.progress import abridge
from outboard_workers.jobs.front.scheduler import Scheduler
from outboard_workers.jobs.front.storage import JobRecord, Storage
from outboard_workers.jobs.front.submission import Submissions
from outboard_workers.jobs.record_pb2 import Job
from outboard_workers.serving.front.repository import check_name
from outboard_workers.store.blobs import Blob

_WATCH_SECONDS = 0.1
_WATCH_POLL_SECONDS = 0.5
_WATCHED_JOBS = 128


class Service:
    """Each method is named after its RPC."""

    def __init__(
        self, storage: Storage, scheduler: Scheduler, facilities: Facilities, relay: Relay
    ) -> None:
        self._identify = facilities.identify
        self._storage = storage
        self._scheduler = scheduler
        self._relay = relay
        self._submissions = Submissions(storage, facilities)
        # However many watch a job, its status is put together once in each tick.
        self._watched = lru_cache(_WATCHED_JOBS)(
            lambda record, _tick: scheduler.describe(record.find(_WATCH_POLL_SECONDS))
        )

    def submit_job(self, request: pb.SubmitJobRequest, caller: Caller) -> pb.SubmitJobResponse:
        def run(lease: RuntimeProcess | None, waiters: Waiters) -> bytes:
            job = self._submissions.submit(request, lease, self._identify(caller), waiters)
            self._scheduler.notice(job)
            return pb.SubmitJobResponse(status=self._scheduler.describe(job)).SerializeToString()

        method = method_for(type(request))
        if not (request.HasField("handle") or request.file.HasField("handle")):
            return pb.SubmitJobResponse.FromString(run(None, Waiters([caller])))
        if not lease_id(method, caller.invocation_metadata()):
            raise LeaseRequiredError("a model's handle needs the header of its lease")
        return pb.SubmitJobResponse.FromString(self._relay.on_lease(method, caller, run))

    def get_job(self, request: pb.GetJobRequest, caller: Caller) -> pb.GetJobResponse:
        job = self._record(request, caller).find()
        return pb.GetJobResponse(status=self._scheduler.describe(job))

    def list_jobs(self, request: pb.ListJobsRequest, caller: Caller) -> pb.ListJobsResponse:
        sees = self._identify(caller).sees
        seen = (job for job in self._storage.summaries() if sees(job.status.name))
        jobs = [job for job in seen if job.status.name.startswith(request.prefix)]
        jobs.sort(key=lambda job: job.status.submit_time.ToNanoseconds())
        response = pb.ListJobsResponse(jobs=map(self._scheduler.describe, jobs))
        for status in response.jobs:
            abridge(status)
        return response

    def watch_job(self, request: pb.WatchJobRequest, caller: Caller) -> Iterator[bytes]:
        record, sent = self._record(request, caller), pb.JobStatus()
        status = self._scheduler.describe(record.find())
        while caller.is_active():
            self._identify(caller).check_name(request.name, "job")  # Its token may have changed.
            if status != sent:
                yield pb.WatchJobResponse(status=(sent := status)).SerializeToString()
            if status.state not in (pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING):
                return
            time.sleep(_WATCH_SECONDS)
            with suppress(StoreUnavailableError):  # The job waits it out, and so does its watcher.
                status = self._watched(record, time.monotonic() // _WATCH_SECONDS)
            if status.id != sent.id:
                raise record.not_found()

    def set_job_learning_rate(
        self, request: pb.SetJobLearningRateRequest, caller: Caller
    ) -> pb.SetJobLearningRateResponse:
        if not (math.isfinite(request.lr) and request.lr >= 0):
            raise InvalidArgumentError(f"a rate must be finite and not negative, not {request.lr}")
        change_id = request.request_id and f"rate {request.request_id}"
        edit = partial(transitions.set_lr, lr=request.lr)
        status = self._change(request, caller, "adjust-job", edit, change_id, lr=request.lr)
        return pb.SetJobLearningRateResponse(status=status)

    def stop_job(self, request: pb.StopJobRequest, caller: Caller) -> pb.StopJobResponse:
        return pb.StopJobResponse(
            status=self._change(request, caller, "stop-job", transitions.stop)
        )

    def cancel_job(self, request: pb.CancelJobRequest, caller: Caller) -> pb.CancelJobResponse:
        status = self._change(request, caller, "cancel-job", transitions.cancel)
        return pb.CancelJobResponse(status=status)

    def delete_job(self, request: pb.DeleteJobRequest, caller: Caller) -> pb.DeleteJobResponse:
        identity, record = self._identify(caller), self._record(request, caller)
        if (before := record.poll()).status.state:
            self._scheduler.release_data(before)
        change_id = request.request_id and f"delete {request.request_id}"
        job_id = record.change(_if_found(record, transitions.delete), change_id)
        audit.record(identity, "delete-job", job=record.name)
        with suppress(OutboardError):  # A sweep then does it.
            record.collect(job_id)
        return pb.DeleteJobResponse()

    def download_job_result(
        self, request: pb.DownloadJobResultRequest, caller: Caller
    ) -> Iterator[bytes]:
        if (kind := request.format or "bundle") not in ("bundle", "safetensors"):
            raise InvalidArgumentError(
                f"a job's result is a 'bundle' or 'safetensors', not {kind[:64]!r}"
            )
        if not (job := (record := self._record(request, caller)).find()).result:
            state = pb.JobState.Name(self._scheduler.describe(job).state)
            raise WrongJobStateError(
                f"the job {record.name!r} has no result; its state is "
                + state.removeprefix("JOB_STATE_").lower()
            )
        parts = record.blobs(job.status.id).read(blob := Blob.parse(job.result[kind]))
        pieces = (piece for part in parts for piece in chunks.split(memoryview(part)))
        yield from chunks.send(TransferHeader(size=blob.size), pieces)

    def _record(self, request: Any, caller: Caller) -> JobRecord:
        check_name(request.name, "a job")
        self._identify(caller).check_name(request.name, "job")
        return self._storage.record(request.name)

    def _change(
        self,
        request: Any,
        caller: Caller,
        action: str,
        edit: Callable[[Job], None],
        change_id: str = "",
        **details: object,
    ) -> pb.JobStatus:
        identity, record = self._identify(caller), self._record(request, caller)
        record.change(_if_found(record, edit), change_id)
        audit.record(identity, action, job=record.name, **details)
        self._scheduler.notice(record.job)
        return self._scheduler.describe(record.job)


def _if_found(record: JobRecord, edit: Callable[[Job], Any]) -> Callable[[Job], Any]:
    def checked(job: Job) -> Any:
        if not job.status.id:
            raise record.not_found()
        return edit(job)

    return checked
