"""A member of a job: it trains in each generation's group until there is a result."""

import logging
import os
import shutil
import threading
import time
from contextlib import closing

import torch

from outboard.errors import NotFiniteError, OutboardError
from outboard.pytorch.v1.jobs_pb2 import EpochReport, Validation
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.jobs.member_pb2 import Progress
from outboard_workers.jobs.runtime.member import Member
from outboard_workers.pytorch.jobs.group import Generation, Group, Interrupted
from outboard_workers.pytorch.jobs.job import Job
from outboard_workers.pytorch.jobs.state import FILES, State
from outboard_workers.pytorch.model import weights
from outboard_workers.pytorch.tasks.model import TaskModel
from outboard_workers.pytorch.training.evaluation import Measures

log = logging.getLogger(__name__)


def run(member: Member, context: Context) -> None:
    # TorchScript would fuse ops after some calls, so a new member would round differently.
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        _Training(member, Job(member.assignment, context)).run()


class _Training:
    def __init__(self, member: Member, job: Job) -> None:
        self._member, self._job, self._state = member, job, State(job)
        #: The last generation whose members all had this one's state.
        self._shared_in = -1
        self._upload: threading.Thread | None = None
        self._checkpoint_at = time.monotonic() + job.spec.checkpoint_seconds
        self._loss: float | None = None
        self._spread = _spread(job)
        job.speed_up()

    def run(self) -> None:
        member = self._member
        if not member.orders.members:  # Or else it is quicker to copy another's state.
            self._catch_up_with_store()
        if not member.orders.leave:
            member.join()
        while not member.orders.leave:
            orders = member.orders
            try:
                alone = len(orders.members) == 1
                team = Generation(member, orders) if alone else Group(member, orders, self._job)
                with closing(team):
                    self._job.team = team
                    self._share_state(team)
                    self._train(team)
                    if not team.rank:
                        self._commit_result()
                        return
                    team.wait_for_end()
            except Interrupted as interruption:
                if interruption.cause and not member.orders.leave:
                    member.regroup(orders.generation, interruption.cause)
        if self._job.steps > member.orders.checkpoint_step:
            self._commit(self._progress(), self._state.save())

    def _train(self, team: Generation) -> None:
        job, state, spec = self._job, self._state, self._job.spec
        while job.epoch < spec.epochs:
            team.check()
            if job.done == job.batches:
                loss = job.loss.value
                self._report_epoch(job.epoch + 1, loss, job.end_epoch())
                continue
            if spec.patience and job.epoch - state.best.epoch >= spec.patience:
                return
            orders = team.agreed
            if orders.stop and job.steps:
                if job.done:
                    self._report_epoch(job.epoch + 1, job.loss.value, job.validate())
                return
            if orders.lr_changes > state.lr_changes:
                job.optimizer.continue_at(orders.lr)
                state.lr_changes, self._checkpoint_at = orders.lr_changes, 0
            if not team.rank and job.steps and time.monotonic() >= self._checkpoint_at:
                self._start_checkpoint()
            rate = job.optimizer.group(0)["lr"]
            try:
                step_loss = job.step()
            except OutboardError as error:
                where = f"in batch {job.done + 1} of epoch {job.epoch + 1}"
                raise type(error)(f"{where}, {error.message}", error.metadata) from None
            if step_loss is not None:
                self._loss = step_loss
                self._member.report(job.steps, job.epoch, step_loss, rate)

    def _share_state(self, team: Generation) -> None:
        """Leave every member with the furthest state that one of them, or the store, has."""
        state, stored = self._state, self._member.orders.checkpoint_step
        members = [tuple(e) for e in team.gather([*state.position, self._shared_in, stored])]
        source = members.index(max(members))
        behind_store = max(each[-1] for each in members) > members[source][0]
        if behind_store and team.rank == source:
            self._catch_up_with_store()
        # New members' weights are drawn from the same seed, but perhaps on other processors.
        differ = behind_store or self._shared_in < 0 or len({e[:-1] for e in members}) > 1
        if differ and isinstance(team, Group):
            # The checkpoint brings the loss curve to a new member's replica.
            self._shared_in, self._checkpoint_at = -1, 0
            own = state.save() if team.rank == source else {}
            files = {name: team.share_file(own.get(name), source) for name in FILES}
            if team.rank != source:
                state.restore({name: file.path for name, file in files.items() if file})
                self._repeat_reports()
        self._shared_in = team.number
        place = os.getpid(), team.rank, team.size, self._job.steps
        log.info("process %d trains as rank %d of %d, from step %d", *place)

    def _catch_up_with_store(self) -> None:
        member = self._member
        if member.orders.checkpoint_step > self._job.steps and (
            folder := member.fetch_checkpoint()
        ):
            try:
                self._state.restore({path.name: path for path in folder.iterdir()})
            finally:
                shutil.rmtree(folder)
            self._repeat_reports()

    def _repeat_reports(self) -> None:
        """The member that made them may die before its replica has stored them."""
        for report in self._state.history:
            self._member.report_epoch(report, False)
        if self._state.best.step:
            self._member.report_epoch(self._state.best, True)

    def _report_epoch(self, epoch: int, loss: float, measures: Measures | None) -> None:
        report, is_best = EpochReport(epoch=epoch, step=self._job.steps, loss=loss), False
        if measures:
            report.validation.CopyFrom(self._validation(epoch, measures))
            is_best = self._state.keep_if_best(report)
            if not self._state.best.step:
                raise NotFiniteError(
                    f"the validation loss is {measures.metrics.loss} after epoch {epoch}; lower "
                    "the rate, or look for NaN in the validation set"
                )
        self._state.remember(report)
        self._member.report_epoch(report, is_best)

    def _validation(self, epoch: int, measures: Measures) -> Validation:
        metrics, classes = measures.metrics, len(measures.confusion)
        found = Validation(epoch=epoch, loss=metrics.loss, examples=metrics.examples)
        if metrics.HasField("accuracy"):
            found.accuracy = found.score = metrics.accuracy
            names = self._job.labels if len(self._job.labels) == classes else range(classes)
            found.labels[:] = map(str, names)
            for row in measures.confusion:
                found.confusion.add(counts=row)
        elif self._spread:
            found.score = 1 - measures.squared_error / self._spread
        return found

    def _progress(self) -> Progress:
        job = self._job
        rate = job.optimizer.group(0)["lr"]
        return Progress(step=job.steps, epoch=job.epoch, loss=self._loss, lr=rate)

    def _start_checkpoint(self) -> None:
        """Training goes on during the upload, and while the store is down."""
        if self._upload and self._upload.is_alive():
            return
        arguments = (self._progress(), self._state.save())
        self._upload = threading.Thread(target=self._commit, args=arguments, daemon=True)
        self._upload.start()
        self._checkpoint_at = time.monotonic() + self._job.spec.checkpoint_seconds

    def _commit(self, progress: Progress, files: dict[str, StoredFile]) -> None:
        self._member.commit_checkpoint(progress, {name: f.path for name, f in files.items()})

    def _commit_result(self) -> None:
        model, bundle = self._job.model, StoredFile()
        self._state.return_to_best()
        for parameter in self._job.left_out:
            parameter.requires_grad_()
        model.save(bundle.path, as_bundle=True)
        tensors = (
            model.task.weights() if isinstance(model, TaskModel) else model.module.state_dict()
        )
        saved = weights.write(tensors, {})
        self._member.commit_result(self._progress(), bundle.path, saved.path)


def _spread(job: Job) -> float:
    """The squared error of always answering with the validation set's mean, if it has numbers."""
    if not (job.validation and job.held_out) or job.objective.takes_classes:
        return 0.0
    left, origin = job.validation.examples, None
    total = squares = torch.zeros((), dtype=torch.float64)
    for block in job.held_out.all_targets():
        # From the first row, or a large mean would cancel the variance.
        origin = block[0].real.double() if origin is None else origin
        offsets = block[:left].real.double() - origin
        total, squares = total + offsets.sum(0), squares + offsets.square().sum(0)
        left -= len(offsets)
    return float((squares - total.square() / job.validation.examples).sum())
