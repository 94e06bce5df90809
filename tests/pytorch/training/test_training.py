import asyncio
import itertools
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import outboard
from outboard.pytorch import LBFGS, SGD, Adam, AdamW, Loss, Rprop, layers, schedulers
from tests.faults.relay import Relay
from tests.pytorch.conftest import assert_same_weights, exported, images, seed_both, step_in_process
from tests.support import cli, fails, lacking

CE = {"loss": "cross_entropy"}


def pair(ob, bundle, twin, **recipe):
    model = ob.pytorch.load(bundle)
    remote = ob.pytorch.optimizer(model, SGD(lr=0.05, momentum=0.9), **recipe)
    seed_both(ob)
    return model, remote, torch.optim.SGD(twin.parameters(), lr=0.05, momentum=0.9)


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        (
            "cross_entropy",
            "classes",
            {"label_smoothing": 0.1, "ignore_index": 1, "weight": torch.tensor([1.0, 2, 3])},
        ),
        ("cross_entropy", "reals", {"reduction": "sum"}),
        ("nll_loss", "classes", {}),
        ("multi_margin_loss", "classes", {"margin": 0.5}),
        ("smooth_l1_loss", "reals", {"beta": 0.3}),
        ("huber_loss", "reals", {"delta": 0.2}),
        ("binary_cross_entropy_with_logits", "reals", {"pos_weight": torch.tensor([1.0, 2, 3])}),
        ("kl_div", "reals", {"reduction": "batchmean", "log_target": True}),
        ("poisson_nll_loss", "reals", {"log_input": False}),
        ("hinge_embedding_loss", "reals", {"margin": 2}),
        ("l1_loss", "reals", {"reduction": "none"}),
        *[
            (name, "reals", {})
            for name in (
                "mse_loss",
                "binary_cross_entropy",
                "soft_margin_loss",
                "multilabel_soft_margin_loss",
            )
        ],
    ],
)
def test_losses_equal_pytorchs(ob, name, target, options):
    prediction = torch.rand(6, 3)
    target = torch.randint(3, (6,)) if target == "classes" else torch.rand(6, 3)
    got = ob.pytorch.loss(prediction, target, Loss(name, **options)).numpy()
    np.testing.assert_array_equal(got, getattr(functional, name)(prediction, target, **options))


def test_a_loss_refuses_what_would_train_on_the_wrong_thing(ob):
    with fails("INVALID_ARGUMENT", r"must have the output's \[4, 1\]"):
        ob.pytorch.loss(torch.ones(4, 1), torch.ones(4), "mse")
    with fails("INVALID_ARGUMENT", "no option 'delta'"):
        ob.pytorch.loss(torch.ones(4), torch.ones(4), Loss("mse", delta=1))


class OwnLoss(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"logits": logits, "loss": functional.cross_entropy(logits, labels)}


def test_the_models_own_loss(ob):
    module, x, y = OwnLoss(4, 3), torch.rand(5, 4), torch.randint(3, (5,))
    optimizer = ob.pytorch.optimizer(ob.pytorch.load(exported(module, x, y)), SGD())
    assert optimizer.train_step({"x": x, "labels": y}).loss == module(x, y)["loss"].item()
    with fails("INVALID_ARGUMENT", r"shape \[5, 3\]"):
        optimizer.train_step({"x": x, "labels": y}, loss=Loss(output="logits"))


@pytest.mark.parametrize("gradient_from", ["the worker", "the client"])
def test_the_parts_equal_the_whole(ob, bundle, twin, gradient_from):
    model, remote, direct = pair(ob, bundle, twin)
    for step in range(3):
        x, y = images(seed=step)
        remote.zero_grad()
        with ob.scope():
            logits = model.forward(x)["output"]
            model.run(x)
            if gradient_from == "the worker":
                ob.pytorch.backward(ob.pytorch.loss(logits, y, "cross_entropy"))
            else:
                here = torch.tensor(logits.numpy(), requires_grad=True)
                functional.cross_entropy(here, y).backward()
                ob.pytorch.backward(logits, here.grad)
        remote.step()
        step_in_process(twin, direct, x, y)
    assert_same_weights(model, twin)
    np.testing.assert_equal(
        model.gradients(), {n: p.grad.numpy() for n, p in twin.named_parameters()}
    )


