"""One training step, which is applied whole or not at all."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext

import torch

from outboard.errors import ExecutionError, InvalidArgumentError, NotFiniteError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.training.datasets import Batch
from outboard_workers.pytorch.training.losses import Objective
from outboard_workers.pytorch.training.optimizer import Optimizer
from outboard_workers.pytorch.training.shards import ShardedBatch


def train_step(
    optimizer: Optimizer, batch: Batch | ShardedBatch, objective: Objective
) -> pb.TrainStepResponse:
    model = optimizer.model
    parameters = [each for each in optimizer.parameters.values() if each.requires_grad]
    if not parameters:
        raise InvalidArgumentError("all of the optimizer's parameters are frozen")
    earlier = [parameter.grad for parameter in parameters]
    window, scale = optimizer.window, optimizer.loss_scale
    response = pb.TrainStepResponse()
    may_be_undone = optimizer.is_guarded or not isinstance(batch, Batch)  # If a member is lost.

    def in_window(weight: float) -> float:
        """The factor for a batch's loss, among those that make one update."""
        nonlocal window
        if optimizer.recipe.accumulate == 1:
            return 1
        window = optimizer.window.adding(weight)
        return 1 if objective.sums else (weight or 1) / window.unit / optimizer.recipe.accumulate

    def differentiate() -> float:
        if isinstance(batch, Batch):
            loss = _backward(optimizer, parameters, objective, batch, in_window)
        else:
            weight = objective.weight(batch.target, batch)
            factor = in_window(weight)
            loss = batch.differentiate(
                lambda shard: _backward(
                    optimizer, parameters, objective, shard, lambda _: factor, weight
                )
            )
        if optimizer.loss_scale:
            _scale_gradients(parameters, 1 / optimizer.loss_scale.value)
        return loss

    try:
        with (
            failing_as(ExecutionError, "the training step failed"),
            model.transaction(learning=True) if may_be_undone else nullcontext(),
        ):
            if optimizer.kind == "lbfgs":
                response.loss, response.updated = _search(optimizer, differentiate), True
            else:
                response.loss = differentiate()
                if optimizer.window.batches:
                    _add_gradients(parameters, earlier)
                if 0 < window.batches < optimizer.recipe.accumulate:
                    if not (scale and scale.may_overflow):  # Or the last batch will find it.
                        optimizer.check_gradients()
                    optimizer.window = window
                elif window.batches and not window.weight:  # Every target was ignored.
                    optimizer.zero_grad()
                elif scale and scale.may_overflow and optimizer.non_finite_gradient():
                    optimizer.zero_grad()
                    optimizer.loss_scale = scale.after_overflow()
                else:
                    if window.batches and not objective.sums:
                        _scale_gradients(parameters, window.unit * window.batches / window.weight)
                    if (norm := optimizer.update(response.loss)) is not None:
                        response.grad_norm = norm
                    response.updated = True
    except BaseException:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient
        optimizer.loss_scale = scale
        raise
    if response.updated and optimizer.loss_scale:
        optimizer.loss_scale = optimizer.loss_scale.after_update()
    optimizer.batches += 1
    response.steps = optimizer.steps
    return response


def dry_step(optimizer: Optimizer, batch: Batch, objective: Objective) -> pb.TrainStepResponse:
    model = optimizer.model

    def differentiate() -> None:
        with model.autocast():
            loss = objective.scalar(
                *objective.pair(model(batch.inputs, learning=True), batch.target)
            )
        with STACK.active("backward"):
            loss.backward()

    with failing_as(ExecutionError, "the dry run failed"):
        model.dry_run(True, differentiate)
    return pb.TrainStepResponse(loss=math.nan, steps=optimizer.steps)


def _backward(
    optimizer: Optimizer,
    parameters: list[torch.Tensor],
    objective: Objective,
    batch: Batch,
    factor_for: Callable[[float], float],
    whole: float | None = None,
) -> float:
    """Replace the gradients. For a shard of a batch that weighs ``whole``, it gives its share."""
    model = optimizer.model
    for parameter in parameters:
        parameter.grad = None
    with model.autocast():
        prediction, target = objective.pair(model(batch.inputs, learning=True), batch.target)
        is_part = whole is not None or optimizer.recipe.accumulate > 1
        weight = objective.weight(target, batch) if is_part else 1
        loss = objective.scalar(prediction, target, summed=not weight)
    share = (weight or 1) / whole if whole and not objective.sums else 1
    factor = share * factor_for(weight)
    if optimizer.loss_scale:
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        factor *= optimizer.loss_scale.value
    start = None if factor == 1 else torch.full_like(loss, factor)
    with STACK.active("backward"):
        loss.backward(start, inputs=parameters if optimizer.is_guarded else None)
    # Only now, so that a GPU does not stand idle between the two passes.
    if not math.isfinite(value := loss.item()):
        raise NotFiniteError(
            f"the loss is {value}, so nothing was changed; look for NaN in the batch, lower "
            "the rate, or run the step under the nan mode"
        )
    model.check_statistics(learning=True)
    return value * share


def _add_gradients(parameters: list[torch.Tensor], earlier: list[torch.Tensor | None]) -> None:
    """Into the new ones, so that the earlier are intact if the step has to be undone."""
    for parameter, gradient in zip(parameters, earlier, strict=True):
        if gradient is not None:
            new = parameter.grad
            parameter.grad = gradient.clone() if new is None else gradient + new


def _scale_gradients(parameters: list[torch.Tensor], factor: float) -> None:
    if factor != 1:
        private_api.multiply_all([p.grad for p in parameters if p.grad is not None], factor)


def _search(optimizer: Optimizer, differentiate: Callable[[], float]) -> float:
    """LBFGS moves the weights between evaluations, any of which may fail."""
    weights = {each: each.detach().clone() for each in optimizer.parameters.values()}
    # It adds to its lists and overwrites its tensors, but leaves the lists' tensors alone.
    state = {
        key: {k: v.clone() if torch.is_tensor(v) else copy.copy(v) for k, v in entry.items()}
        for key, entry in optimizer.native.state.items()
    }
    losses: list[float] = []

    def closure() -> float:
        loss = differentiate()
        # A search cannot leave an evaluation out, so it is made again.
        while (scale := optimizer.loss_scale) and scale.may_overflow:
            if not optimizer.non_finite_gradient():
                break
            optimizer.loss_scale = scale.after_overflow(skipped=False)
            loss = differentiate()
        losses.append(loss)
        optimizer.check_gradients()
        return losses[-1]

    try:
        optimizer.update(closure=closure)
    except BaseException:
        for parameter, weight in weights.items():
            parameter.detach().copy_(weight)
        optimizer.native.state.clear()
        optimizer.native.state.update(state)
        raise
    return losses[0]
