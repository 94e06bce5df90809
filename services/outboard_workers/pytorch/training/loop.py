"""The training loop, which leases and jobs drive one batch at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from outboard.errors import InvalidArgumentError, NotFiniteError, OutboardError
from outboard.pytorch.v1.autograd_pb2 import Loss
from outboard_workers.core.runtime.context import Context
from outboard_workers.pytorch.training import preflight
from outboard_workers.pytorch.training.datasets import Batch, Examples
from outboard_workers.pytorch.training.evaluation import Evaluation, Measures
from outboard_workers.pytorch.training.losses import AUTO, MeanLoss
from outboard_workers.pytorch.training.optimizer import Optimizer
from outboard_workers.pytorch.training.shards import ShardedBatch
from outboard_workers.pytorch.training.step import train_step
from outboard_workers.pytorch.training.team import ALONE


class Loop:
    """Mistakes in the data and the loss are found when it is made, before anything changes."""

    team = ALONE
    #: None: everything is drawn from the process's random state as it stands.
    seed: int | None = None

    def __init__(
        self,
        optimizer: Optimizer,
        data: Examples,
        validation: Examples | None,
        loss: Loss,
        context: Context,
        *,
        shuffle: bool,
        drop_last: bool,
    ) -> None:
        self.optimizer, self.data, self._context, self._shuffle = optimizer, data, context, shuffle
        model = optimizer.model
        data.refuse_non_finite_target()
        self.objective = preflight.objective_for(model, data, loss, context, learning=True)
        if not self.objective.weight(data.target, data):
            raise InvalidArgumentError("every target is ignored, or of a class that weighs 0")
        if data.target is not None and len(data.target) == len(data):
            ignored = self.objective.ignored
            self.objective.may_ignore = ignored is not None and ignored in data.target
        rest = len(data) % data.batch_size
        if drop_last or (rest == 1 and not preflight.takes(model, data, 1, learning=True)):
            data.choices.skipped = rest
        self.examples = len(data) - data.choices.skipped
        self.batches = math.ceil(self.examples / data.batch_size)
        self.validation = None
        if validation:
            chosen = Loss()
            chosen.CopyFrom(loss)
            chosen.name = self.objective.name
            validation.adapts |= loss.name == AUTO
            with naming_the_validation_set():
                validation.refuse_non_finite_target()
                # Its own, because some models end in a Softmax only in eval mode.
                objective = preflight.objective_for(
                    model, validation, chosen, context, learning=False
                )
                self.validation = Evaluation(model, validation, objective, drop_last)
        self.go_to(0, 0)

    def go_to(self, epoch: int, done: int) -> None:
        #: The epochs that have ended, and the batches of the next that are done, with their loss.
        self.epoch, self.done, self.loss = epoch, done, MeanLoss(self.objective)
        self._order: torch.Tensor | None = None

    def step(self) -> float | None:
        """Train on the next batch. Returns its loss, or None if all its targets are ignored."""
        if self._order is None:
            self._order = self.order()[: self.examples]
        start, loss = self.done * self.data.batch_size, None
        batch = self.batch(self._order[start : start + self.data.batch_size])
        weight = self.objective.weight(batch.target, batch)
        if weight or self.optimizer.recipe.accumulate > 1:
            try:
                loss = train_step(self.optimizer, batch, self.objective).loss
            except NotFiniteError as error:
                if cause := self.data.non_finite_input():
                    raise NotFiniteError(f"{cause}: {error.message}") from None
                raise
            self.loss.add(loss, weight)
        self.done += 1
        return loss

    def validate(self) -> Measures | None:
        self.optimizer.check_weights()
        if not self.validation:
            return None
        with naming_the_validation_set():
            return self.validation.run(self._context, self.team, self.seed)

    def end_epoch(self) -> Measures | None:
        optimizer, measures = self.optimizer, self.validate()
        optimizer.epochs += 1
        if optimizer.schedule and optimizer.schedule.per_epoch:
            optimizer.schedule.step(measures.metrics.loss if measures else self.loss.value)
        self.go_to(self.epoch + 1, 0)
        return measures

    def order(self) -> torch.Tensor:
        return torch.randperm(len(self.data)) if self._shuffle else torch.arange(len(self.data))

    def batch(self, rows: torch.Tensor) -> Batch | ShardedBatch:
        return self.data.batch(rows)


@contextmanager
def naming_the_validation_set() -> Iterator[None]:
    try:
        yield
    except OutboardError as error:
        raise type(error)(f"in the validation set, {error.message}", error.metadata) from None