def test_a_stream_equals_the_loop_whatever_replies_are_lost(workers, bundle, twin):
    with (
        Relay(workers.addresses["pytorch"]) as relay,
        outboard.connect(pytorch=relay.address) as ob,
    ):
        model, remote, direct = pair(ob, bundle, twin)
        batches = [images(seed=step) for step in range(40)]

        def lose_some(result):
            if result.steps % 8 == 1:
                relay.lose_reply()

        losses = remote.train_stream(batches, on_step=lose_some, **CE)
        relay.lose_reply()
        losses.append(remote.train_step(*batches[0], **CE).loss)
        assert relay.faults > 1
        assert losses == [step_in_process(twin, direct, *batch) for batch in [*batches, batches[0]]]
        assert_same_weights(model, twin)


def test_a_stream_takes_large_and_resident_batches_and_stops_at_a_bad_one(ob):
    model = ob.pytorch.build(1000, [layers.Linear(out_features=2)])
    optimizer = ob.pytorch.optimizer(model, SGD())
    x, y = np.ones((1000, 1000), np.float32), np.zeros(1000, np.int32)

    def batches():
        for _ in range(3):
            yield x, y
            yield ob.pytorch.tensor(x[:2]), y[:2]
        yield from ((x, y + 5), (x, y), (x, y))

    with fails("EXECUTION_FAILED", "out of bounds"):
        optimizer.train_stream(batches(), on_step=lambda _: model.run(x[:1]), **CE)
    assert optimizer.state().steps == 6
    assert ob.pytorch.memory().live_bytes < 100_000


def test_epochs_equal_the_loop_in_process(ob, bundle, twin):
    schedule = schedulers.ExponentialLR(gamma=0.5)
    model, remote, direct = pair(ob, bundle, twin, scheduler=schedule, scheduler_interval="epoch")
    (x, y), (held_x, held_y), seen = images(22), images(10, seed=1), []
    results = remote.fit(
        ob.pytorch.tensor(x),
        y,
        epochs=3,
        batch_size=8,
        validation=(held_x, held_y),
        on_progress=seen.append,
        **CE,
    )
    for result in results:
        assert result.lr == direct.param_groups[0]["lr"]
        parts = torch.randperm(22).split(8)
        total = sum(step_in_process(twin.train(), direct, x[i], y[i]) * len(i) for i in parts)
        direct.param_groups[0]["lr"] *= 0.5
        assert result.loss == pytest.approx(total / 22)
        logits = twin.eval()(held_x)
        assert result.validation.loss == pytest.approx(
            functional.cross_entropy(logits, held_y).item()
        )
        assert result.validation.accuracy == (logits.argmax(1) == held_y).sum().item() / 10
    assert_same_weights(model, twin)
    assert (len(results), seen[-1], remote.state().epochs) == (3, results[-1], 3)
    assert remote.fit(x, y, batch_size=8, drop_last=True, **CE)[0].batches == 2
    with fails("INVALID_ARGUMENT", r"\[22, 10\]"):
        remote.fit(x, held_y, **CE)


@pytest.mark.parametrize(("hidden", "batches"), [([], 3), ([layers.BatchNorm()], 2)])
def test_a_last_batch_of_one_is_skipped_only_if_the_model_cannot_take_it(ob, hidden, batches):
    model = ob.pytorch.build(3, [*hidden, layers.Linear(out_features=3)])
    x = torch.randn(9, 3)
    (epoch,) = ob.pytorch.optimizer(model, SGD()).fit(x, x, loss="mse", batch_size=4)
    assert (epoch.batches, epoch.choices.skipped) == (batches, 3 - batches)


