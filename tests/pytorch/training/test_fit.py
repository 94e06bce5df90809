"""Passes over a data set: what they report, what they refuse, and how they are steered."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import outboard
from outboard import wire
from outboard.pytorch import SGD, Loss, layers
from outboard.pytorch.v1 import training_pb2 as pb
from outboard.wire.methods import method_for
from tests.support import fails

CE = {"loss": "cross_entropy"}
NAMED = {"name": "cross_entropy"}
X = 3 * torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 0, 0, 0, 1, 2, -100, -100, -100, 2, 1, -100])
SOFT = X[:, :3].softmax(1)
WEIGHTS = torch.tensor([0.1, 1, 9])
LOSSES = [
    ("cross_entropy", Y, {}),
    ("cross_entropy", Y, {"weight": WEIGHTS}),
    ("cross_entropy", Y, {"weight": WEIGHTS, "reduction": "sum"}),
    ("cross_entropy", Y, {"weight": torch.tensor([0.0, 1, 2]), "label_smoothing": 0.2}),
    ("cross_entropy", SOFT, {"weight": WEIGHTS}),
    ("nll_loss", Y.clamp(min=0), {"weight": WEIGHTS, "ignore_index": 0}),
    ("multi_margin_loss", Y.clamp(min=0), {"weight": WEIGHTS}),
    ("kl_div", SOFT, {"reduction": "batchmean"}),
    ("mse_loss", SOFT, {}),
]


class EnoughError(Exception):
    pass


def learner(worker, lr=0.1, **recipe):
    worker.seed(0)
    model = worker.build(5, [layers.Linear(out_features=3)])
    return model, worker.optimizer(model, SGD(lr=lr), **recipe)


def twin_of(model):
    twin = nn.Sequential(nn.Linear(5, 3))
    twin.load_state_dict({name: torch.tensor(each) for name, each in model.state_dict().items()})
    return twin


@pytest.mark.parametrize(("name", "target", "options"), LOSSES)
def test_a_loss_and_its_gradient_do_not_depend_on_the_batch_size(ob, name, target, options):
    loss, twin = Loss(name, **options), twin_of(learner(ob.pytorch)[0])
    whole = getattr(functional, name)(twin(X), target, **options)
    whole.backward()
    stepped = (twin[0].weight - 0.1 * twin[0].weight.grad).detach()
    accuracies = set()
    for size, batches in ((1, 12), (3, 4), (5, 3), (12, 1)):
        model, optimizer = learner(ob.pytorch, accumulate=batches)
        metrics = model.evaluate(X, target, loss=loss, batch_size=size)
        accuracies.add(metrics.accuracy)
        (epoch,) = optimizer.fit(X, target, loss=loss, batch_size=size, shuffle=False)
        assert [metrics.loss, epoch.loss] == pytest.approx([whole.item()] * 2, rel=1e-5)
        np.testing.assert_allclose(model.state_dict()["0.weight"], stepped, atol=1e-5)
    assert len(accuracies) == 1


def test_uneven_accumulation_resumes_from_a_checkpoint(ob, tmp_path):
    (model, first), (other, resumed) = (learner(ob.pytorch, accumulate=2) for _ in range(2))
    first.train_step(X[:5], Y[:5], **CE)
    first.save_checkpoint(tmp_path / "run")
    resumed.load_checkpoint(tmp_path / "run")
    for optimizer in (first, resumed):
        assert optimizer.train_step(X[5:], Y[5:], **CE).updated
    np.testing.assert_equal(other.state_dict(), model.state_dict())


def test_batches_whose_targets_are_all_ignored_update_nothing(ob):
    _, optimizer = learner(ob.pytorch)
    optimizer.fit(X, Y, batch_size=3, shuffle=False, **CE)
    assert optimizer.state().steps == 3
    with fails("INVALID_ARGUMENT", "every target is ignored"):
        optimizer.fit(X[6:9], Y[6:9], **CE)
    _, optimizer = learner(ob.pytorch, accumulate=2)
    assert not any(optimizer.train_step(X[6:9], Y[6:9], **CE).updated for _ in range(2))


@pytest.mark.parametrize(
    ("reason", "cause", "inputs", "target"),
    [
        ("INVALID_ARGUMENT", "whole numbers", X, Y + 0.5),
        ("INVALID_ARGUMENT", "from 0 to 3", X, torch.tensor([0] * 11 + [3])),
        ("INVALID_ARGUMENT", "needs a target", X, None),
        ("INVALID_ARGUMENT", "must have shape", X[:, 1:], Y),
        ("INVALID_ARGUMENT", r"\[12, 11\]", X, Y[1:]),
        ("NOT_FINITE", "row 10", X.index_fill(0, torch.tensor(10), torch.nan), Y),
    ],
)
def test_a_mistake_in_the_validation_set_costs_no_step(ob, reason, cause, inputs, target):
    _, optimizer = learner(ob.pytorch)
    with fails(reason, f"in the validation set, .*{cause}"):
        optimizer.fit(X, Y, batch_size=4, validation=(inputs, target), **CE)
    assert optimizer.state().steps == 0


def test_a_late_row_that_the_model_refuses_is_found_before_training(ob):
    model = ob.pytorch.build((), [layers.Embedding(num_embeddings=4, embedding_dim=3)])
    optimizer, ids = ob.pytorch.optimizer(model, SGD()), np.zeros(99, int)
    with fails("EXECUTION_FAILED", "in the validation set"):
        optimizer.fit(ids, ids, validation=(np.r_[ids[1:], 4], ids), **CE)
    assert optimizer.state().steps == 0


def test_the_trial_before_a_fit_is_hidden_from_the_modes(ob):
    _, optimizer = learner(ob.pytorch)
    with ob.pytorch.mode("flops") as step:
        optimizer.train_step(X, Y, **CE)
    with ob.pytorch.mode("flops") as fit:
        optimizer.fit(X, Y, **CE)
    assert fit.report().flops == step.report().flops


def test_a_callback_steers_and_stops_training_exactly(ob):
    (model, optimizer), rates = learner(ob.pytorch), []

    def on_progress(now):
        if now.batches_done == now.batches:
            rates.append(now.lr)
            optimizer.set_lr(optimizer.get_lr() / 2)
            if now.epoch == 2:
                raise EnoughError

    handles = ob.pytorch.memory().live_handles
    with pytest.raises(EnoughError):
        optimizer.fit(X, Y, epochs=10**6, shuffle=False, on_progress=on_progress, **CE)
    assert (rates, optimizer.state().epochs) == ([0.1, 0.05, 0.025], 3)
    assert ob.pytorch.memory().live_handles == handles
    other, by_hand = learner(ob.pytorch)
    for rate in rates:
        by_hand.set_lr(rate)
        by_hand.train_step(X, Y, **CE)
    np.testing.assert_equal(model.state_dict(), other.state_dict())


def test_a_fit_keeps_its_data_alive_and_then_frees_it(ob):
    _, optimizer = learner(ob.pytorch)
    before = ob.pytorch.memory().live_bytes
    x, y = ob.pytorch.tensor(X), ob.pytorch.tensor(Y)

    def release(now):
        if now.epoch == 0 and now.batches_done == now.batches:
            x.release()
            y.release()
        assert ob.pytorch.memory().live_bytes > before + X.nbytes

    assert len(optimizer.fit(x, y, epochs=2, validation=(x, y), on_progress=release, **CE)) == 2
    assert ob.pytorch.memory().live_bytes == before


def test_asyncio_stops_exactly_and_sets_the_rate_during_a_fit(workers):
    def stop(now):
        if now.epoch == 2:
            raise EnoughError

    async def main():
        async with outboard.aio.connect(pytorch=workers.addresses["pytorch"]) as ob:
            model = await ob.pytorch.build(5, [layers.Linear(out_features=3)])
            optimizer = await ob.pytorch.optimizer(model, SGD())

            async def stop_later(_):
                if (await optimizer.state()).epochs == 5:
                    raise EnoughError

            for callback, epochs in ((stop, 3), (stop_later, 5)):
                with pytest.raises(EnoughError):
                    await optimizer.fit(X, Y, epochs=10**6, on_progress=callback, **CE)
                assert (await optimizer.state()).epochs == epochs
            endless = asyncio.create_task(optimizer.fit(X, Y, epochs=10**9, **CE))
            for _ in range(20):
                await optimizer.set_lr(0.5)
            assert not endless.done()
            endless.cancel()

    asyncio.run(main())


def test_a_fit_that_has_failed_does_not_pass_for_finished(ob):
    _, optimizer = learner(ob.pytorch)
    data = {
        "inputs": [{"shape": [1, 5], "numbers": [np.nan] * 5}],
        "target": {"shape": [1], "numbers": [1]},
    }
    request = pb.FitRequest(optimizer=optimizer._handle, data=data, loss=NAMED, epochs=1)
    turn = pb.ContinueFitRequest(fit=ob.pytorch.call(pb.StartFitRequest(fit=request)).fit)
    with fails("NOT_FINITE", "input 'input' holds a NaN or an infinity in row 0"):
        ob.pytorch.call(turn)
    with fails("INVALID_ARGUMENT", "has failed"):
        ob.pytorch.call(turn)


@pytest.mark.parametrize("rows", [1, 50_000], ids=["short epochs", "one long epoch"])
def test_over_raw_grpc_the_rate_changes_at_the_next_step(workers, ob, rows):
    model, optimizer = learner(ob.pytorch)
    x, y = ob.pytorch.tensor(X[:1].repeat(rows, 1)), ob.pytorch.zeros(rows, "int64")
    data = {"inputs": [{"handle": x._handle}], "target": {"handle": y._handle}}
    headers = [(wire.LEASE_HEADER, optimizer._driver.lease.id)]

    with grpc.insecure_channel(workers.addresses["pytorch"]) as channel:

        def call(kind, **fields):
            method = method_for(kind)
            stub = getattr(channel, method.shape)(
                method.path, kind.SerializeToString, method.response.FromString
            )
            return stub(kind(optimizer=optimizer._handle, **fields), 60, headers)

        reports = call(pb.FitRequest, data=data, loss=NAMED, epochs=10**9, batch_size=1)
        before = next(reports)
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(call, pb.GetOptimizerStateRequest)
            with pytest.raises(grpc.RpcError, match="cannot be negative"):
                call(pb.SetLearningRateRequest, lr=-1)
            call(pb.SetLearningRateRequest, lr=0)  # While nobody reads the reports.
            while (report := next(reports)).lr:
                before = report
            assert not waiting.done()
            reports.cancel()
            assert waiting.result().groups[0].lr == 0
    other, by_hand = learner(ob.pytorch)
    by_hand.fit(X[:1], [0], epochs=before.epoch * rows + before.batches_done, **CE)
    np.testing.assert_equal(model.state_dict(), other.state_dict())
