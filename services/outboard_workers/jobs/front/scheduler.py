"""Which jobs this replica works on. Every replica runs the same loop, and none is in charge.

Jobs that nobody runs come first, in the order of their submission. Only then does a replica with a
free slot join one that others run, and it leaves that one again when another job is waiting.
"""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from outboard.errors import OutboardError, StoreUnavailableError
from outboard.pytorch.v1 import jobs_pb2 as pb
from outboard_workers.core.front.calls import explain
from outboard_workers.core.front.metrics import Reading
from outboard_workers.jobs.front import progress, transitions
from outboard_workers.jobs.front.attempt import Attempt
from outboard_workers.jobs.front.facilities import Facilities, data_sets_of
from outboard_workers.jobs.front.heartbeats import Heartbeats
from outboard_workers.jobs.front.membership import Membership
from outboard_workers.jobs.front.storage import JobRecord, Storage
from outboard_workers.jobs.record_pb2 import Claim, Heartbeat, Job

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 600.0
#: After a failed attempt, a replica leaves the job to others for a time that grows by this factor.
_FIRST_PAUSE_SECONDS, _PAUSE_FACTOR, _LONGEST_PAUSE_SECONDS = 0.25, 3, 300.0
#: Each vain try to join a group holds the group up, so the pause after one starts longer.
_PAUSE_AFTER_EXCLUSION_SECONDS = 10.0
_ENDS = {
    pb.JOB_STATE_SUCCEEDED: "succeeded",
    pb.JOB_STATE_FAILED: "failed",
    pb.JOB_STATE_CANCELLED: "cancelled",
}
_OUTCOMES = (*_ENDS.values(), "crashed", "left")


@dataclass(frozen=True)
class _Pause:
    seconds: float = 0.0
    until: float = 0.0
    checkpoint_step: int = 0