def test_cancelling_epochs_stops_them_and_keeps_the_lease(workers, bundle):
    async def main():
        async with outboard.aio.connect(pytorch=workers.addresses["pytorch"]) as ob:
            optimizer = await ob.pytorch.optimizer(await ob.pytorch.load(bundle), SGD())
            started, loop = asyncio.Event(), asyncio.get_running_loop()
            report = {"on_progress": lambda _: loop.call_soon_threadsafe(started.set)}
            task = asyncio.create_task(optimizer.fit(*images(), epochs=10**9, **report, **CE))
            await started.wait()
            task.cancel()
            await asyncio.wait([task])
            gaps = []
            for _ in range(3):  # The turn that was on its way may arrive after a later call.
                before = (await optimizer.state()).steps
                gaps.append((await optimizer.train_step(*images(), **CE)).steps - before)
            assert gaps.count(1) >= 2

    asyncio.run(main())


@pytest.mark.parametrize("options", [Adam(), LBFGS(max_iter=2)], ids=["adam", "lbfgs"])
def test_a_step_that_fails_changes_nothing(ob, bundle, tmp_path, options):
    accumulate = 1 if isinstance(options, LBFGS) else 2
    optimizer = ob.pytorch.optimizer(ob.pytorch.load(bundle), options, accumulate=accumulate)
    x, y = images()
    for _ in range(3):
        optimizer.train_step(x, y, **CE)
    optimizer.save_checkpoint(tmp_path / "before")
    for reason, batch in (
        ("EXECUTION_FAILED", (x, y + 3)),
        ("EXECUTION_FAILED", (x, y[:-1])),
        ("NOT_FINITE", (x * np.inf, y)),
        ("INVALID_ARGUMENT", (x[..., 1:], y)),
        ("INVALID_ARGUMENT", (x, None)),
    ):
        with fails(reason):
            optimizer.train_step(*batch, **CE)
    optimizer.save_checkpoint(tmp_path / "after")
    assert digest(tmp_path / "after") == digest(tmp_path / "before")


def test_lbfgs_undoes_its_moves_when_a_later_evaluation_fails(ob):
    model = ob.pytorch.build(2, [layers.Linear(out_features=1)])
    before = model.state_dict()
    with fails("NOT_FINITE"):
        ob.pytorch.optimizer(model, LBFGS(lr=1e30)).train_step([[1, 2]], [[9]], loss="mse")
    np.testing.assert_equal(model.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "accumulate"), [(Adam(), 1), (SGD(), 3), (LBFGS(max_iter=2), 1)], ids=str
)
def test_gradients_that_are_not_finite_change_nothing(ob, tmp_path, options, accumulate):
    model = ob.pytorch.build(2, [layers.Linear(out_features=2), layers.Activation(name="tanh")])
    optimizer = ob.pytorch.optimizer(model, options, accumulate=accumulate)
    optimizer.train_step([[1, 2]], [0], **CE)
    optimizer.save_checkpoint(tmp_path / "before")
    with fails("NOT_FINITE", "gradient of '0.weight'"):
        optimizer.train_step([[np.inf, 2]], [0], **CE)
    optimizer.save_checkpoint(tmp_path / "after")
    assert digest(tmp_path / "after") == digest(tmp_path / "before")


def test_a_step_checks_what_backward_left_and_is_not_fooled_by_an_overflowing_sum(ob):
    weights = ob.pytorch.zeros(4)
    optimizer = ob.pytorch.optimizer([weights], SGD(lr=1e-38))
    ob.pytorch.backward(ob.pytorch.op("sum", ob.pytorch.op("sqrt", weights)))
    with fails("NOT_FINITE", "gradient"):
        optimizer.step()
    optimizer.step([[3e38] * 4])
    np.testing.assert_allclose(weights.numpy(), -3, rtol=1e-5)


