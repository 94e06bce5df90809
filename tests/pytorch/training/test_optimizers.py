import dataclasses
import inspect
import typing

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import outboard
from outboard.pytorch import SGD, Adam, Group, layers, schedulers
from outboard.pytorch.v1 import optimizers_pb2, schedulers_pb2
from outboard_workers.pytorch.training.schedulers import CLASSES
from tests.pytorch.conftest import assert_same_weights, images, seed_both, step_in_process
from tests.support import fails

NAMES = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
TUNED = {
    "Adafactor": {"eps": (1e-20, 1e-2), "beta2_decay": -0.7},
    "Adam": {"betas": (0.8, 0.9), "amsgrad": True},
    "LBFGS": {"max_iter": 3, "history_size": 4, "line_search_fn": "strong_wolfe"},
    "Muon": {"ns_coefficients": (3.0, -4.0, 2.0), "adjust_lr_fn": "match_rms_adamw"},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {"etas": (0.4, 1.1)},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
}
FIELD_TYPES = {float: 1, int: 3, bool: 8, str: 9, tuple: 11}


@pytest.mark.parametrize("name", NAMES)
def test_messages_and_classes_have_the_runtimes_arguments(name):
    _, *arguments = inspect.signature(getattr(torch.optim, name)).parameters.values()
    ours = getattr(outboard.pytorch, name)
    ((_, message),) = ours().to_message().ListFields()
    fields = message.DESCRIPTOR.fields_by_name
    assert {a.name for a in arguments} == set(fields) == {f.name for f in dataclasses.fields(ours)}
    for argument in arguments:
        annotation = argument.annotation
        options = (
            [annotation] if typing.get_origin(annotation) is tuple else typing.get_args(annotation)
        )
        plain = [typing.get_origin(each) or each for each in options or [annotation]]
        assert fields[argument.name].type in map(FIELD_TYPES.get, plain), argument
        assert fields[argument.name].has_presence
    assert len(optimizers_pb2.OptimizerOptions.DESCRIPTOR.fields) == len(NAMES) == 15


def test_scheduler_fields_are_the_runtimes_arguments():
    for field in schedulers_pb2.Scheduler.DESCRIPTOR.fields:
        native = inspect.signature(CLASSES[field.message_type.name]).parameters
        assert set(field.message_type.fields_by_name) <= {name.lower() for name in native}


def prepare(ob, name, bundle, twin):
    """A remote model and optimizer, with the module and parameters that mirror them."""
    options = getattr(outboard.pytorch, name)(lr=0.02, **TUNED.get(name, {}))
    if name == "SparseAdam":
        seed_both(ob)
        model = ob.pytorch.build(
            (), [layers.Embedding(num_embeddings=9, embedding_dim=3, sparse=True)]
        )
        twin = nn.Sequential(nn.Embedding(9, 3, sparse=True))
    else:
        model = ob.pytorch.load(bundle)
    only = "5.weight" if name == "Muon" else "*"
    trained = [twin[5].weight] if name == "Muon" else twin.parameters()
    return model, ob.pytorch.optimizer(model, options, only=only), twin, trained


def batch_for(name, step):
    x, y = images(seed=step)
    return (y * 2 + step % 3, y) if name == "SparseAdam" else (x, y)


@pytest.mark.parametrize("name", NAMES)
def test_twenty_steps_and_a_resume_equal_the_loop_in_process(
    ob, workers, bundle, twin, tmp_path, name
):
    model, remote, module, trained = prepare(ob, name, bundle, twin)
    direct = getattr(torch.optim, name)(trained, lr=0.02, **TUNED.get(name, {}))
    with workers.new_client() as other:
        resumed_model, resumed, _, _ = prepare(other, name, bundle, twin)
        seed_both(ob)
        for step in range(20):
            if step == 10:
                remote.save_checkpoint(tmp_path / "checkpoint")
                resumed.load_checkpoint(tmp_path / "checkpoint")
            batch = batch_for(name, step)
            loss = step_in_process(module, direct, *batch)
            for optimizer in (remote, resumed)[: 1 + (step >= 10)]:
                assert optimizer.train_step(*batch, loss="cross_entropy").loss == loss
        assert_same_weights(model, module)
        assert_same_weights(resumed_model, module)
        assert resumed.state() == remote.state()
    defaults = {
        key: value for key, value in direct.defaults.items() if key in vars(remote.options())
    }
    assert vars(remote.options()) == defaults