class Scheduler:
    def __init__(self, storage: Storage, facilities: Facilities) -> None:
        self._storage = storage
        self._facilities = facilities
        self._settings = settings = facilities.settings
        self._heartbeats = Heartbeats(storage.objects, storage.folder, settings.job_timeout)
        #: By the job's id.
        self._attempts: dict[str, Attempt] = {}
        self._pauses: dict[str, _Pause] = {}
        self._waiting_since: dict[str, float] = {}
        #: The names of jobs whose unused files are to be deleted, by id.
        self._untidy: dict[str, str] = {}
        self._problems: set[str] = set()
        self._past_steps = 0
        self._outcomes = dict.fromkeys(_OUTCOMES, 0)
        self._counting = threading.Lock()
        self._draining = False
        self._claiming = threading.Lock()
        self._woken = threading.Event()
        self._tidy_wanted = threading.Event()
        self._closed = threading.Event()
        self._beating = threading.Thread(
            target=self._heartbeats.beat_until,
            args=(self._closed, self._heartbeat),
            name="job-heartbeats",
            daemon=True,
        )

    def readings(self) -> Iterator[Reading]:
        unfinished, now = len(self._storage.queue.records.newest.document), time.monotonic()
        waited = now - min(self._waiting_since.values(), default=now)
        with self._counting:
            steps = self._past_steps + sum(each.steps for each in list(self._attempts.values()))
            outcomes = [({"outcome": each}, count) for each, count in self._outcomes.items()]
        yield Reading("jobs_unfinished", "Queued and running jobs in the store.", unfinished)
        yield Reading("job_wait_seconds", "The longest that a job has waited for a slot.", waited)
        yield Reading("job_slots", "The most jobs that it works on.", self._settings.job_slots)
        yield Reading("job_slots_used", "The jobs that this replica works on.", len(self._attempts))
        yield Reading("job_steps", "Training steps that it took part in.", steps, "counter")
        yield Reading("job_attempts", "How its work on a job ended.", outcomes, "counter")

    def start(self) -> None:
        threading.Thread(target=self._run, name="job-scheduler", daemon=True).start()
        threading.Thread(target=self._tidy, name="job-sweep", daemon=True).start()
        if not self._storage.objects.temporary:
            self._beating.start()

    def notice(self, job: Job) -> None:
        """A client has changed it. One that has ended may be too far down the queue to be seen."""
        if job.status.state:
            self._collect_later(job.status.id, job.status.name)
        self._woken.set()

    def hand_over(self) -> bool:
        """Take no more jobs, and leave the others at their next step. Whether that is done."""
        self._draining = True
        if self._storage.objects.temporary:  # Nobody could take them up.
            return True
        for attempt in list(self._attempts.values()):
            attempt.leave()
        return not (self._attempts or self._claiming.locked())

    def close(self) -> None:
        self._closed.set()
        for event in (self._woken, self._tidy_wanted):
            event.set()
        for attempt in list(self._attempts.values()):
            attempt.abort()
        if self._beating.is_alive():
            self._beating.join(self._heartbeats.interval)

    def describe(self, job: Job) -> pb.JobStatus:
        attempt = self._attempts.get(job.status.id)
        if attempt and attempt.timeline.step and attempt.membership.id in transitions.joined(job):
            return progress.describe(job, [attempt.timeline.now()])
        return progress.describe(job, self._heartbeats.progress_of(job.members))

    def release_data(self, ended: Job) -> None:
        for data_set in data_sets_of(ended.request):
            self._facilities.data_sets.release(data_set, ended.status.name)

    def _heartbeat(self) -> Heartbeat:
        attempts = list(self._attempts.values())
        return Heartbeat(progress={each.membership.id: each.timeline.now() for each in attempts})

    def _run(self) -> None:
        while not self._closed.is_set():
            self._woken.clear()
            began, problems, busy = time.monotonic(), set[str](), True
            try:
                busy = self._look(problems)
            except Exception as error:
                self._heartbeats.forget_silences()
                problems.add(f"jobs are not being scheduled: {explain(error).message}")
            for problem in problems if not self._problems else ():
                log.warning("%s", problem)
            self._problems = problems
            interval = self._heartbeats.interval if busy else self._settings.store_poll
            pauses = (each.until for each in list(self._pauses.values()) if each.until > began)
            self._woken.wait(min([began + interval, *pauses]) - time.monotonic())

    def _look(self, problems: set[str]) -> bool:
        """Whether any job has yet to end."""
        for attempt in (attempts := list(self._attempts.values())):
            attempt.watch_process(self._heartbeats.timeout)
        for attempt in attempts:
            attempt.membership.record.poll()
            attempt.follow()
            attempt.membership.add_keys(self._facilities.keys.of(attempt.membership.job_id))
        records = {each.membership.job_id: each.membership.record for each in attempts}
        records.update(self._head_of_queue(records, problems))
        self._evict(records)
        waiting = {key: record for key, record in records.items() if not record.job.members}
        for job_id, record in (*waiting.items(), *records.items()):
            self._claim(job_id, record)
        self._make_room(waiting)
        return bool(records)

    def _head_of_queue(
        self, polled: dict[str, JobRecord], problems: set[str]
    ) -> Iterator[tuple[str, JobRecord]]:
        """As far as one waiting job past those that there are slots for, however long it is."""
        queue, waiting = self._storage.queue.poll(), 0
        for job_id in self._pauses.keys() - queue.keys():
            del self._pauses[job_id]
        for job_id, name in queue.items():
            if job_id in polled:
                continue
            try:
                job = (record := self._storage.record(name)).poll()
            except StoreUnavailableError:
                raise
            except OutboardError as error:  # One bad record must not hold up the other jobs.
                problems.add(f"the job {name!r} is passed over: {error.message}")
                continue
            if job.status.id != job_id or job.status.state:
                self._collect_later(job_id, name)
                continue
            yield job_id, record
            waiting += not (job.members or self._is_paused(job_id))
            if waiting > self._settings.job_slots - len(self._attempts):
                return

    def _evict(self, records: dict[str, JobRecord]) -> None:
        claims = [claim for record in records.values() for claim in record.job.members]
        lapsed, replica = self._heartbeats.lapsed(claims), self._heartbeats.replica
        for job_id, record in records.items():
            attempt = self._attempts.get(job_id)
            # A claim of this replica's may have been written after its writer had given up.
            unused = [
                claim.id
                for claim in record.job.members
                if claim.replica == replica and not (attempt and attempt.membership.id == claim.id)
            ]
            if unused:
                record.change(lambda job: transitions.leave(job, unused))  # noqa: B023
            if any(claim.id in lapsed for claim in record.job.members):
                record.change(lambda job: transitions.evict(job, lapsed))
                log.warning("a replica of the job %r has gone silent, and is evicted", record.name)
                self._collect_later(job_id, record.name)
                if attempt:
                    attempt.follow()

    def _claim(self, job_id: str, record: JobRecord) -> None:
        with self._claiming:
            if self._draining or len(self._attempts) >= self._settings.job_slots:
                return
            if job_id in self._attempts or self._is_paused(job_id):
                return
            keys = self._facilities.keys.of(job_id)
            claim = Claim(
                id=secrets.token_hex(8),
                replica=self._heartbeats.replica,
                timeout_seconds=self._heartbeats.timeout,
                key_checks=keys.checks,
            )
            if transitions.has_room(record.job, claim) and record.change(
                lambda job: transitions.add_claim(job, job_id, claim)
            ):
                attempt = Attempt(Membership(record, job_id, claim.id, keys), self._facilities)
                self._attempts[job_id] = attempt
                try:
                    threading.Thread(target=self._attempt, args=(attempt,), daemon=True).start()
                except RuntimeError:
                    del self._attempts[job_id]
                    raise

    def _attempt(self, attempt: Attempt) -> None:
        job_id, record = attempt.membership.job_id, attempt.membership.record
        ended_as = "crashed"
        try:
            outcome = attempt.run()
            ended_as = _ENDS.get(record.job.status.state, "crashed" if outcome.failed else "left")
            if outcome.failed:
                before = self._pauses.get(job_id, _Pause())
                step = record.job.status.checkpoint_step
                if outcome.trained and step > before.checkpoint_step:
                    before = _Pause()
                excluded = not outcome.trained and transitions.joined(record.job)
                least = _PAUSE_AFTER_EXCLUSION_SECONDS if excluded else _FIRST_PAUSE_SECONDS
                seconds = min(max(_PAUSE_FACTOR * before.seconds, least), _LONGEST_PAUSE_SECONDS)
                self._pauses[job_id] = _Pause(seconds, time.monotonic() + seconds, step)
        finally:
            with self._counting:
                self._outcomes[ended_as] += 1
                self._past_steps += attempt.steps
                del self._attempts[job_id]
            self._woken.set()

    def _is_paused(self, job_id: str) -> bool:
        return time.monotonic() < self._pauses.get(job_id, _Pause()).until

    def _make_room(self, waiting: dict[str, JobRecord]) -> None:
        """For a job that no replica has had a slot for, leave one that goes on without this one."""
        now = time.monotonic()
        self._waiting_since = {
            job_id: self._waiting_since.get(job_id, now)
            for job_id, record in waiting.items()
            if not (record.job.members or record.job.status.state or self._is_paused(job_id))
        }
        attempts = list(self._attempts.values())
        if min(self._waiting_since.values(), default=now) > now - self._heartbeats.timeout / 2:
            return
        if len(attempts) < self._settings.job_slots or any(each.leaving for each in attempts):
            return
        for attempt in attempts:
            if attempt.membership.id in transitions.joined(attempt.membership.record.job)[1:]:
                attempt.leave()
                return

    def _collect_later(self, job_id: str, name: str) -> None:
        self._untidy[job_id] = name
        self._tidy_wanted.set()

    def _tidy(self) -> None:
        """Deleting may take long, so it has a thread of its own."""
        sweep_at = time.monotonic()
        while not self._closed.is_set():
            self._tidy_wanted.clear()
            try:
                ended = []
                for job_id in list(self._untidy):  # Each look adds those still in the queue again.
                    (record := self._storage.record(self._untidy.pop(job_id))).collect(job_id)
                    if (job := record.job).status.id != job_id or job.status.state:
                        ended.append(job_id)
                    if job.status.id == job_id and job.status.state:
                        self.release_data(job)
                if ended:
                    self._storage.queue.remove(ended)
                if time.monotonic() >= sweep_at:
                    sweep_at = time.monotonic() + _SWEEP_SECONDS
                    self._storage.sweep()
                    self._heartbeats.sweep()
            except Exception as error:
                log.warning("jobs' unused files stay for now: %s", explain(error).message)
            self._tidy_wanted.wait(sweep_at - time.monotonic())
