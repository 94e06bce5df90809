"""Every way in which a job's record changes. Each function edits a Job in place.

They run inside a change to the record, so what one checks still holds when it is written.
"""

from collections.abc import Collection, Mapping, Sequence

from outboard.errors import OutboardError, RuntimeCrashedError, WrongJobStateError
from outboard.pytorch.v1 import jobs_pb2 as pb
from outboard_workers.jobs.record_pb2 import Claim, Job

MAX_TRIES = 5  # Limit: A job's crashes in a row, with no new checkpoint between
#: A replica's death is rarely the job's fault, but one that exhausts a pod's memory takes it along.
MAX_REPLICAS_LOST = 20  # Limit: Times in a row that a job may lose its last replica, likewise


class FencedError(Exception):
    """The member has lost its claim, and may change nothing."""


def claim_of(job: Job, member: str) -> Claim:
    for claim in job.members:
        if claim.id == member:
            return claim
    raise FencedError


def joined(job: Job) -> list[str]:
    return [claim.id for claim in job.members if claim.joined]


def has_room(job: Job, claim: Claim) -> bool:
    if job.status.state or not job.members:
        return not job.status.state
    return (
        len(job.members) < job.status.spec.replicas
        and not (job.result or job.status.stopped)
        and all(set(each.key_checks) & set(claim.key_checks) for each in job.members)
        and all(each.replica != claim.replica for each in job.members)
    )


def add_claim(job: Job, job_id: str, claim: Claim) -> bool:
    if fits := job.status.id == job_id and has_room(job, claim):
        job.members.append(claim)
    return fits


def set_key_checks(job: Job, member: str, checks: Sequence[bytes]) -> None:
    for claim in job.members:
        if claim.id == member:
            claim.key_checks[:] = checks


def join(job: Job, member: str) -> None:
    """The order of the members is that of their joining."""
    if not (claim := claim_of(job, member)).joined:
        again = Claim(joined=True)
        again.MergeFrom(claim)
        job.members.remove(claim)
        job.members.append(again)
        next_generation(job)


def leave(job: Job, members: Collection[str]) -> None:
    before = joined(job)
    for claim in [each for each in job.members if each.id in members]:
        job.members.remove(claim)
    if joined(job) != before:
        next_generation(job)


def evict(job: Job, members: Collection[str]) -> None:
    """Those whose replicas have gone silent."""
    had_members = bool(job.members)
    leave(job, members)
    if had_members and not job.members:
        job.replicas_lost += 1
        if job.replicas_lost >= MAX_REPLICAS_LOST:
            cause = (
                f"the replica that ran the job went silent {job.replicas_lost} times in a row; "
                "see whether the job takes more memory than a replica has"
            )
            fail(job, RuntimeCrashedError(cause))


def crash(job: Job, member: str, error: OutboardError) -> None:
    """While another member trains on, the fault may be this replica's, and costs no try."""
    claim_of(job, member)
    leave(job, [member])
    if joined(job):
        return
    job.status.crashes += 1
    job.status.error.CopyFrom(pb.JobError(reason=error.reason, message=error.message))
    if job.status.crashes >= MAX_TRIES:
        cause = f"the job crashed {MAX_TRIES} times in a row; the last time, {error.message}"
        fail(job, OutboardError.from_reason(error.reason, cause, {}))


def regroup(job: Job, member: str, generation: int, step: int) -> None:
    claim_of(job, member)
    if generation != job.generation:
        return
    if job.HasField("regrouped_at") and step <= job.regrouped_at and len(joined(job)) > 1:
        leave(job, joined(job)[1:])  # All are alive, and cannot reach each other.
    else:
        next_generation(job)
        job.regrouped_at = step


def next_generation(job: Job) -> None:
    job.generation += 1
    job.rendezvous_version = 0
    job.rendezvous_state = job.rendezvous_signature = b""
    job.ClearField("regrouped_at")


def set_checkpoint(job: Job, status: pb.JobStatus, files: Mapping[str, str]) -> None:
    """``status`` is the job's own, with the checkpoint's progress."""
    is_further = status.step > job.status.checkpoint_step
    job.status.CopyFrom(status)
    job.status.checkpoint_step = status.step
    job.checkpoint.clear()
    job.checkpoint.update(files)
    if is_further:
        _forget_crashes(job)


def set_result(job: Job, member: str, status: pb.JobStatus, files: Mapping[str, str]) -> None:
    """The job ends with this, unless the member has yet to publish it."""
    if not status.step and status.stopped:
        cancel(job)
        return
    job.status.CopyFrom(status)
    job.result.update(files)
    _forget_crashes(job)
    leave(job, [claim.id for claim in job.members if claim.id != member])
    spec, validation = status.spec, status.validation
    if spec.publish and spec.HasField("min_score"):
        if not validation.HasField("score"):
            job.status.not_published = "it has no validation score to compare with min_score"
        elif not validation.score >= spec.min_score:
            job.status.not_published = (
                f"its validation score, {validation.score:.6g}, is below the min_score of "
                f"{spec.min_score:g}"
            )
    if job.status.not_published or not spec.publish:
        _end(job, pb.JOB_STATE_SUCCEEDED)


def set_published(job: Job, member: str, version: int) -> None:
    claim_of(job, member)
    job.status.published_version = version
    _forget_crashes(job)
    _end(job, pb.JOB_STATE_SUCCEEDED)


def set_lr(job: Job, lr: float) -> None:
    if job.status.state or job.result:
        raise WrongJobStateError(f"the job {job.status.name!r} has finished training")
    job.lr_changes += 1
    job.lr = lr


def stop(job: Job) -> None:
    if not (job.status.state or job.result):
        job.status.stopped = True
        if not (job.checkpoint or joined(job)):
            cancel(job)


def cancel(job: Job) -> None:
    if not (job.status.state or job.result):
        _end(job, pb.JOB_STATE_CANCELLED)


def fail(job: Job, error: OutboardError) -> None:
    job.status.error.CopyFrom(pb.JobError(reason=error.reason, message=error.message))
    _end(job, pb.JOB_STATE_FAILED)


def delete(job: Job) -> str:
    """Returns the id that it had."""
    if not job.status.state:
        raise WrongJobStateError(
            f"the job {job.status.name!r} has not ended; cancel it, or wait for it"
        )
    job_id = job.status.id
    job.Clear()
    return job_id


def _forget_crashes(job: Job) -> None:
    job.status.crashes = job.replicas_lost = 0
    job.status.ClearField("error")


def _end(job: Job, state: pb.JobState.ValueType) -> None:
    job.status.state = state
    job.status.end_time.GetCurrentTime()
    leave(job, [claim.id for claim in job.members])
    job.model.clear()
    job.checkpoint.clear()
