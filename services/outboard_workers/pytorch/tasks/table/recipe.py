"""How a table's model is trained where a job does not say."""

import math
from typing import NamedTuple

from outboard.pytorch.v1.jobs_pb2 import JobSpec
from outboard.pytorch.v1.optimizers_pb2 import OptimizerOptions
from outboard.pytorch.v1.training_pb2 import Recipe

#: With fewer rows, none can be spared, and a score on them would mean little.
_LEAST_VALIDATED = 50
#: With fewer, a network learns the rows by heart unless it is held back.
_FEW_ROWS = 2000
_MANY_ROWS = 20_000
_MOST_HELD_OUT = 50_000
_LEAST_STEPS, _LEAST_EPOCHS, _MOST_EPOCHS = 2000, 4, 200


class Defaults(NamedTuple):
    optimizer: OptimizerOptions
    recipe: Recipe
    epochs: int
    batch_size: int
    validation: float
    patience: int
    #: Without it, one confident mistake among a few held-out rows makes an early epoch the best.
    label_smoothing: float


def network(rows: int, classifies: bool) -> dict[str, float]:
    if rows < _FEW_ROWS:
        return {"hidden": 128, "dropout": 0.25, "noise": 0.2 if classifies else 0}
    if rows < _MANY_ROWS:
        return {"hidden": 128, "dropout": 0.1, "noise": 0}
    return {"hidden": 256, "dropout": 0.1 if classifies else 0, "noise": 0}


def defaults(rows: int, spec: JobSpec) -> Defaults:
    """They fit the epochs, batch size and validation that ``spec`` gives."""
    validation = min(0.1, _MOST_HELD_OUT / rows) if rows >= _LEAST_VALIDATED else 0
    held_out = spec.validation_fraction if spec.WhichOneof("validation") else validation
    trained = max(rows - round(rows * min(max(0, held_out), 1)), 1)
    batch_size = spec.batch_size or min(max(2 ** round(math.log2(trained) / 2), 32), 1024)
    batches = math.ceil(trained / batch_size)
    # Steps grow with the root of the rows: a large table needs few passes, and a small one many.
    steps = max(_LEAST_STEPS, 25 * math.sqrt(trained))
    epochs = spec.epochs or min(max(math.ceil(steps / batches), _LEAST_EPOCHS), _MOST_EPOCHS)
    optimizer, recipe = OptimizerOptions(), Recipe()
    optimizer.adamw.lr = 1e-3 if trained < _FEW_ROWS else 2e-3
    optimizer.adamw.weight_decay = min(max(1000 / trained, 0.01), 1)
    updates = math.ceil(epochs * batches / (spec.recipe.accumulate or 1))
    recipe.scheduler.polynomial.total_iters = updates  # Down to zero, in a straight line.
    patience, smoothing = max(epochs // 3, 5), 0.05 if trained < _FEW_ROWS else 0
    return Defaults(optimizer, recipe, epochs, batch_size, validation, patience, smoothing)