def test_fused_kernels(ob, bundle, twin):
    model = ob.pytorch.load(bundle)
    remote = ob.pytorch.optimizer(model, outboard.pytorch.AdamW(fused=True))
    direct = torch.optim.AdamW(twin.parameters(), fused=True)
    seed_both(ob)
    with ob.pytorch.mode("trace") as trace:
        remote.train_step(*images(), loss="cross_entropy")
    step_in_process(twin, direct, *images())
    assert_same_weights(model, twin)
    assert any("fused_adamw" in op.name for op in trace.report().ops)


def test_groups_clipping_and_accumulation(ob, bundle, twin):
    model = ob.pytorch.load(bundle, frozen="0.bias")
    groups = [Group("*.bias", SGD(lr=0.5)), Group(["1.*"], SGD(weight_decay=0.1))]
    remote = ob.pytorch.optimizer(
        model, SGD(lr=0.1, momentum=0.9), groups=groups, clip_norm=0.2, clip_value=0.1, accumulate=3
    )
    names = [list(group.parameters) for group in remote.state().groups]
    assert names == [["1.bias", "5.bias"], ["1.weight"], ["0.weight", "5.weight"]]
    twin[0].bias.requires_grad_(False)
    members = [{"params": list(map(twin.get_parameter, group))} for group in names]
    members[0]["lr"], members[1]["weight_decay"] = 0.5, 0.1
    direct = torch.optim.SGD(members, lr=0.1, momentum=0.9)
    seed_both(ob)
    for step in range(1, 10):
        x, y = images(seed=step)
        result = remote.train_step(x, y, loss="cross_entropy")
        (nn.functional.cross_entropy(twin(x), y) / 3).backward()
        assert (result.updated, result.steps) == (step % 3 == 0, step // 3)
        if result.updated:
            nn.utils.clip_grad_value_(twin.parameters(), 0.1)
            assert result.grad_norm == nn.utils.clip_grad_norm_(twin.parameters(), 0.2).item()
            direct.step()
            direct.zero_grad()
    assert_same_weights(model, twin)


def test_options_are_read_cloned_and_assigned(ob):
    weights = {name: ob.pytorch.tensor(np.float32([1])) for name in "ab"}
    optimizer = ob.pytorch.optimizer(weights, SGD(lr=0.5), groups=[Group("b", SGD(lr=0.25))])
    options = optimizer.options(1)
    clone = options.clone()
    clone.set_lr(2)
    assert (options.get_lr(), clone.get_lr(), optimizer.get_lr(1)) == (0.5, 2, 0.5)
    assert options.momentum == 0
    optimizer.set_options(clone, group=1)
    optimizer.step({"a": [1], "b": [1]})
    assert [each.numpy() for each in weights.values()] == [-1, 0.75]
    options.assign(clone)
    assert options == clone == optimizer.options(1)
    optimizer.set_options(SGD(momentum=0.5), group=0)
    assert optimizer.get_lr(0) == inspect.signature(torch.optim.SGD).parameters["lr"].default
    optimizer.set_lr(0.125)
    assert [group.lr for group in optimizer.state().groups] == [0.125, 0.125]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (Adam(lr=-1), "lr cannot be negative"),
        (Adam(lr=float("nan")), "lr must be finite"),
        (Adam(betas=(1.5, 0.9)), "beta parameter"),
        (Adam(betas=(0.9,)), "2 numbers"),
        (Adam(capturable=True), "capturable"),
        (Adam(differentiable=True), "differentiate"),
        (SGD(), "not for adam"),
    ],
)
def test_a_group_is_checked_like_a_constructor(ob, options, cause):
    weights = [ob.pytorch.zeros(2)]
    with fails("INVALID_ARGUMENT", cause):
        ob.pytorch.optimizer(weights, Adam(), groups=[Group("0", options)])
    optimizer = ob.pytorch.optimizer(weights, Adam(lr=0.5))
    with fails("INVALID_ARGUMENT", cause):
        optimizer.set_options(options)
    assert optimizer.get_lr() == 0.5


