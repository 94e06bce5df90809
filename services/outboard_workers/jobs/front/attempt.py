"""A replica's work on one job, from its claim to its leaving: the process, and the publishing."""

import logging
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from google.protobuf.message import DecodeError

from outboard import errors
from outboard.errors import LeaseClosedError, LeaseLostError, OutboardError
from outboard.pytorch.v1.jobs_pb2 import JobStatus
from outboard.v1.publish_pb2 import PublishRequest
from outboard_workers.core.common import scratch
from outboard_workers.core.common.internal_pb2 import RunJobRequest
from outboard_workers.core.front.calls import CallerLeftError, Waiters, explain
from outboard_workers.core.front.identity import Identity, Role
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.jobs import member_pb2 as pb
from outboard_workers.jobs.front import transitions
from outboard_workers.jobs.front.facilities import MODEL, Facilities
from outboard_workers.jobs.front.membership import Membership
from outboard_workers.jobs.front.progress import Timeline, advanced
from outboard_workers.jobs.front.transitions import FencedError
from outboard_workers.jobs.pipes import Pipes
from outboard_workers.jobs.record_pb2 import Job
from outboard_workers.serving.front.unpacking import Staged

log = logging.getLogger(__name__)

#: Causes that may lie with this replica, or pass. Any other would come again, so it fails the job.
_WORTH_A_RETRY = (
    LeaseLostError,
    errors.DeviceNotFoundError,
    errors.ModelNotReadyError,
    errors.OutOfSpaceError,
    errors.WorkerUnavailableError,
)


@dataclass(frozen=True)
class Outcome:
    #: It crashed, or was evicted.
    failed: bool
    #: It reported a step.
    trained: bool


