"""Passes over a data set: epochs of training, and evaluation."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from outboard.errors import ExecutionError, InvalidArgumentError, NotFiniteError, OutboardError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard.pytorch.v1.autograd_pb2 import Loss
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training import preflight
from outboard_workers.pytorch.training.datasets import DataSet
from outboard_workers.pytorch.training.losses import AUTO, Objective
from outboard_workers.pytorch.training.optimizer import Optimizer
from outboard_workers.pytorch.training.step import train_step

_PROGRESS_SECONDS = 0.2
_DEFAULTS = pb.FitRequest(epochs=1, batch_size=32, shuffle=True)


class _DataSetLoss:
    """Adds up batches' losses to what one batch of all their examples would have."""

    def __init__(self, objective: Objective) -> None:
        self._sums = objective.sums
        self._total = self._weight = 0.0

    def add(self, loss: float, weight: float) -> None:
        self._total += loss if self._sums or not weight else loss * weight
        self._weight += weight

    @property
    def value(self) -> float:
        if self._sums:
            return self._total
        return self._total / self._weight if self._weight else math.nan


def evaluate(model: Model, data: DataSet, objective: Objective, context: Context) -> pb.Metrics:
    loss, correct, counted = _DataSetLoss(objective), 0, 0
    with (
        failing_as(ExecutionError, "the evaluation failed"),
        model.transaction(learning=False, commit=False),
        model.autocast(),
        torch.no_grad(),
    ):
        for batch in data.batches(data.examples):
            context.check_cancelled()
            prediction, target = objective.pair(model(batch.inputs, learning=False), batch.target)
            weight = objective.weight(target, batch)
            loss.add(objective.scalar(prediction, target, summed=not weight).item(), weight)
            hits, tries = objective.hits(prediction, target)
            correct, counted = correct + hits, counted + tries
    accuracy = correct / counted if counted else None
    return pb.Metrics(
        loss=loss.value, accuracy=accuracy, examples=data.examples, choices=data.choices
    )


class Fit(LeaseObject):
    """Epochs of training, which run only while their next report is being asked for.

    Mistakes in the request are found when it is made, before anything changes.
    """

    noun = "a fit"

    def __init__(self, optimizer: Optimizer, request: pb.FitRequest, context: Context) -> None:
        for name in ("epochs", "batch_size", "shuffle"):
            if not request.HasField(name):
                setattr(request, name, getattr(_DEFAULTS, name))
        self._optimizer, self._request, self._context = optimizer, request, context
        model = optimizer.model
        data = self._data = DataSet(model, request.data, request.loss, request.batch_size, context)
        data.refuse_non_finite_target()
        self._objective = preflight.objective_for(model, data, request.loss, context, learning=True)
        if not self._objective.weight(data.target, data):
            raise InvalidArgumentError("every target is ignored, or of a class that weighs 0")
        rest = data.examples % data.batch_size
        if request.drop_last or (rest == 1 and not preflight.takes_one_example(model, data)):
            data.choices.skipped = rest
        self._validation = self._checked_validation() if request.HasField("validation") else None
        resident = [*data.resident, *(self._validation[0].resident if self._validation else ())]
        self.parents = [optimizer, *set(resident)]
        self._reports = self._run()
        self._failed = False

    def nbytes(self) -> int:
        return self._request.ByteSize()

    def advance(self) -> pb.FitResponse | None:
        """Train until the next report. None after the last."""
        if self._failed:
            raise InvalidArgumentError("this fit has failed; start another")
        self._failed = True
        report = next(self._reports, None)
        self._failed = False
        return report

    def close(self) -> None:
        self._reports = iter(())  # It refers back to this object.

    def _checked_validation(self) -> tuple[DataSet, Objective]:
        """Evaluated once, so that no mistake in it costs an epoch."""
        model, request, context = self._optimizer.model, self._request, self._context
        chosen = Loss()
        chosen.CopyFrom(request.loss)
        chosen.name = self._objective.name
        with _naming_the_validation_set():
            data = DataSet(model, request.validation, chosen, request.batch_size, context)
            data.adapts |= request.loss.name == AUTO
            data.refuse_non_finite_target()
            # Its own, because some models end in a Softmax only in eval mode.
            objective = preflight.objective_for(model, data, chosen, context, learning=False)
            loss = evaluate(model, data, objective, context).loss
            if not math.isfinite(loss) and (cause := data.non_finite_input()):
                raise NotFiniteError(f"the loss is {loss}, and {cause}")
        return data, objective

    def _run(self) -> Iterator[pb.FitResponse]:
        optimizer, data, context = self._optimizer, self._data, self._context
        count = data.examples - data.choices.skipped
        batches = math.ceil(count / data.batch_size)
        report_at = time.monotonic() + _PROGRESS_SECONDS
        for epoch in range(self._request.epochs):
            loss = _DataSetLoss(self._objective)
            for done, batch in enumerate(data.batches(count, self._request.shuffle), 1):
                context.check_cancelled()
                rate = optimizer.group(0)["lr"]
                weight = self._objective.weight(batch.target, batch)
                try:
                    if weight or optimizer.recipe.accumulate > 1:
                        loss.add(train_step(optimizer, batch, self._objective).loss, weight)
                except NotFiniteError as error:
                    if cause := data.non_finite_input():
                        raise NotFiniteError(f"{cause}: {error.message}") from None
                    raise
                if done < batches and time.monotonic() < report_at and not context.pause_wanted:
                    continue
                yield pb.FitResponse(
                    epoch=epoch,
                    batches_done=done,
                    batches=batches,
                    loss=loss.value,
                    lr=rate,
                    validation=self._end_epoch(loss.value) if done == batches else None,
                    choices=data.choices,
                )
                report_at = time.monotonic() + _PROGRESS_SECONDS

    def _end_epoch(self, loss: float) -> pb.Metrics | None:
        optimizer, metrics = self._optimizer, None
        optimizer.check_weights()
        if self._validation:
            with _naming_the_validation_set():
                metrics = evaluate(optimizer.model, *self._validation, self._context)
        optimizer.epochs += 1
        if optimizer.schedule and optimizer.schedule.per_epoch:
            optimizer.schedule.step(metrics.loss if metrics else loss)
        return metrics


@contextmanager
def _naming_the_validation_set() -> Iterator[None]:
    try:
        yield
    except OutboardError as error:
        raise type(error)(f"in the validation set, {error.message}", error.metadata) from None
