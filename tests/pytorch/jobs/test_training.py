"""What a job computes, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from outboard import pytorch
from outboard.pytorch import Loss, schedulers
from tests.jobs.training import ENDLESS, weights_of, when
from tests.pytorch.conftest import exported, images
from tests.pytorch.jobs import eager
from tests.pytorch.tasks import tiny

pytestmark = pytest.mark.filterwarnings("ignore:the job ")


@pytest.fixture(autouse=True)
def _on_one_thread():
    with eager.one_thread():
        yield


def test_one_shard_has_the_bits_of_the_plain_loop(train, arrays, bundle, twin):
    x, y = images(21)
    job = train(
        model=bundle,
        data=arrays(x=x.double(), y=y.numpy().astype(np.uint16)),
        optimizer=pytorch.AdamW(),
        scheduler=schedulers.OneCycleLR(max_lr=0.05, total_steps=9),
        clip_norm=0.5,
        epochs=3,
        batch_size=8,
        seed=5,
    )
    optimizer, step = optim.AdamW(twin.parameters()), 0
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
    for epoch in range(3):
        for rows in eager.batches(21, 8, epoch, seed=5):
            eager.seed_shard(5, step)
            optimizer.zero_grad()
            functional.cross_entropy(twin(x[rows]), y[rows]).backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            step += 1
    assert weights_of(job) == eager.bits_of(twin)
    assert job.status().step == job.status().steps == 9


def test_shards_are_weighted_and_added_along_the_tree(train, arrays, bundle, twin):
    """The last batch has fewer rows than there are shards."""
    x, y = images(24)
    options = {"optimizer": pytorch.SGD(lr=0.1), "epochs": 1, "batch_size": 11, "shards": 3}
    job = train(model=bundle, data=arrays(x=x, y=y), **options)
    optimizer = optim.SGD(twin.parameters(), lr=0.1)
    for step, rows in enumerate(eager.batches(24, 11, epoch=0)):
        copies = [twin, copy.deepcopy(twin), copy.deepcopy(twin)][: len(rows)]
        for shard, part in enumerate(rows.tensor_split(len(copies))):
            eager.seed_shard(0, step, shard)
            loss = functional.cross_entropy(copies[shard](x[part]), y[part])
            (loss * (len(part) / len(rows))).backward()
        for first, *others in zip(*(each.parameters() for each in copies), strict=True):
            first.grad = sum((each.grad for each in others), first.grad)
        optimizer.step()
        optimizer.zero_grad()
    assert weights_of(job) == eager.bits_of(twin)


@pytest.mark.parametrize("case", ["accumulation", "lbfgs", "sparse"])
def test_shards_make_the_update_of_the_whole_batch(train, arrays, case):
    module, x, y = nn.Linear(4, 3), torch.randn(24, 4), torch.randint(3, (24,))
    size, options, given = 12, {}, {}
    if case == "accumulation":
        y[::3], options = -100, {"weight": torch.tensor([0.0, 1, 3])}
        ours, theirs = pytorch.SGD(lr=0.5), optim.SGD(module.parameters(), lr=0.5)
        given = {"batch_size": 4, "accumulate": 3}
    elif case == "lbfgs":
        ours, theirs = pytorch.LBFGS(max_iter=3), optim.LBFGS(module.parameters(), max_iter=3)
    else:
        module, x = eager.Bags(), torch.randint(40, (24, 2))
        ours, theirs = pytorch.SparseAdam(lr=0.1), optim.SparseAdam(module.parameters(), lr=0.1)
    job = train(
        model=exported(module, x),
        data=arrays(x=x, y=y),
        loss=Loss("cross_entropy", **options),
        **{"optimizer": ours, "shards": 4, "batch_size": size, **given},
    )
    for rows in eager.batches(24, size, epoch=0):

        def closure(rows=rows):
            theirs.zero_grad()
            (loss := functional.cross_entropy(module(x[rows]), y[rows], **options)).backward()
            return loss

        theirs.step(closure)
    for name, bits in weights_of(job).items():
        wanted = module.state_dict()[name].ravel()
        np.testing.assert_allclose(np.frombuffer(bits, np.float32), wanted, atol=2e-4)


def test_the_best_epoch_is_kept_and_training_stops_early(train, arrays):
    module, x, y = nn.Linear(4, 3), torch.randn(40, 4), torch.randint(3, (40,))
    held_x, held_y = x[:15], torch.where(torch.arange(15) < 9, y[:15], (y[:15] + 1) % 3)
    model, losses, states = exported(module, x), [], []
    optimizer = optim.SGD(module.parameters(), lr=0.3)
    plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
    while not losses or len(losses) - 1 - np.argmin(losses) < 3:
        for rows in eager.batches(40, 16, len(losses)):
            optimizer.zero_grad()
            functional.cross_entropy(module(x[rows]), y[rows]).backward()
            optimizer.step()
        losses.append(functional.cross_entropy(module(held_x), held_y).item())
        states.append(copy.deepcopy(module))
        plateau.step(losses[-1])
    job = train(
        model=model,
        data=arrays(x=x, y=y),
        validation=arrays(x=held_x, y=held_y),
        optimizer=pytorch.SGD(lr=0.3),
        scheduler=schedulers.ReduceLROnPlateau(patience=0, factor=0.5),
        epochs=500,
        batch_size=16,
        patience=3,
    )
    status, best = job.status(), states[-4]
    assert [each.validation.loss for each in status.history] == pytest.approx(losses)
    assert weights_of(job) == eager.bits_of(best)
    confusion = np.zeros((3, 3), int)
    np.add.at(confusion, (held_y, best(held_x).argmax(1)), 1)
    assert status.validation.epoch == len(losses) - 3
    assert np.array_equal(status.validation.confusion, confusion)
    assert status.validation.score == status.validation.accuracy == confusion.trace() / 15


def test_a_regression_is_scored_by_its_explained_variance(train, arrays):
    module, x = nn.Linear(4, 1), torch.randn(30, 4)
    y = module(x).detach()[:, 0] + 0.3 * torch.randn(30)
    data = arrays(x=x, y=y)
    job = train(model=exported(module, x), data=data, validation=data, optimizer=pytorch.SGD(lr=0))
    unexplained = functional.mse_loss(module(x)[:, 0], y) / y.var(correction=0)
    assert job.status().validation.score == pytest.approx(1 - unexplained.item(), rel=1e-4)


def test_a_plain_model_takes_a_table_and_each_class_is_held_out(ob, train, tmp_path):
    kinds = ["common"] * 80 + ["rare"] * 20 + ["single"]
    lines = [f"{row % 7},{row % 3},{kind}\n" for row, kind in enumerate(kinds)]
    (tmp_path / "rows.csv").write_text("a,b,label\n" + "".join(lines))
    model = exported(nn.Linear(2, 3), torch.zeros(4, 2))
    job = train(model=model, data=ob.pytorch.dataset(tmp_path / "rows.csv"), validation=0.2)
    found = job.status().validation
    assert found.labels == ("common", "rare", "single")
    assert list(map(sum, found.confusion)) == [16, 4, 0]


def test_a_validation_table_may_have_its_columns_in_another_order(ob, train, tmp_path):
    (tmp_path / "rows.csv").write_text("input,b,label\n1,2,0.5\n3,5,1.5\n")
    (tmp_path / "held.csv").write_text("label,B,input\n0.5,2,1\n1.5,5,3\n")
    data, held = (ob.pytorch.dataset(tmp_path / each) for each in ("rows.csv", "held.csv"))
    model = exported(nn.Linear(2, 1), torch.zeros(4, 2))
    job = train(model=model, data=data, validation=held, optimizer=pytorch.SGD(lr=0))
    (epoch,) = job.status().history
    assert epoch.validation.loss == pytest.approx(epoch.loss)


@pytest.mark.parametrize("content", ["input,label\n1,0\n3,2\n", "input,b,label\n1,0,0\n3,0,2\n"])
def test_a_model_that_states_no_shape_takes_a_table_as_a_matrix(ob, train, tmp_path, content):
    linear = nn.Linear(content.partition("\n")[0].count(","), 1, bias=False)
    nn.init.ones_(linear.weight)
    torch.jit.script(linear).save(tmp_path / "linear.pt")
    data = ob.pytorch.dataset(content.encode())
    job = train(model=tmp_path / "linear.pt", data=data, loss="mse", optimizer=pytorch.SGD(lr=0))
    assert job.status().history[0].loss == 1


def test_a_model_with_a_fixed_batch_size_gets_that_and_a_warning(train, arrays):
    model = exported(nn.Linear(4, 3), torch.zeros(5, 4), dynamic=False)
    data = arrays(x=torch.randn(23, 4), y=torch.randint(3, (23,)), notes=torch.zeros(23, 9))
    status = train(model=model, data=data, validation=data, shards=2).status()
    assert (status.spec.batch_size, status.steps, status.validation.examples) == (10, 2, 20)
    assert [("'notes'" in each, "of 3 of" in each) for each in status.warnings] == [
        (True, False),
        (False, True),
        (False, True),
    ]


def test_a_schedule_goes_on_from_a_new_rate(ob, name, arrays, bundle):
    x, y = images(16)
    schedule = schedulers.CosineAnnealingWarmRestarts(t_0=ENDLESS)  # It ignores a plain change.
    job = ob.pytorch.submit(
        name, model=bundle, data=arrays(x=x, y=y), scheduler=schedule, epochs=ENDLESS, threads=1
    )
    when(job, lambda status: status.step)
    job.set_lr(0.02)
    step = when(job, lambda status: status.lr > 0.01).step
    assert when(job, lambda status: status.step > step + 2).lr == pytest.approx(0.02, rel=1e-3)


@pytest.mark.large
def test_adapters_and_a_new_head_learn_text(ob, train, tmp_path):
    lines = [
        f"{word} {other},{word}\n" for word in ("refund", "parcel") for other in tiny.WORDS[:3]
    ]
    (tmp_path / "rows.csv").write_text("body,team\n" + "".join(lines) * 8)
    (tmp_path / "held.csv").write_text("Body,Team\nparcel is,parcel\n")
    data, held = (
        ob.pytorch.dataset(tmp_path / each, text="body", label="team")
        for each in ("rows.csv", "held.csv")
    )
    job = train(
        model=tiny.text_model(tmp_path / "base"),
        data=data,
        validation=held,
        lora=2,
        shards=2,
        optimizer=pytorch.AdamW(lr=0.02),
        epochs=20,
    )
    found = job.status().validation
    assert (found.labels, found.confusion) == (("parcel", "refund"), ((1, 0), (0, 0)))
    job.save(tmp_path / "tuned.bundle")
    answers = ob.pytorch.load(tmp_path / "tuned.bundle").run({"text": ["refund my", "parcel my"]})
    assert list(answers["label"]) in (["refund", "parcel"], [b"refund", b"parcel"])
