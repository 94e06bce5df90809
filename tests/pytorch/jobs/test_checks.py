"""Mistakes that are found before a job is queued."""

import pytest
import torch
from torch import nn

from outboard import pytorch
from tests.pytorch.conftest import exported
from tests.pytorch.jobs.eager import Bags
from tests.support import fails

X, Y = torch.arange(40.0).view(10, 4) / 40, torch.arange(10) % 3
TOKENS = torch.arange(20).view(10, 2)
WITH_NAN = torch.where(torch.arange(100)[:, None] == 77, torch.nan, X.repeat(10, 1))


def bags(**given):
    return {"module": Bags(), "x": TOKENS, **given}


def renormed():
    return nn.Sequential(nn.Embedding(20, 3, max_norm=0.1), nn.Flatten())


CASES = {
    "the labels go from 0 to 7": {"y": torch.arange(10) % 8},
    "in the validation set, the labels go from": {"held": {"x": X, "y": Y + 1}},
    "in the validation set, input 'input' must have shape": {"held": {"x": X[:, :2], "y": Y}},
    "in the validation set, .* NaN .* in row 77": {"held": {"x": WITH_NAN, "y": Y.repeat(10)}},
    "NaN or an infinity in row 77": {"x": WITH_NAN, "y": Y.repeat(10)},
    "adamw cannot use the sparse gradient of 'table.weight'": bags(accumulate=2, batch_size=2),
    "sparse, and PyTorch cannot clip": bags(optimizer=pytorch.SGD(), clip_norm=1),
    "depends on none of the parameters": bags(only="unused.*"),
    "LBFGS needs exact gradients": {"optimizer": pytorch.LBFGS(), "clip_norm": 1},
    "would update the weights only after 5": {"accumulate": 5},
    "patience needs a validation set": {"patience": 2, "validation": 0.0},
    "leaves none of 10 rows": {"validation": 0.99},
    "shards must be at least 1": {"shards": 0},
    "would give the model 1 rows": {"module": nn.BatchNorm1d(4), "batch_size": 1},
    "writes to the parameter '0.weight'": {"module": renormed(), "x": TOKENS, "shards": 2},
}


@pytest.mark.large
@pytest.mark.parametrize("cause", CASES)
def test_it_is_refused_by_name(ob, name, arrays, cause):
    given = {"module": nn.Linear(4, 3), "x": X, "y": Y, **CASES[cause]}
    module, x, y, held = (given.pop(key, None) for key in ("module", "x", "y", "held"))
    model = exported(module, x[:4].clone())
    if held:
        given["validation"] = arrays(**held)
    reason = "NOT_FINITE" if "row 77" in cause else "INVALID_ARGUMENT"
    reason = {"would give": "NOT_FINITE", "writes to ": "UNSUPPORTED"}.get(cause[:10], reason)
    with fails(reason, cause):
        ob.pytorch.submit(name, model=model, data=arrays(x=x, y=y), **given)
    assert not ob.pytorch.jobs(name)
