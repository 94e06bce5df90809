import numpy as np
import pytest
import torch
from torch import nn

import outboard
from tests.pytorch.conftest import exported
from tests.support import fails


class Pair(nn.Module):
    def forward(self, left, right, *, scale):
        return {"sum": (left + right) * scale, "parts": (left.neg(), None, right.T)}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens))


def test_several_inputs_and_outputs_keep_their_names_and_order(ob):
    left, right = torch.rand(2, 3), torch.rand(2, 3)
    model = ob.pytorch.load(exported(Pair(), left, right, dynamic=False, scale=3))
    outputs = model.run({"right": right, "left": ob.pytorch.tensor(left)})
    assert list(outputs) == [spec.name for spec in model.outputs] == ["sum", "parts_0", "parts_2"]
    np.testing.assert_equal(
        [*outputs.values()], [((left + right) * 3).numpy(), -left.numpy(), right.T.numpy()]
    )


def test_bfloat16_models(ob):
    module, x = nn.Linear(3, 2).bfloat16(), torch.rand(5, 3).bfloat16()
    output = ob.pytorch.load(exported(module, x)).run(x)["output"]
    assert output.dtype.name == "bfloat16"
    assert output.tolist() == module(x).tolist()


def test_a_kept_output_shares_no_memory_with_the_input(ob):
    x = ob.pytorch.tensor(torch.ones(2, 1, 3))
    kept = ob.pytorch.load(exported(nn.Flatten(), torch.ones(2, 1, 3))).run_resident(x)["output"]
    x.zero()
    assert kept.numpy().sum() == 6


@pytest.mark.parametrize(
    "build", [lambda: nn.Sequential(nn.Embedding(7, 5), nn.BatchNorm1d(5), nn.Linear(5, 7)), Tied]
)
def test_training_equals_the_same_loop_in_process(ob, build):
    module, x, y = build(), torch.randint(7, (16,)), torch.randint(7, (16,))
    model = ob.pytorch.load(exported(module, x))
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}
    remote = ob.pytorch.optimizer(model, outboard.pytorch.SGD(**options))
    direct = torch.optim.SGD(module.parameters(), **options)
    for step in range(20):
        if step == 10:
            remote.set_lr(0.01)
            direct.param_groups[0]["lr"] = 0.01
        direct.zero_grad()
        (loss := nn.functional.cross_entropy(module(x), y)).backward()
        direct.step()
        assert remote.train_step(x, y, loss="cross_entropy").loss == loss.item()
    assert remote.get_lr() == 0.01
    np.testing.assert_equal(
        model.state_dict(), {k: v.numpy() for k, v in module.state_dict().items()}
    )


def test_an_optimizer_keeps_its_model_and_goes_with_it(ob):
    x = torch.ones(2, 3)
    model = ob.pytorch.load(exported(nn.Linear(3, 3), x))
    optimizer = ob.pytorch.optimizer(model, outboard.pytorch.SGD(momentum=0.5))
    model.release()
    assert optimizer.train_step(x, x, loss="mse").loss > 0
    assert ob.pytorch.memory().live_bytes == 3 * 12 * 4  # Weights, gradients and momentum.
    optimizer.release()
    assert ob.pytorch.memory().live_bytes == 0


def test_leases_do_not_share_random_numbers(ob, workers):
    file, x = exported(nn.Dropout(), torch.ones(2, 99)), torch.ones(2, 99)
    with workers.new_client() as other:
        masks = [client.pytorch.load(file).forward(x)["output"].numpy() for client in (ob, other)]
    assert (masks[0] != masks[1]).any()


def test_mistakes_are_named_and_change_nothing(ob):
    x = torch.ones(2, 3)
    model = ob.pytorch.load(exported(nn.Linear(3, 3), x))
    optimizer, before = ob.pytorch.optimizer(model, outboard.pytorch.SGD()), model.state_dict()
    for rate in (-1, float("nan"), "fast"):
        with fails("INVALID_ARGUMENT"):
            optimizer.set_lr(rate)
    with fails("INVALID_ARGUMENT", "Nesterov"):
        ob.pytorch.optimizer(model, outboard.pytorch.SGD(nesterov=True))
    with fails("INVALID_ARGUMENT", "cross_entropy"):
        optimizer.train_step(x, x, loss="regret")
    with fails("EXECUTION_FAILED", "out of bounds"):
        optimizer.train_step(x, np.array([0, 9]), loss="cross_entropy")
    with fails("NOT_FINITE", "nan"):
        optimizer.train_step(x * np.nan, x, loss="mse")
    np.testing.assert_equal(model.state_dict(), before)


def test_files_that_are_not_whole_models(ob):
    whole = exported(nn.Linear(3, 3), torch.ones(2, 3))
    for content in (b"something else", whole[: len(whole) // 2]):
        with fails("INVALID_MODEL", "torch.export"):
            ob.pytorch.load(content)