def test_what_an_optimizer_cannot_do(ob, bundle):
    model = ob.pytorch.load(bundle)
    for options, extra, cause in (
        (outboard.pytorch.Muon(), {}, "2D"),
        (outboard.pytorch.LBFGS(), {"groups": [Group("0.*", outboard.pytorch.LBFGS())]}, "groups"),
        (SGD(), {"only": "encoder.*"}, "matches no parameter"),
        (SGD(), {"clip_norm": 0}, "above 0"),
        (SGD(), {"scheduler": schedulers.StepLR()}, "step_size"),
        (SGD(), {"scheduler": schedulers.CosineAnnealingLR(t_max=0)}, "above 0"),
    ):
        with fails("INVALID_ARGUMENT", cause):
            ob.pytorch.optimizer(model, options, **extra)
    with fails("INVALID_ARGUMENT", "dense gradient"):
        ob.pytorch.optimizer(model, outboard.pytorch.SparseAdam()).train_step(
            *images(), loss="cross_entropy"
        )
    adam = ob.pytorch.optimizer(model, Adam())
    adam.train_step(*images(), loss="cross_entropy")
    with fails("INVALID_ARGUMENT", "other state"):
        adam.set_options(Adam(amsgrad=True))


def test_the_optimizer_alone_with_pushed_gradients(ob, tmp_path):
    direct = [torch.randn(3, 2, requires_grad=True), torch.randn(2, requires_grad=True)]
    resident = [ob.pytorch.tensor(each) for each in direct]
    remote, native = ob.pytorch.optimizer(resident, Adam(lr=0.1)), torch.optim.Adam(direct, lr=0.1)
    for _ in range(5):
        for each in direct:
            each.grad = torch.randn_like(each)
        remote.step([each.grad for each in direct])
        native.step()
        with fails("NOT_FINITE"):
            remote.step([direct[0].grad, [np.inf, 0]])
        with fails("INVALID_ARGUMENT", "shape"):
            remote.step({"1": [1, 2, 3]})
    remote.save_checkpoint(tmp_path / "checkpoint")
    resident[0].zero()
    remote.load_checkpoint(tmp_path / "checkpoint")
    assert [each.numpy().tolist() for each in resident] == [each.tolist() for each in direct]


SCHEDULES = {
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "MultiStepLR": {"milestones": [1, 6]},
    "ExponentialLR": {"gamma": 0.9},
    "CosineAnnealingLR": {"T_max": 6},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "LinearLR": {"total_iters": 7},
    "ConstantLR": {"total_iters": 6},
    "PolynomialLR": {"total_iters": 7, "power": 2},
    "OneCycleLR": {"max_lr": 0.5, "total_steps": 10},
    "CyclicLR": {"base_lr": 0.1, "max_lr": 0.5, "step_size_up": 2, "mode": "triangular2"},
    "ReduceLROnPlateau": {"patience": 1},
}


@pytest.mark.parametrize("name", [*SCHEDULES, "SequentialLR"])
def test_schedules_equal_pytorchs_across_a_checkpoint(ob, tmp_path, name):
    def ours(name):
        if name == "SequentialLR":
            return schedulers.SequentialLR([ours("LinearLR"), ours("MultiStepLR")], [3])
        return getattr(schedulers, name)(**{k.lower(): v for k, v in SCHEDULES[name].items()})

    def theirs(name):
        if name == "SequentialLR":
            return lr_scheduler.SequentialLR(
                direct, [theirs("LinearLR"), theirs("MultiStepLR")], [3]
            )
        return getattr(lr_scheduler, name)(direct, **SCHEDULES[name])

    def make():
        return ob.pytorch.optimizer(
            [ob.pytorch.zeros(1)], SGD(lr=0.2, momentum=0.9), scheduler=ours(name)
        )

    direct = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.2, momentum=0.9)
    schedule, remote, metric = theirs(name), make(), [1.0] * (name == "ReduceLROnPlateau")
    for step in range(10):
        if step == 4:
            remote.save_checkpoint(tmp_path / "checkpoint")
            (remote := make()).load_checkpoint(tmp_path / "checkpoint")
        group = direct.param_groups[0]
        assert (remote.get_lr(), remote.options().momentum) == (group["lr"], group["momentum"])
        remote.step([[1]])
        if metric:
            remote.step_scheduler(*metric)
        direct.step()
        schedule.step(*metric)
    assert [remote.step([[1]]).steps for _ in range(2)] == [11, 12]


def test_lbfgs_gives_its_loss_to_a_scheduler_that_needs_one(ob):
    model = ob.pytorch.build([1], [outboard.pytorch.layers.Linear(out_features=1)])
    plateau = schedulers.ReduceLROnPlateau(patience=0, threshold=2, factor=0.5)
    optimizer = ob.pytorch.optimizer(
        model, outboard.pytorch.LBFGS(lr=1), scheduler=plateau, scheduler_interval="step"
    )
    for _ in range(2):
        optimizer.train_step([[1.0]], [[2.0]], loss="mse_loss")
    assert optimizer.get_lr() < 1
