"""A pass over a data set that measures a model, and changes nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from outboard.errors import ExecutionError, OutboardError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base import devices
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training import preflight
from outboard_workers.pytorch.training.datasets import Examples
from outboard_workers.pytorch.training.losses import MeanLoss, Objective
from outboard_workers.pytorch.training.shards import derive_seed
from outboard_workers.pytorch.training.team import ALONE, Team

_MOST_CLASSES = 256
#: The loss, its weight, the hits, the targets that count, the squared error, and the classes.
_NO_BATCH = (0.0,) * 6


@dataclass(frozen=True)
class Measures:
    metrics: pb.Metrics
    #: A row for each true class. Empty if there are none, or too many.
    confusion: Sequence[Sequence[int]]
    #: Summed over every element of a regression's targets.
    squared_error: float


class Evaluation:
    """It leaves out a last batch that the model cannot take, where training would."""

    def __init__(
        self, model: Model, data: Examples, objective: Objective, drop_last: bool = False
    ) -> None:
        self._model, self.data, self.objective = model, data, objective
        rest = len(data) % data.batch_size
        if (rest == 1 or drop_last) and rest and not preflight.takes(model, data, rest, False):
            data.choices.skipped = rest
        self.examples = len(data) - data.choices.skipped
        data.check_sizes({data.batch_size, self.examples % data.batch_size})

    def run(self, context: Context, team: Team = ALONE, seed: int | None = None) -> Measures:
        """Members take batches in turn, and all add them up in order, to get the same bits."""
        model, size = self._model, self.data.batch_size
        loss, hits, tries, squared_error, classes = MeanLoss(self.objective), 0.0, 0.0, 0.0, 0
        confusion: list[torch.Tensor] = []
        with model.transaction(learning=False, commit=False), model.autocast(), torch.no_grad():
            for turn in range(0, self.examples, size * team.size):
                context.check_cancelled()
                team.check()
                own: Sequence[float] = _NO_BATCH
                if (start := turn + team.rank * size) < self.examples:
                    if seed is not None:
                        devices.seed(derive_seed(seed, "validation", start), model.device)
                    rows = torch.arange(start, min(start + size, self.examples))
                    try:
                        with failing_as(ExecutionError, "the evaluation failed"):
                            own = self._measure(rows, confusion)
                    except OutboardError as error:
                        team.fail(error)
                for value, weight, hit, tried, error_part, seen in team.gather(own):
                    loss.add(value, weight)
                    hits, tries = hits + hit, tries + tried
                    squared_error, classes = squared_error + error_part, max(classes, int(seen))
        metrics = pb.Metrics(
            loss=loss.value,
            accuracy=hits / tries if tries else None,
            examples=self.examples,
            choices=self.data.choices,
        )
        return Measures(metrics, _total(confusion, classes, team), squared_error)

    def _measure(self, rows: torch.Tensor, confusion: list[torch.Tensor]) -> Sequence[float]:
        objective, batch = self.objective, self.data.batch(rows)
        prediction, target = objective.pair(self._model(batch.inputs, False), batch.target)
        weight = objective.weight(target, batch)
        loss = objective.scalar(prediction, target, summed=not weight).item()
        if target is None:
            return loss, weight, 0, 0, 0, 0
        if not (found := objective.classes(prediction, target)):
            return loss, weight, 0, 0, (prediction - target).abs().double().square().sum().item(), 0
        predicted, true, classes = found
        if classes <= _MOST_CLASSES:
            counts = (true * classes + predicted).bincount(minlength=classes**2)
            confusion[:] = [sum(confusion, counts)]
        return loss, weight, int((predicted == true).sum()), len(true), 0, classes


def _total(own: Sequence[torch.Tensor], classes: int, team: Team) -> list[list[int]]:
    if not 0 < classes <= _MOST_CLASSES:
        return []
    parts = team.gather(own[0].tolist() if own else [0] * classes**2)
    counts = [int(math.fsum(cell)) for cell in zip(*parts, strict=True)]
    return [counts[row * classes : (row + 1) * classes] for row in range(classes)]