def test_weights_that_overflow_replace_no_checkpoint(ob, tmp_path):
    model = ob.pytorch.build(1, [layers.Linear(out_features=1)])
    optimizer = ob.pytorch.optimizer(model, SGD(lr=1e38))
    optimizer.save_checkpoint(path := tmp_path / "run")
    good = path.read_bytes()
    with fails("NOT_FINITE", "training has made"):
        optimizer.fit([[1]], [[1000]], loss="mse")
    with fails("NOT_FINITE", "training has made"):
        optimizer.save_checkpoint(path)
    assert path.read_bytes() == good


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.parametrize("options", [AdamW(), Rprop(), Adam(foreach=True, amsgrad=True)], ids=str)
def test_running_out_of_memory_applies_a_step_whole_or_not_at_all(ob, options):
    size = 2900  # Past 32 MiB, so that the allocator maps each tensor by itself.
    model = ob.pytorch.build(size, [layers.Linear(out_features=size)])
    optimizer, x = ob.pytorch.optimizer(model, options), np.ones((1, size), np.float32)
    ob.pytorch.optimizer(model, SGD(lr=0)).train_step(x, x, loss="mse")  # Starts the threads.
    process, unlimited = psutil.Process(ob.pytorch.info().lease_pid), psutil.RLIM_INFINITY
    for steps in (1, 2):
        before = model.run(x)
        for copies in itertools.count(0.5):
            ob.pytorch.trim()
            room = int(copies * 4 * size**2)
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + room, unlimited))
            try:
                assert optimizer.train_step(x, x, loss="mse").steps == steps
                break
            except outboard.errors.OutOfSpaceError:
                np.testing.assert_equal(model.run(x), before)
            finally:
                process.rlimit(psutil.RLIMIT_AS, (unlimited, unlimited))
        assert copies > 1 or steps > 1  # The allocator may have kept enough for the second.


def test_batch_norm_is_never_corrupted_in_silence(ob):
    x = torch.randn(4, 3)
    model = ob.pytorch.load(exported(nn.BatchNorm1d(3), x))
    optimizer, before = ob.pytorch.optimizer(model, SGD()), model.state_dict()
    model.run(x)
    model.evaluate(x, x, loss="mse")
    for call in (
        lambda: optimizer.train_step(x[:1], x[:1], loss="mse"),
        lambda: model.forward(x[:1]),
    ):
        with fails("NOT_FINITE", "running_var"):
            call()
    np.testing.assert_equal(model.state_dict(), before)
    model.train()
    model.run(x)
    assert model.state_dict()["num_batches_tracked"] == 1


def digest(checkpoint):
    with safetensors.safe_open(checkpoint, "pt") as opened:
        return opened.metadata()["outboard.sha256"]


@pytest.mark.large
def test_a_checkpoint_resumes_on_another_worker_in_mid_accumulation(
    ob, serve, bundle, twin, tmp_path
):
    def make(client):
        model = client.pytorch.load(bundle)
        return model, client.pytorch.optimizer(
            model, Adam(), accumulate=2, scheduler=schedulers.LinearLR()
        )

    model, first = make(ob)
    first.fit(*images(24), batch_size=8, **CE)
    first.save_checkpoint(path := tmp_path / "run")
    unexpected = twin.load_state_dict(
        safetensors.torch.load_file(path), strict=False
    ).unexpected_keys
    assert all(name.startswith("outboard/") for name in unexpected)
    assert_same_weights(model, twin)
    with serve("pytorch").connect() as other:
        resumed_model, resumed = make(other)
        resumed.load_checkpoint(path)
        for optimizer in (first, resumed):
            optimizer.fit(*images(24), batch_size=8, epochs=2, **CE)
        assert_same_weights(resumed_model, model)


