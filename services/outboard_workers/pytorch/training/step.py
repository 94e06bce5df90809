"""One training step, which is applied whole or not at all, and passes over a data set."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from outboard.errors import ExecutionError, InvalidArgumentError, NotFiniteError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard_workers.core.common.inputs import check_shape, match_inputs
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base.tensors import operand
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training.losses import Objective
from outboard_workers.pytorch.training.optimizer import Optimizer

_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Batch:
    inputs: Sequence[torch.Tensor]
    target: torch.Tensor | None

    def __len__(self) -> int:
        return len(self.inputs[0])


def train_step(optimizer: Optimizer, batch: Batch, objective: Objective) -> pb.TrainStepResponse:
    model = optimizer.model
    parameters = [each for each in optimizer.parameters.values() if each.requires_grad]
    if not parameters:
        raise InvalidArgumentError("all of the optimizer's parameters are frozen")
    share = optimizer.recipe.accumulate

    def differentiate() -> torch.Tensor:
        for parameter in parameters:
            parameter.grad = None
        loss = _training_loss(model, batch, objective)
        if not math.isfinite(value := loss.item()):
            raise NotFiniteError(
                f"the loss is {value}, so nothing was changed; look for NaN in the batch, lower "
                "the rate, or run the step under the nan mode"
            )
        model.check_statistics(learning=True)
        with STACK.active("backward"):
            (loss if share == 1 else loss / share).backward(inputs=parameters)
        return loss

    earlier = [parameter.grad for parameter in parameters]
    response = pb.TrainStepResponse()
    try:
        with (
            failing_as(ExecutionError, "the training step failed"),
            model.transaction(learning=True),
        ):
            if optimizer.kind == "lbfgs":
                response.loss, response.updated = _search(optimizer, differentiate), True
            else:
                response.loss = differentiate().item()
                if optimizer.accumulated:
                    _add_gradients(parameters, earlier)
                response.updated = optimizer.accumulated + 1 >= share
                if not response.updated:
                    optimizer.accumulated += 1
                elif (norm := optimizer.update(response.loss)) is not None:
                    response.grad_norm = norm
    except BaseException:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient
        raise
    optimizer.batches += 1
    response.steps = optimizer.steps
    return response


def dry_step(optimizer: Optimizer, batch: Batch, objective: Objective) -> pb.TrainStepResponse:
    model = optimizer.model

    def differentiate() -> None:
        loss = _training_loss(model, batch, objective)
        with STACK.active("backward"):
            loss.backward()

    with failing_as(ExecutionError, "the dry run failed"):
        model.dry_run(True, differentiate)
    return pb.TrainStepResponse(loss=math.nan, steps=optimizer.steps)


def _training_loss(model: Model, batch: Batch, objective: Objective) -> torch.Tensor:
    with model.autocast():
        return objective.of_outputs(model(batch.inputs, learning=True), batch.target)


def _add_gradients(parameters: list[torch.Tensor], earlier: list[torch.Tensor | None]) -> None:
    """Into the new ones, so that the earlier are intact if the step has to be undone."""
    for parameter, gradient in zip(parameters, earlier, strict=True):
        if gradient is not None:
            new = parameter.grad
            parameter.grad = gradient.clone() if new is None else gradient + new


def _search(optimizer: Optimizer, differentiate: Callable[[], torch.Tensor]) -> float:
    """LBFGS moves the weights between evaluations, any of which may fail."""
    weights = {each: each.detach().clone() for each in optimizer.parameters.values()}
    # It adds to its lists and overwrites its tensors, but leaves the lists' tensors alone.
    state = {
        key: {k: v.clone() if torch.is_tensor(v) else copy.copy(v) for k, v in entry.items()}
        for key, entry in optimizer.native.state.items()
    }
    losses: list[float] = []

    def closure() -> torch.Tensor:
        loss = differentiate().detach()
        losses.append(loss.item())
        return loss

    try:
        optimizer.update(closure=closure)
    except BaseException:
        for parameter, weight in weights.items():
            parameter.detach().copy_(weight)
        optimizer.native.state.clear()
        optimizer.native.state.update(state)
        raise
    return losses[0]


class DataSet:
    def __init__(
        self, model: Model, message: pb.DataSet, batch_size: int, context: Context
    ) -> None:
        self._model = model
        self._inputs = [
            operand(tensor, context, f"input {spec.name!r}", spec.dtype).detach()
            for spec, tensor in zip(
                model.inputs, match_inputs(model.inputs, message.inputs), strict=True
            )
        ]
        has_target = message.HasField("target")
        self._target = (
            operand(message.target, context, "the target").detach() if has_target else None
        )
        columns = [*self._inputs, *([] if self._target is None else [self._target])]
        lengths = [len(column) if column.ndim else 0 for column in columns]
        if not self._inputs or len(set(lengths)) > 1 or not lengths[0]:
            raise InvalidArgumentError(
                f"a data set's tensors need one number of examples, above 0, and have {lengths}"
            )
        self.examples = lengths[0]
        self.batch_size = min(batch_size or self.examples, self.examples)

    def batches(self, count: int, shuffle: bool = False) -> Iterator[Batch]:
        """The first ``count`` examples, of a new order if ``shuffle``."""
        for size in {self.batch_size, count % self.batch_size} - {0}:
            for spec, column in zip(self._model.inputs, self._inputs, strict=True):
                check_shape(spec, (size, *column.shape[1:]))
        order = torch.randperm(self.examples) if shuffle else None

        def rows(column: torch.Tensor, start: int) -> torch.Tensor:
            span = slice(start, min(start + self.batch_size, count))
            # A copy either way, because the model may write to its input.
            picked = (
                column[span].clone()
                if order is None
                else column.index_select(0, order[span].to(column.device))
            )
            return picked.to(self._model.device)

        for start in range(0, count, self.batch_size):
            target = None if self._target is None else rows(self._target, start)
            yield Batch([rows(column, start) for column in self._inputs], target)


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
    return pb.Metrics(loss=average.loss, accuracy=accuracy, examples=data.examples)


def fit(optimizer: Optimizer, request: pb.FitRequest, context: Context) -> Iterator[pb.FitResponse]:
    model = optimizer.model
    objective = Objective(request.loss, context, model.device)
    data, validation = DataSet(model, request.data, request.batch_size, context), None
    if request.HasField("validation"):
        validation = DataSet(model, request.validation, request.batch_size, context)
        next(validation.batches(validation.examples))  # A mistake in it should not cost an epoch.
    count = data.examples - (data.examples % data.batch_size if request.drop_last else 0)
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
