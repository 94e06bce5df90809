"""Training on a lease."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import outboard
from outboard.pytorch import LBFGS, SGD, AdamW, layers
from tests.cuda.conftest import CLOSE, DEVICE, assert_close_weights, mlp, rows
from tests.pytorch.conftest import exported, images, seed_both, step_in_process
from tests.support import fails

pytestmark = pytest.mark.large
ON = str(DEVICE)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    outboard.pytorch.export(mlp(), rows()[0], path := tmp_path_factory.mktemp("small") / "net")
    return path


@pytest.mark.parametrize("fused", [False, True])
def test_steps_and_a_checkpoint_follow_eager(ob, workers, bundle, twin, tmp_path, fused):
    def make(client):
        return client.pytorch.optimizer(client.pytorch.load(bundle, device=ON), AdamW(fused=fused))

    remote, direct = make(ob), torch.optim.AdamW(twin.to(DEVICE).parameters(), fused=fused)
    seed_both(ob)
    with workers.new_client() as other:
        for step in range(10):
            if step == 5:
                remote.save_checkpoint(tmp_path / "checkpoint")
                (remote := make(other)).load_checkpoint(tmp_path / "checkpoint")
            x, y = images(seed=step)
            loss = step_in_process(twin, direct, x.to(DEVICE), y.to(DEVICE))
            got = remote.train_step(x, y, loss="cross_entropy").loss
            np.testing.assert_allclose(got, loss, **CLOSE)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_float16_follows_grad_scaler_through_a_checkpoint(ob, small, tmp_path, accumulate):
    def make():
        model = ob.pytorch.load(small, device=ON, autocast="float16")
        return model, ob.pytorch.optimizer(model, SGD(lr=0.01), accumulate=accumulate)

    (model, remote), twin = make(), mlp().to(DEVICE)
    direct, scaler = torch.optim.SGD(twin.parameters(), 0.01), torch.amp.GradScaler(DEVICE.type)
    for step in range(1, 21):
        x, target = rows(seed=step)[0], 40 * rows(seed=-step)[0][:, :3]
        with torch.autocast(DEVICE.type, torch.float16):
            loss = functional.mse_loss(twin(x.to(DEVICE)), target.to(DEVICE))
        scaler.scale(loss / accumulate).backward()
        if not step % accumulate:
            scaler.step(direct), scaler.update(), direct.zero_grad()
        remote.train_step(x, target, loss="mse")
        if step in (3, 15):  # While gradients overflow, and after.
            remote.save_checkpoint(tmp_path / "checkpoint")
            model, remote = make()
            remote.load_checkpoint(tmp_path / "checkpoint")
        assert remote.state().loss_scale == scaler.get_scale()
    state = remote.state()
    assert state.steps and state.skipped_steps  # noqa: PT018
    assert state.steps + state.skipped_steps == 20 // accumulate
    assert_close_weights(model.state_dict(), twin)


@pytest.mark.parametrize(
    "options", [SGD(lr=1e7), LBFGS(lr=1e7, max_iter=1, tolerance_grad=0, tolerance_change=0)]
)
def test_float16_keeps_gradients_that_it_would_round_to_zero(ob, options):
    model = ob.pytorch.build(4, [layers.Linear(out_features=1)], device=ON, autocast="float16")
    model.load_state_dict({"0.weight": np.zeros((1, 4), "f"), "0.bias": np.zeros(1, "f")})
    x, target = np.ones((1, 4), "f"), np.full((1, 1), 5e-9, "f")
    assert ob.pytorch.optimizer(model, options).train_step(x, target, loss="mse").updated
    np.testing.assert_allclose(model.state_dict()["0.bias"], 0.1, rtol=0.01)


def test_lbfgs_evaluates_again_after_an_overflow(ob, small):
    model = ob.pytorch.load(small, device=ON, autocast="float16")
    optimizer, (x, _) = ob.pytorch.optimizer(model, LBFGS(lr=0.1, max_iter=2)), rows()
    assert optimizer.train_step(x, 40 * x[:, :3], loss="mse").updated
    assert 1 < optimizer.state().loss_scale < 2**16


def test_a_gradient_that_no_scale_mends_is_an_error(ob):
    class Root(nn.Module):
        def __init__(self):
            super().__init__()
            self.zero = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return x.sum() * self.zero.sqrt()

    model = ob.pytorch.load(exported(Root(), rows()[0]), device=ON, autocast="float16")
    optimizer = ob.pytorch.optimizer(model, SGD(lr=0.1))
    assert not any(optimizer.train_step(rows()[0]).updated for _ in range(16))
    with fails("NOT_FINITE", "zero"):
        optimizer.train_step(rows()[0])


def test_a_checkpoint_goes_from_float32_to_float16_and_back(ob, small, tmp_path):
    path = tmp_path / "checkpoint"
    for steps, (autocast, scale) in enumerate([(None, 0), ("float16", 2**16), (None, 0)]):
        optimizer = ob.pytorch.optimizer(
            ob.pytorch.load(small, device=ON, autocast=autocast), SGD()
        )
        if steps:
            optimizer.load_checkpoint(path)
        assert (optimizer.state().batches, optimizer.state().loss_scale) == (steps, scale)
        optimizer.train_step(*rows(), loss="cross_entropy")
        optimizer.save_checkpoint(path)


class OwnLoss(nn.Sequential):
    def forward(self, x, y):
        return functional.binary_cross_entropy(super().forward(x), y)


@pytest.mark.parametrize("own", [False, True])
def test_binary_cross_entropy_under_autocast(fragile, own):
    net, x = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), rows()[0]
    y = (x[:, :1] > 0).float()
    file = exported(OwnLoss(*net), x, y) if own else exported(net, x)
    model = fragile.pytorch.load(file, device=ON, autocast="bfloat16")
    optimizer = fragile.pytorch.optimizer(model, SGD(lr=0.1))

    def step(y):
        if own:
            return optimizer.train_step({"x": x, "y": y})
        return optimizer.train_step(x, y, loss="binary_cross_entropy")

    with fails("EXECUTION_FAILED", "between 0 and 1, and one is 2"):
        step(2 * y)
    assert step(y).loss == pytest.approx(functional.binary_cross_entropy(net(x), y).item(), 0.02)


class Recurrent(nn.Module):
    def __init__(self, kind, dropout):
        super().__init__()
        self.cell = kind(4, 3, num_layers=2, dropout=dropout, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0][:, -1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "traced"), [(nn.LSTM, False), (nn.GRU, True)])
def test_an_rnn_from_eval_mode_trains_without_dropout(fragile, tmp_path, kind, traced):
    net, x, y = Recurrent(kind, 0.5).eval(), torch.randn(8, 5, 4), rows()[1]
    torch.jit.trace(net, x).save(tmp_path / "net.pt")
    file = tmp_path / "net.pt" if traced else exported(net, x, dynamic=False)
    model = fragile.pytorch.load(file, device=ON)
    fragile.pytorch.optimizer(model, SGD(lr=0.1)).train_step(x, y, loss="cross_entropy")
    twin = copy.deepcopy(net).to(DEVICE).train()
    twin.cell.dropout = 0.0
    step_in_process(twin, torch.optim.SGD(twin.parameters(), 0.1), x.to(DEVICE), y.to(DEVICE))
    assert_close_weights(model.state_dict(), twin)


def test_a_wrong_label_or_index_loses_no_training(fragile):
    words = [layers.Embedding(num_embeddings=10, embedding_dim=3), layers.Flatten()]
    model = fragile.pytorch.build([1], words, device=ON)
    optimizer, ids = fragile.pytorch.optimizer(model, SGD(lr=0.1)), np.int64([[1], [9]])
    for label in (3, -1):
        with fails("EXECUTION_FAILED", f"the label {label} is out of bounds for 3 classes"):
            optimizer.train_step(ids, [0, label], loss="cross_entropy")
    with fails("EXECUTION_FAILED", "10 is out of bounds for a size of 10"):
        optimizer.train_step(ids + 1, [0, 1], loss="cross_entropy")
    assert optimizer.train_step(ids, [2, -100], loss="cross_entropy").steps == 1


def test_a_failed_step_leaves_the_buffers(ob, small):
    model, (x, y) = ob.pytorch.load(small, device=ON), rows()
    with fails("NOT_FINITE"):
        ob.pytorch.optimizer(model, SGD()).train_step(x / 0, y, loss="cross_entropy")
    assert_close_weights(model.state_dict(), mlp())


def test_a_trace_sees_the_backward_pass(ob, bundle):
    model = ob.pytorch.load(bundle, device=ON, autocast="bfloat16")
    with ob.pytorch.mode("trace") as trace:
        ob.pytorch.optimizer(model, AdamW()).train_step(*images(), loss="cross_entropy")
    assert any(op.phase == "backward" and op.module == "0" for op in trace.report().ops)