@pytest.mark.parametrize("rate", [0.4, 0.1, None])
def test_resuming_with_given_options_goes_on_with_the_schedule(ob, tmp_path, rate):
    def make(**options):
        warm_up = schedulers.ConstantLR(factor=0.5, total_iters=2)
        schedule = schedulers.SequentialLR([warm_up, schedulers.ExponentialLR(gamma=0.5)], [2])
        return ob.pytorch.optimizer([ob.pytorch.zeros(1)], Adam(**options), scheduler=schedule)

    first = make(lr=0.4, eps=0.5, weight_decay=0.25)
    first.step([[1]])
    first.save_checkpoint(path := tmp_path / "run")
    resumed = make(lr=rate, weight_decay=0.75)
    resumed.load_checkpoint(path, keep_options=True)
    assert (resumed.options().eps, resumed.options().weight_decay) == (0.5, 0.75)
    for factor in (0.5, 1, 0.5):
        assert resumed.get_lr() == (rate or 0.4) * factor
        resumed.step([[1]])
    with fails("INVALID_CHECKPOINT", "other state"):
        make(amsgrad=True).load_checkpoint(path, keep_options=True)


def test_a_damaged_or_foreign_checkpoint_is_refused_whole(ob, bundle, tmp_path):
    model = ob.pytorch.load(bundle)
    optimizer = ob.pytorch.optimizer(model, Adam())
    optimizer.train_step(*images(), **CE)
    optimizer.save_checkpoint(tmp_path / "old")
    model.save_weights(tmp_path / "weights")
    optimizer.train_step(*images(), **CE)
    optimizer.save_checkpoint(tmp_path / "before")
    good = (tmp_path / "old").read_bytes()
    for content, cause in (
        (good[:-1], "not a whole"),
        (good[:-9000] + bytes([good[-9000] ^ 1]) + good[-8999:], "damaged"),
        (good.replace(b"0.001", b"0.002", 1), "damaged"),
        (good.replace(b'checkpoint":"1"', b'checkpoint":"2"'), "version 2"),
        ((tmp_path / "weights").read_bytes(), "no checkpoint"),
    ):
        with fails("INVALID_CHECKPOINT", cause):
            optimizer.load_checkpoint(content)
    for options, recipe in ((SGD(), {}), (Adam(), {"only": "5.*"}), (Adam(), {"clip_norm": 1})):
        with fails("INVALID_CHECKPOINT", "has another"):
            ob.pytorch.optimizer(model, options, **recipe).load_checkpoint(good)
    optimizer.save_checkpoint(tmp_path / "after")
    assert digest(tmp_path / "after") == digest(tmp_path / "before")


@pytest.mark.large
def test_export_and_train_from_the_command_line(cli_workers, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def make():\n"
        "    hidden = nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)\n"
        "    return nn.Sequential(*hidden, nn.Linear(8, 2))\n"
    )
    x = np.random.default_rng(0).normal(size=(129, 2))
    np.savez(tmp_path / "data.npz", x=x, y=(x[:, 0] > x[:, 1]).astype(np.int32))
    cli("export", "net.py:make", "net.bundle", "--input", "1,2", cwd=tmp_path)
    assert "train and eval mode" in cli("inspect", "net.bundle", cwd=tmp_path).stdout

    def train(*flags, **options):
        usual = ("net.bundle", "data.npz", "--lr", 0.05, "--set", "betas=[0.8, 0.9]", "--seed", 0)
        return cli("train", *usual, *flags, cwd=tmp_path, **options)

    whole = json.loads(train("--epochs", 6, "--validation", "data.npz", "--json").stdout)
    assert whole["evaluation"]["accuracy"] > 0.9
    assert "accuracy" in train("--epochs", 3, "--checkpoint", "run").stdout
    resumed = json.loads(train("--epochs", 6, "--checkpoint", "run", "-o", "out", "--json").stdout)
    assert [each["epoch"] for each in resumed["epochs"]] == [4, 5, 6]
    assert resumed["evaluation"] == whole["evaluation"]
    assert "1.running_var" in safetensors.torch.load_file(tmp_path / "out")
    assert "no array 'z'" in train("--target", "z", status=1).stderr


@pytest.mark.large
def test_the_example_fine_tunes_a_pretrained_model():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError:
        lacking("the model timm/resnet18.a1_in1k")
    script = "from outboard_examples import finetune; assert finetune.main() > 0.9"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
