"""What a worker tells of a job."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Self, TypeAlias, cast

from outboard.errors import OutboardError
from outboard.pytorch.v1 import jobs_pb2 as pb

JobState: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class Validation:
    #: The epochs that the model had been trained for.
    epoch: int
    loss: float
    accuracy: float | None
    #: The accuracy, or for a regression, R².
    score: float | None
    examples: int
    labels: tuple[str, ...] = field(repr=False)
    #: ``confusion[true][predicted]``, in the order of ``labels``.
    confusion: tuple[tuple[int, ...], ...] = field(repr=False)

    @classmethod
    def of(cls, owner: pb.JobStatus | pb.EpochReport) -> Self | None:
        if not owner.HasField("validation"):
            return None
        found = owner.validation
        return cls(
            found.epoch,
            found.loss,
            _optional(found, "accuracy"),
            _optional(found, "score"),
            found.examples,
            tuple(found.labels),
            tuple(tuple(row.counts) for row in found.confusion),
        )


@dataclass(frozen=True)
class EpochReport:
    #: From 1.
    epoch: int
    step: int
    loss: float
    validation: Validation | None


@dataclass(frozen=True)
class JobStatus:
    """The fields are those of the message JobStatus, with None for one that is absent."""

    name: str
    id: str = field(repr=False)
    state: JobState
    step: int
    steps: int
    epoch: int
    epochs: int
    loss: float | None
    lr: float | None
    seconds_left: float | None
    #: Those that train it now.
    replicas: int
    checkpoint_step: int
    #: Of the best epoch, which is the result's.
    validation: Validation | None
    history: tuple[EpochReport, ...] = field(repr=False)
    #: Pairs of a step and the training loss.
    curve: tuple[tuple[int, float], ...] = field(repr=False)
    #: Why it failed, or why its last try did.
    error: OutboardError | None
    crashes: int
    stopped: bool
    published_version: int | None
    not_published: str
    warnings: tuple[str, ...]
    #: The request, with the worker's choices filled in.
    spec: pb.JobSpec = field(repr=False)
    #: The base model's commit or digest.
    model: str = field(repr=False)
    submit_time: datetime = field(repr=False)
    end_time: datetime | None = field(repr=False)

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")

    @classmethod
    def of(cls, status: pb.JobStatus) -> Self:
        error = status.error
        return cls(
            name=status.name,
            id=status.id,
            state=cast(JobState, pb.JobState.Name(status.state).removeprefix("JOB_STATE_").lower()),
            step=status.step,
            steps=status.steps,
            epoch=status.epoch,
            epochs=status.spec.epochs,
            loss=_optional(status, "loss"),
            lr=_optional(status, "lr"),
            seconds_left=_optional(status, "seconds_left"),
            replicas=status.replicas,
            checkpoint_step=status.checkpoint_step,
            validation=Validation.of(status),
            history=tuple(
                EpochReport(each.epoch, each.step, each.loss, Validation.of(each))
                for each in status.history
            ),
            curve=tuple((point.step, point.loss) for point in status.curve),
            error=OutboardError.from_reason(error.reason, error.message) if error.reason else None,
            crashes=status.crashes,
            stopped=status.stopped,
            published_version=_optional(status, "published_version"),
            not_published=status.not_published,
            warnings=tuple(status.warnings),
            spec=status.spec,
            model=status.model,
            submit_time=status.submit_time.ToDatetime(UTC),
            end_time=status.end_time.ToDatetime(UTC) if status.HasField("end_time") else None,
        )


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None
