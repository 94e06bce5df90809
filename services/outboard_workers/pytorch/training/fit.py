"""Passes over a data set: epochs of training, and evaluation."""

import math
import time
from collections.abc import Iterator

import torch

from outboard.errors import ExecutionError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard.pytorch.v1.autograd_pb2 import Loss
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training.datasets import DataSet
from outboard_workers.pytorch.training.losses import Objective
from outboard_workers.pytorch.training.optimizer import Optimizer
from outboard_workers.pytorch.training.step import train_step

_PROGRESS_SECONDS = 0.2


class _Average:
    def __init__(self, objective: Objective) -> None:
        self._sums = objective.sums
        self._total = 0.0
        self._examples = 0

    def add(self, loss: float, examples: int) -> None:
        self._total += loss if self._sums else loss * examples
        self._examples += examples

    @property
    def loss(self) -> float:
        return self._total if self._sums else self._total / self._examples


def objective_for(model: Model, data: DataSet, loss: Loss, context: Context) -> Objective:
    if loss.name == "auto" and data.target is None:
        loss.name = ""
    elif loss.name == "auto" and data.target is not None:
        loss.name = "cross_entropy" if "int" in str(data.target.dtype) else "mse"
    data.choices.loss = loss.name
    return Objective(loss, context, model.device)


def evaluate(model: Model, data: DataSet, objective: Objective, context: Context) -> pb.Metrics:
    average, correct, counted = _Average(objective), 0, 0
    with (
        failing_as(ExecutionError, "the evaluation failed"),
        model.transaction(learning=False, commit=False),
        model.autocast(),
        torch.no_grad(),
    ):
        for batch in data.batches(data.examples):
            context.check_cancelled()
            outputs = model(batch.inputs, learning=False)
            average.add(objective.of_outputs(outputs, batch.target).item(), len(batch))
            hits, tries = objective.hits(outputs, batch.target)
            correct, counted = correct + hits, counted + tries
    accuracy = correct / counted if counted else None
    return pb.Metrics(
        loss=average.loss, accuracy=accuracy, examples=data.examples, choices=data.choices
    )


def _takes_one_example(model: Model, data: DataSet) -> bool:
    """BatchNorm does not, unless each channel has several values."""
    try:
        with model.transaction(learning=True, commit=False), model.autocast(), torch.no_grad():
            model(next(data.batches(1)).inputs, learning=True)
            model.check_statistics(learning=True)
    except Exception:
        return False
    return True


def fit(optimizer: Optimizer, request: pb.FitRequest, context: Context) -> Iterator[pb.FitResponse]:
    model = optimizer.model
    data, validation = DataSet(model, request.data, request.batch_size, context), None
    objective = objective_for(model, data, request.loss, context)
    objective.refuse_second_softmax(model)
    if request.HasField("validation"):
        validation = DataSet(model, request.validation, request.batch_size, context)
        next(validation.batches(validation.examples))  # A mistake in it should not cost an epoch.
    rest = data.examples % data.batch_size
    dropped = request.drop_last or (rest == 1 and not _takes_one_example(model, data))
    count = data.examples - rest * dropped
    batches = math.ceil(count / data.batch_size)
    report_at = time.monotonic() + _PROGRESS_SECONDS
    for epoch in range(request.epochs):
        average = _Average(objective)
        for done, batch in enumerate(data.batches(count, request.shuffle), 1):
            context.check_cancelled()
            rate = optimizer.group(0)["lr"]
            average.add(train_step(optimizer, batch, objective).loss, len(batch))
            if done < batches and time.monotonic() < report_at:
                continue
            progress = pb.FitResponse(
                epoch=epoch, batches_done=done, batches=batches, loss=average.loss, lr=rate
            )
            if done == batches:
                optimizer.epochs += 1
                if validation:
                    progress.validation.CopyFrom(evaluate(model, validation, objective, context))
                if optimizer.schedule and optimizer.schedule.per_epoch:
                    optimizer.schedule.step(
                        progress.validation.loss if validation else average.loss
                    )
            yield progress
            report_at = time.monotonic() + _PROGRESS_SECONDS