class Attempt:
    def __init__(self, membership: Membership, facilities: Facilities) -> None:
        self.membership = membership
        self.timeline = Timeline(membership.record.job.status.steps)
        #: It has been asked to hand the job over.
        self.leaving = False
        #: How many it has trained, near enough for a metric.
        self.steps = 0
        self._facilities = facilities
        self._name = membership.record.name
        self._process: RuntimeProcess | None = None
        self._pipes: Pipes | None = None
        self._orders = pb.Orders()
        self._ordering = threading.Lock()
        #: What the front could not do for the process, and killed it for.
        self._failure: Exception | None = None
        self._frozen_since: float | None = None

    def run(self) -> Outcome:
        """Returns when the claim has been given up, or lost."""
        membership, failed = self.membership, False
        folder = None
        try:
            try:
                folder = Path(tempfile.mkdtemp(dir=self._facilities.host.scratch))
                if not membership.current().result:
                    self._train(folder)
                if membership.record.job.result:
                    self._publish(folder)
                else:
                    membership.change(lambda job: transitions.leave(job, [membership.id]))
            except (FencedError, CallerLeftError):
                raise FencedError from None
            except Exception as error:
                failed = True
                self._report(explain(error))
        except FencedError:
            if failed := not (membership.record.job.status.state or membership.record.job.result):
                log.warning("this replica has lost its claim on the job %r", self._name)
        except OutboardError as error:  # The scheduler gives the claim up when it can.
            log.error("the job %r could not be left: %s", self._name, error.message)
        finally:
            membership.over.set()
            if folder:
                scratch.remove(folder)
        return Outcome(failed, self.timeline.step > 0)

    def leave(self) -> None:
        """Have the process commit a checkpoint and end. One that is still loading just ends."""
        self.leaving = True
        self.follow()

    def abort(self) -> None:
        self.membership.over.set()
        self._kill()

    def follow(self) -> None:
        """Act on the record as it was last read."""
        job, member = self.membership.record.job, self.membership.id
        if not any(claim.id == member for claim in job.members):
            self.abort()
        elif job.result or (self.leaving and member not in transitions.joined(job)):
            self._kill()
        else:
            self._send(pb.Reply())

    def watch_process(self, timeout: float) -> None:
        """Enforce its memory quota, and end it if it is frozen, as other members wait for it."""
        if not (process := self._process):
            return
        process.check()
        with suppress(psutil.Error):
            now = time.monotonic()
            is_frozen = psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
            self._frozen_since = (self._frozen_since or now) if is_frozen else None
            if self._frozen_since and now >= self._frozen_since + 0.75 * timeout:
                process.end(errors.RuntimeUnresponsiveError("the job's process was frozen"))

    def _train(self, folder: Path) -> None:
        membership, facilities = self.membership, self._facilities
        spec = membership.current().status.spec
        with ExitStack() as cleanup:
            model = folder / MODEL if membership.download(lambda job: job.model, folder) else None
            assignment = membership.patiently(lambda: facilities.assign(spec, model, cleanup))
            pipes = cleanup.enter_context(closing(Pipes.of_front(folder)))
            self._process = process = facilities.new_process(self._name)
            listener = threading.Thread(target=self._listen, args=(pipes, folder), daemon=True)
            listener.start()
            cleanup.callback(listener.join)
            cleanup.callback(pipes.hang_up)
            cleanup.callback(self._kill)
            start = pb.Start(
                assignment=assignment,
                member=membership.id,
                host=facilities.member_host() if spec.replicas > 1 else "",
                orders=self._orders_in(membership.record.job),
            )
            self._pipes = pipes
            self.follow()
            log.info("the job %r runs in process %d", self._name, process.pid)
            request = RunJobRequest(start=start.SerializeToString(), pipes=str(folder))
            with suppress(LeaseClosedError):  # The front ended it, and knows why.
                process.call_internal(request, Waiters([], waits_until=math.inf))
        if self._failure:
            raise self._failure
        if not (membership.current().result or self.leaving):
            raise OutboardError("the job's process returned with no result")

    def _publish(self, folder: Path) -> None:
        membership, job = self.membership, self.membership.current()
        spec, source = job.status.spec, f"job {self._name} ({membership.job_id})"
        request = PublishRequest(
            name=spec.publish,
            settings=spec.publish_settings if spec.HasField("publish_settings") else None,
            request_id=membership.job_id,
            author="a job",
            source=source,
        )

        def stage(target: Path) -> Staged:
            bundle = {"model.bundle": job.result["bundle"]}
            membership.record.download(membership.job_id, bundle, target)
            return Staged(gpu="" if spec.options.device.lower() == "cpu" else spec.options.device)

        def publish() -> int:
            publishing = self._facilities.publishing
            # The store remembers a request's id for only so many changes.
            if earlier := publishing.version_from(spec.publish, source):
                return earlier
            owner = Identity(
                job.owner or "unknown", Role.USER
            )  # Its name was checked at submission.
            return publishing.publish(request, stage, owner, Waiters([membership])).version

        try:
            version = membership.patiently(publish)
        except CallerLeftError:
            raise
        except OutboardError as error:
            cause = f"the result is kept, but was not published: {error.message}"
            raise OutboardError.from_reason(error.reason, cause, {}) from None
        membership.change(lambda job: transitions.set_published(job, membership.id, version))

    def _report(self, error: OutboardError) -> None:
        log.warning("the job %r: %s: %s", self._name, error.reason, error.message)
        progress = self.timeline.now()
        progress.ClearField("seconds_left")

        def edit(job: Job) -> None:
            if isinstance(error, _WORTH_A_RETRY) or type(error) is OutboardError:
                transitions.crash(job, self.membership.id, error)
            else:
                transitions.fail(job, error)
            if job.status.state and not job.result:  # Its last steps tell most of what went wrong.
                job.status.CopyFrom(advanced(job.status, progress))

        self.membership.change(edit)

    def _listen(self, pipes: Pipes, folder: Path) -> None:
        """Whatever needs the store gets a thread, so that an upload holds up nothing else."""
        with suppress(EOFError, OSError, DecodeError):
            while True:
                request = pb.Request.FromString(pipes.receive())
                if request.HasField("progress"):
                    if before := self.timeline.step:  # The first may follow a checkpoint's steps.
                        self.steps += max(request.progress.step - before, 0)
                    self.timeline.add_progress(request.progress)
                elif request.HasField("epoch"):
                    self.timeline.add_epoch(request.epoch)
                else:
                    threading.Thread(
                        target=self._answer, args=(request, folder), daemon=True
                    ).start()

    def _answer(self, request: pb.Request, folder: Path) -> None:
        process = self._process
        try:
            reply = self._reply_to(request, folder)
            reply.id = request.id
            self._send(reply)
            self.follow()
        except Exception as error:
            if process and not process.failure:
                self._failure = error
            self._kill()

    def _reply_to(self, request: pb.Request, folder: Path) -> pb.Reply:
        membership, timeline = self.membership, self.timeline
        match request.WhichOneof("kind"):
            case "join":
                membership.change(lambda job: transitions.join(job, membership.id))
            case "regroup":
                generation, step = request.regroup.generation, timeline.step
                log.warning("the job %r regroups: %s", self._name, request.regroup.cause)
                membership.change(
                    lambda job: transitions.regroup(job, membership.id, generation, step)
                )
            case "get_rendezvous":
                return pb.Reply(rendezvous=membership.rendezvous())
            case "set_rendezvous":
                swapped = membership.swap_rendezvous(request.set_rendezvous)
                return pb.Reply(rendezvous=membership.rendezvous(), swapped=swapped)
            case "fetch_checkpoint":
                target = tempfile.mkdtemp(dir=folder)
                if membership.download(lambda job: job.checkpoint, Path(target)):
                    return pb.Reply(folder=target)
            case "checkpoint":
                self._commit(membership.commit_checkpoint, request.checkpoint)
                timeline.forget_until(request.checkpoint.progress)
            case "result":
                self._commit(membership.commit_result, request.result)
        return pb.Reply()

    def _commit(
        self, commit: Callable[[JobStatus, dict[str, Path]], None], request: pb.Commit
    ) -> None:
        files = {name: Path(path) for name, path in request.files.items()}
        for name, path in files.items():
            # The process runs users' models, which must not get the front to read its own files.
            if name != Path(name).name or not self._is_scratch(path):
                raise errors.InvalidArgumentError(f"the job cannot commit {path} as {name!r}")
        commit(self.timeline.as_of(request.progress), files)

    def _is_scratch(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._facilities.host.scratch.resolve())

    def _send(self, reply: pb.Reply) -> None:
        """With the latest orders. One that answers no request goes only if they are new."""
        with self._ordering, suppress(OSError):  # The process has ended.
            orders = self._orders_in(self.membership.record.job)
            if self._pipes and (reply.id or orders != self._orders):
                self._orders = orders
                reply.orders.CopyFrom(orders)
                self._pipes.send(reply)

    def _orders_in(self, job: Job) -> pb.Orders:
        return pb.Orders(
            generation=job.generation,
            members=transitions.joined(job),
            stop=job.status.stopped,
            leave=self.leaving,
            lr_changes=job.lr_changes,
            lr=job.lr,
            checkpoint_step=job.status.checkpoint_step if job.checkpoint else None,
        )

    def _kill(self) -> None:
        if process := self._process:
            process.end(LeaseClosedError("the job's process is no longer needed"))
