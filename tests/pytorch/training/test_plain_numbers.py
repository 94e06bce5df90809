"""A language with one kind of number sends float64 to convert, and trains as typed arrays do."""

import numpy as np
import pytest
import torch
from torch import nn

from outboard.pytorch import SGD, Loss, layers
from outboard.pytorch.v1 import training_pb2 as pb
from tests.pytorch.conftest import exported
from tests.serving.test_state import scripted
from tests.support import fails

X = np.random.default_rng(0).normal(size=(40, 5))
Y = np.where(np.arange(40) % 7, np.arange(40) % 3, -100)


def plain(array):
    return np.float64(array).tolist()


def optimizer_of(worker, **recipe):
    worker.seed(0)
    return worker.optimizer(worker.build(5, [layers.Linear(out_features=3)]), SGD(lr=0.1), **recipe)


@pytest.mark.parametrize("loss", ["cross_entropy", Loss("nll", weight=[1, 2, 0.5])])
def test_labels_train_as_integers_do(ob, loss):
    def losses(x, y):
        optimizer = optimizer_of(ob.pytorch, accumulate=2)
        steps = [optimizer.train_step(x[:n], y[:n], loss=loss).loss for n in (3, 20, 40)]
        return [*steps, optimizer.fit(x, y, loss=loss)[0].loss]

    assert losses(plain(X), plain(Y)) == losses(np.float32(X), Y)
    with fails("INVALID_ARGUMENT", "whole numbers"):
        losses(plain(X), plain(Y + 0.5))


def test_labels_serve_in_a_dry_run(ob):
    optimizer = optimizer_of(ob.pytorch)
    with ob.pytorch.mode("fake"):
        assert not optimizer.train_step(plain(X), plain(Y), loss="cross_entropy").updated


def test_a_float64_model_gets_every_digit(ob):
    x, y, module = torch.tensor(X), torch.tensor(X[:, :1] / 3), nn.Linear(5, 1).double()
    model = ob.pytorch.load(exported(nn.Linear(5, 1).double(), x))
    model.load_state_dict({name: each.tolist() for name, each in module.state_dict().items()})
    expected = pytest.approx(nn.functional.mse_loss(module(x), y).item(), rel=1e-13)
    assert model.evaluate(plain(x), plain(y), loss="mse").loss == expected
    optimizer = ob.pytorch.optimizer(model, SGD(lr=0.1))
    assert optimizer.train_step(plain(x), plain(y), loss="mse").loss == expected


@pytest.mark.parametrize("rows", [1, 100_000], ids=["by value", "uploaded"])
def test_a_model_that_names_no_type_takes_its_weights_and_refuses_what_does_not_fit(ob, rows):
    model = ob.pytorch.load(scripted(nn.Linear(5, 1)))
    (output,) = model.run([[0.5] * 5] * rows).values()
    assert output.dtype == np.float32
    with fails("INVALID_ARGUMENT", "cannot hold 1e"):
        model.run([[1e300] * 5] * rows)


@pytest.mark.parametrize("given", [{}, {"batch_size": 0, "shuffle": False, "epochs": 2}])
def test_a_raw_fit_means_what_pythons_does(ob, given):
    expected = {"epochs": 1, "batch_size": 32, "shuffle": True} | given
    epochs = optimizer_of(ob.pytorch).fit(plain(X), Y, loss="cross_entropy", **expected)
    data = {
        "inputs": [{"shape": X.shape, "numbers": X.ravel()}],
        "target": {"shape": Y.shape, "numbers": Y},
    }
    optimizer = optimizer_of(ob.pytorch)
    request = pb.FitRequest(
        optimizer=optimizer._handle, data=data, loss={"name": "cross_entropy"}, **given
    )
    turn = pb.ContinueFitRequest(fit=ob.pytorch.call(pb.StartFitRequest(fit=request)).fit)
    reports = iter(lambda: ob.pytorch.call(turn).progress, pb.FitResponse())
    assert [each for each in reports if each.batches_done == each.batches] == epochs
