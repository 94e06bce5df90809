"""How far a job has come: what its record says, and what its members have done since."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import groupby
from statistics import fmean

from outboard.pytorch.v1 import jobs_pb2 as pb
from outboard_workers.jobs.front.transitions import joined
from outboard_workers.jobs.member_pb2 import Epoch, Progress
from outboard_workers.jobs.record_pb2 import Job

_CURVE_POINTS = 200
_HISTORY_EPOCHS = 1000
#: The pace is that of about this many of the latest reports, which come ten times a second.
_PACE_REPORTS = 600
_LEAST_PACE_SECONDS = 0.5
#: A checkpoint is committed while training goes on, so its best epoch may not be the latest.
_BEST_EPOCHS_KEPT = 32


class Timeline:
    """What one member has reported since the last checkpoint. Any thread may call."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._lock = threading.Lock()
        self._latest = Progress()
        self._curve: list[pb.LossPoint] = []
        self._history: dict[int, pb.EpochReport] = {}
        self._best: deque[pb.EpochReport] = deque(maxlen=_BEST_EPOCHS_KEPT)
        self._pace: deque[tuple[float, int]] = deque(maxlen=_PACE_REPORTS)

    @property
    def step(self) -> int:
        return self._latest.step

    def add_progress(self, progress: Progress) -> None:
        with self._lock:
            if progress.step <= self._latest.step:  # The group went back to a checkpoint.
                self._pace.clear()
                self._curve = [point for point in self._curve if point.step < progress.step]
            self._latest = progress
            self._pace.append((time.monotonic(), progress.step))
            self._curve.append(pb.LossPoint(step=progress.step, loss=progress.loss))
            if len(self._curve) > 2 * _CURVE_POINTS:
                self._curve = _thinned_curve(self._curve)

    def add_epoch(self, epoch: Epoch) -> None:
        brief = copy(report := epoch.report)
        if report.HasField("validation"):
            report.validation.epoch = brief.validation.epoch = report.epoch
            del brief.validation.labels[:], brief.validation.confusion[:]
        with self._lock:
            self._history[report.epoch] = brief
            if len(self._history) > 2 * _HISTORY_EPOCHS:
                self._history = {e.epoch: e for e in _thinned_history(self._history.values())}
            if epoch.best and report.HasField("validation"):
                self._best.append(report)

    def forget_until(self, committed: Progress) -> None:
        """The record has these now. It may have an epoch's last step, and not yet its report."""
        with self._lock:
            self._curve = [point for point in self._curve if point.step > committed.step]
            self._history = {n: each for n, each in self._history.items() if n > committed.epoch}

    def as_of(self, progress: Progress) -> pb.JobStatus:
        with self._lock:
            best = [each.validation for each in self._best if each.step <= progress.step]
            return pb.JobStatus(
                step=progress.step,
                epoch=progress.epoch,
                loss=progress.loss if progress.HasField("loss") else None,
                lr=progress.lr if progress.HasField("lr") else None,
                curve=(point for point in self._curve if point.step <= progress.step),
                history=(each for each in self._history.values() if each.step <= progress.step),
                validation=best[-1] if best else None,
            )

    def now(self) -> pb.JobStatus:
        status = self.as_of(self._latest)
        with self._lock:
            pace = (self._pace[0], self._pace[-1]) if self._pace else None
        if pace:
            (began, first), (ended, last) = pace
            if ended - began >= _LEAST_PACE_SECONDS:
                status.seconds_left = max(self._steps - last, 0) * (ended - began) / (last - first)
        return status


def advanced(recorded: pb.JobStatus, since: pb.JobStatus) -> pb.JobStatus:
    """A job's status, with a member's progress."""
    status = copy(recorded)
    if since.step < recorded.step:
        return status
    status.step, status.epoch = since.step, since.epoch
    for field in ("loss", "lr", "seconds_left"):
        if since.HasField(field):
            setattr(status, field, getattr(since, field))
    if since.HasField("validation") and since.validation.epoch >= recorded.validation.epoch:
        status.validation.CopyFrom(since.validation)
    later = [point for point in since.curve if point.step > recorded.step]
    history = {each.epoch: each for each in (*recorded.history, *since.history)}
    del status.curve[:], status.history[:]
    status.curve.extend(_thinned_curve([*recorded.curve, *later]))
    status.history.extend(_thinned_history(history.values()))
    return status


def describe(job: Job, progress: Iterable[pb.JobStatus]) -> pb.JobStatus:
    """What clients are told. ``progress`` is that of the members, as far as it is known."""
    furthest = None if job.result else max(progress, key=lambda each: each.step, default=None)
    status = advanced(job.status, furthest) if furthest else copy(job.status)
    if not status.state:
        status.state = pb.JOB_STATE_RUNNING if job.members else pb.JOB_STATE_QUEUED
    status.replicas = len(joined(job))
    return status


def abridge(status: pb.JobStatus) -> None:
    """Take out what a list of jobs does not show."""
    del status.history[:], status.curve[:]
    if status.HasField("validation"):
        del status.validation.confusion[:]


def _thinned_curve(points: Sequence[pb.LossPoint]) -> list[pb.LossPoint]:
    if len(points) <= _CURVE_POINTS:
        return list(points)
    width = _stride(points[-1].step, _CURVE_POINTS)
    spans = (list(span) for _, span in groupby(points, lambda point: (point.step - 1) // width))
    return [pb.LossPoint(step=s[-1].step, loss=fmean(point.loss for point in s)) for s in spans]


def _thinned_history(reports: Iterable[pb.EpochReport]) -> list[pb.EpochReport]:
    ordered = sorted(reports, key=lambda report: report.epoch)
    stride = _stride(ordered[-1].epoch, _HISTORY_EPOCHS) if ordered else 1
    return [each for each in ordered if each.epoch % stride == 0 or each is ordered[-1]]


def _stride(count: int, most: int) -> int:
    """A power of two, so that a later, wider stride keeps to the same points."""
    return 1 << (max(count - 1, 0) // most).bit_length()
