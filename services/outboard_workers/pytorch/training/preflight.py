"""What is settled and checked before a pass over a data set, by trying the model on a few rows."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from outboard.errors import ExecutionError, InvalidArgumentError, NotFiniteError
from outboard.pytorch.v1.autograd_pb2 import Loss
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base.arrays import to_torch
from outboard_workers.pytorch.dispatch.mode_stack import STACK, Stash
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training import targets
from outboard_workers.pytorch.training.datasets import Examples
from outboard_workers.pytorch.training.losses import AUTO, Objective, output_name

#: How a model turns down a batch.
REFUSALS = (ExecutionError, InvalidArgumentError, NotFiniteError)
# The nodes of a backward graph that only rearrange their input.
_REARRANGING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy")


def objective_for(
    model: Model, data: Examples, loss: Loss, context: Context, *, learning: bool
) -> Objective:
    """The loss to use, chosen if it is "auto". The data set's target takes the form it needs."""
    if loss.reduction == "none":
        raise InvalidArgumentError("a data set's loss is one number, so it needs a reduction")
    with (
        failing_as(ExecutionError, "the model failed"),
        trial(model, learning),
        torch.set_grad_enabled(data.adapts),
    ):
        batch = data.first(data.sample_size)
        outputs = model(batch.inputs, learning=learning)
    name = output_name(outputs, loss.output, batch.target, loss.name)
    shape, last_op = outputs[name].shape[1:], model.last_op or _last_op(outputs[name])
    chosen = Loss()
    chosen.CopyFrom(loss)
    chosen.output = name  # Or the target's new form could change the choice.
    if model.default_loss and loss.name in ("", AUTO):
        chosen.name = model.default_loss
    elif loss.name == AUTO and data.target is not None:
        with failing_as(InvalidArgumentError, "the target cannot be read"):
            chosen.name = targets.choose_loss(
                targets.values(data.target), shape, last_op == "Sigmoid"
            )
    elif loss.name == AUTO:
        if outputs[name].shape[:1] == (len(batch),) and name not in ("loss", loss.output):
            raise InvalidArgumentError(
                "the model computes no loss, and no array has a target's usual name, such as "
                f"'y'; name the target (unused arrays: {listing(data.choices.unused)})"
            )
        chosen.name = ""
    objective = Objective(chosen, context, model.device)
    data.choices.loss = objective.name
    if learning or data.adapts:
        objective.refuse_second_softmax(model)
    objective.after_softmax = data.adapts and last_op == "Softmax"
    with failing_as(InvalidArgumentError, "the target cannot be read"):
        data.conform_targets(lambda target: _conformed(target, data.adapts, shape, objective))
    objective.labels_fit = True
    return objective


def takes(model: Model, data: Examples, rows: int, learning: bool) -> bool:
    """A batch of this size. BatchNorm trains on one row only if each channel has several values."""
    try:
        try_batch(model, data, rows, learning)
    except REFUSALS:
        return False
    return True


def try_batch(model: Model, data: Examples, rows: int, learning: bool) -> None:
    with failing_as(ExecutionError, "the model failed"), trial(model, learning), torch.no_grad():
        model(data.first(rows).inputs, learning)
        model.check_statistics(learning)


@contextmanager
def trial(model: Model, learning: bool) -> Iterator[None]:
    """It changes nothing, compiles nothing, and is hidden from the dispatch modes."""
    with (
        closing(Stash(STACK.take(everything=True) if STACK.modes else [])),
        torch.compiler.set_stance("force_eager"),
        model.transaction(learning, commit=False),
        model.autocast(),
    ):
        yield


def _last_op(output: torch.Tensor) -> str:
    """Such as "Softmax". The backward graph tells it, whatever the model's format."""
    node = output.grad_fn
    while node and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    return node.name().partition("Backward")[0] if node else ""


def _conformed(
    target: torch.Tensor, adapts: bool, shape: torch.Size, objective: Objective
) -> torch.Tensor:
    if objective.takes_as_probabilities(target, shape):
        if not (adapts and targets.is_one_hot(targets.values(target), shape)):
            return target
    elif not objective.takes_classes:
        if not adapts:
            return target
        return to_torch(targets.like_output(targets.values(target), shape, objective.is_binary))
    return to_torch(targets.class_indices(targets.values(target), shape, objective.ignored))
