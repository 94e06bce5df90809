"""Arrays as people save them train as the clean ones do, or the error names the cause."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from outboard.pytorch import SGD, Loss, NamedArrays, layers
from tests.pytorch.conftest import exported
from tests.support import fails

X = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
Y = np.arange(12) % 3
B = Y % 2
HOT = np.eye(3)[Y]


def build(worker, scores, ending=None):
    worker.seed(0)
    last = [layers.Activation(name=ending)] if ending else []
    return worker.build(5, [layers.Linear(out_features=scores), *last])


def fitted(worker, scores, *data, loss="auto", ending=None):
    model = build(worker, scores, ending)
    (epoch,) = worker.optimizer(model, SGD(lr=0.5)).fit(*data, loss=loss, batch_size=5)
    metrics = model.evaluate(*data, loss=loss)
    assert metrics.choices.loss == epoch.choices.loss
    return epoch.choices.loss, metrics.loss, metrics.accuracy, model.state_dict()


def forms_of(labels, classes):
    types = ("i1", "u1", "u2", ">i4", "u4", "u8", "f2", "f4", "f8")
    yield from (labels.astype(each) for each in types)
    yield from (labels[:, None], labels[:, None].astype(float))
    yield from (np.eye(classes, dtype=each)[labels] for each in (float, "f4", int, bool))
    yield np.asfortranarray(np.eye(classes)[labels])


@pytest.mark.parametrize("loss", ["auto", "cross_entropy"])
def test_every_form_of_class_labels(ob, loss):
    clean = fitted(ob.pytorch, 3, X, Y, loss="cross_entropy")
    for labels in forms_of(Y, 3):
        got = fitted(ob.pytorch, 3, NamedArrays({"x": X, "y": labels}), loss=loss)
        np.testing.assert_equal(got, clean)


@pytest.mark.parametrize(
    ("ending", "loss"),
    [(None, "binary_cross_entropy_with_logits"), ("sigmoid", "binary_cross_entropy")],
)
def test_every_form_of_binary_labels_for_one_score(ob, ending, loss):
    clean = fitted(ob.pytorch, 1, X, np.float32(B)[:, None], loss=loss, ending=ending)
    assert clean[2] > 0.5
    for labels in (B.astype(bool), *forms_of(B, 2)):
        np.testing.assert_equal(fitted(ob.pytorch, 1, X, labels, ending=ending), clean)


def test_single_steps_take_those_forms_too(ob):
    optimizer = ob.pytorch.optimizer(build(ob.pytorch, 3), SGD(lr=0))
    losses = [optimizer.train_step(X, each, loss="cross_entropy").loss for each in forms_of(Y, 3)]
    assert losses == pytest.approx([losses[0]] * len(losses))
    with fails("INVALID_ARGUMENT", "name one"):
        optimizer.train_step(X, Y, loss="auto")


@pytest.mark.parametrize(
    ("scores", "target", "loss"),
    [
        (3, 0.9 * HOT + 0.1 / 3, "cross_entropy"),
        (2, B.astype(bool), "cross_entropy"),
        (3, X[:, :3] > 0, "binary_cross_entropy_with_logits"),
        (3, X[:, :3], "mse"),
        (1, X[:, 0], "mse"),
        (1, np.arange(12), "mse"),
    ],
)
def test_the_loss_follows_from_the_targets(ob, scores, target, loss):
    assert fitted(ob.pytorch, scores, X, target)[0] == loss


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize(("ending", "scores"), [(nn.Sigmoid(), 1), (nn.Softmax(1), 2)], ids=str)
def test_torchscripts_last_op_is_still_known_once_it_is_optimized(
    ob, tmp_path, how, ending, scores
):
    module, x = nn.Sequential(nn.Linear(5, scores), ending, nn.Flatten()), torch.tensor(X)
    saved = torch.jit.script(module) if how == "script" else torch.jit.trace(module, x)
    saved.save(tmp_path / "net.pt")
    model = ob.pytorch.load(tmp_path / "net.pt")
    ob.pytorch.optimizer(model, SGD(lr=0)).fit(X, B, loss="auto", epochs=5)
    expected = functional.binary_cross_entropy(module(x)[:, -1], torch.tensor(B).float())
    assert model.evaluate(X, B, loss="auto").loss == pytest.approx(expected.item(), rel=1e-5)


def test_a_final_softmax_is_not_applied_twice(ob):
    _, *logits, weights = fitted(ob.pytorch, 3, X, Y)
    _, *softmax, others = fitted(ob.pytorch, 3, X, Y, ending="softmax")
    assert softmax == pytest.approx(logits)
    np.testing.assert_allclose(others["0.weight"], weights["0.weight"], atol=1e-6)


@pytest.mark.parametrize(
    "arrays",
    [
        {"input": np.float64(X), "y": Y},
        {"X": np.asfortranarray(X.astype(">f8")), "Y": Y},
        {"arr_0": X, "arr_1": Y},
        {"x": X, "x_noisy": X + 1, "y": Y, "labels": np.array(["a", "b", "c"])},
        {"ids": np.arange(12), "mean": X[0], "version": np.array(2), "rows": X, "labels": Y},
        {"held_out": X[:4], "rows": X, "names": X.astype(str), "target": Y},
    ],
    ids=lambda arrays: " ".join(arrays),
)
def test_the_worker_finds_the_input_and_the_target(ob, arrays):
    clean = fitted(ob.pytorch, 3, X, Y)
    resident = {name: ob.pytorch.tensor(each) for name, each in arrays.items()}
    for given in (arrays, resident):
        np.testing.assert_equal(fitted(ob.pytorch, 3, NamedArrays(given)), clean)
    choices = build(ob.pytorch, 3).evaluate(NamedArrays(arrays), loss="auto").choices
    assert sorted([choices.inputs["input"], choices.target, *choices.unused]) == sorted(arrays)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f8"])
def test_torchscript_and_pixels_are_cast_batch_by_batch(ob, tmp_path, dtype):
    module, x = nn.Linear(5, 3), np.abs(X * 50).astype(dtype)
    source = build(ob.pytorch, 3)
    module.load_state_dict({k[2:]: torch.tensor(v) for k, v in source.state_dict().items()})
    if dtype == "f8":
        torch.jit.script(module).save(tmp_path / "net.pt")
        source = ob.pytorch.load(tmp_path / "net.pt")
    data = NamedArrays({"x": ob.pytorch.tensor(x), "y": Y})
    (epoch,) = ob.pytorch.optimizer(source, SGD()).fit(data, loss="auto")
    expected = functional.cross_entropy(module(torch.tensor(np.float32(x))), torch.tensor(Y))
    assert epoch.loss == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("scores", "arrays", "cause"),
    [
        (3, {"y": Y + 1}, "from 1 to 3.*count from 0, so subtract 1"),
        (3, {"y": Y - 1}, "from -1 to 1"),
        (3, {"y": Y / 2}, "whole numbers, and one is 0.5"),
        (3, {"y": np.eye(4)[Y + 1]}, r"shape \[12, 4\].*\[12, 3\]"),
        (3, {"y": Y.astype(str)}, "are text"),
        (1, {"y": B + 1}, "are 1 and 2"),
        (3, {"species": Y}, "name the target .*'species'"),
        (3, {"x": np.float64(X) * 1e300, "y": Y}, "cannot hold"),
        (3, {"x": None, "a": X, "b": X, "y": Y}, "any of .'a', 'b'."),
    ],
)
def test_what_is_ambiguous_is_named_before_any_step(ob, scores, arrays, cause):
    optimizer = ob.pytorch.optimizer(build(ob.pytorch, scores), SGD())
    given = {n: ob.pytorch.tensor(a) for n, a in ({"x": X} | arrays).items() if a is not None}
    with fails("INVALID_ARGUMENT", cause):
        optimizer.fit(NamedArrays(given), loss="auto", batch_size=1)
    assert optimizer.state().steps == 0


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(5, 4), nn.Linear(4, 3)

    def forward(self, x):
        return {"features": self.body(x), "logits": self.head(self.body(x))}


def test_labels_go_with_the_logits_and_not_with_features_that_come_first(ob):
    module, x = Heads(), torch.tensor(X)
    model, outputs = ob.pytorch.load(exported(module, x)), module(x)
    wanted = pytest.approx(functional.cross_entropy(outputs["logits"], torch.tensor(Y)).item())
    optimizer = ob.pytorch.optimizer(model, SGD(lr=0))
    for labels in (Y, HOT):
        assert model.evaluate(X, labels, loss="auto").loss == wanted
        assert optimizer.fit(X, labels, loss="auto")[0].loss == wanted
        assert optimizer.train_step(X, labels, loss="cross_entropy").loss == wanted
    error = functional.mse_loss(outputs["features"], x[:, :4]).item()
    assert model.evaluate(X, X[:, :4], loss="mse").loss == pytest.approx(error)


class Pair(Heads):
    def forward(self, x):
        return self.body(x), self.head(self.body(x))


def test_a_loss_does_not_guess_among_outputs(ob):
    module, x = Pair(), torch.tensor(X)
    model, (_, scores) = ob.pytorch.load(exported(module, x)), module(x)
    first, second = (each.name for each in model.outputs)
    optimizer = ob.pytorch.optimizer(model, SGD(lr=0))
    for call, loss in ((optimizer.fit, "auto"), (optimizer.train_step, "cross_entropy")):
        with fails("INVALID_ARGUMENT", f"any of the outputs '{first}', '{second}'"):
            call(X, Y, loss=loss)
    named = optimizer.train_step(X, Y, loss=Loss("cross_entropy", output=second)).loss
    assert named == pytest.approx(functional.cross_entropy(scores, torch.tensor(Y)).item())
    error = functional.mse_loss(scores, x[:, :3]).item()  # Only the second has this shape.
    assert model.evaluate(X, X[:, :3], loss="mse").loss == pytest.approx(error)


def test_evaluation_skips_a_last_example_that_the_model_cannot_take(ob):
    module, x = nn.Linear(5, 3), torch.tensor(X[:11])
    model = ob.pytorch.load(exported(module, x, dynamic=False))
    metrics = model.evaluate(X, Y, loss="auto", batch_size=11)
    assert (metrics.examples, metrics.choices.skipped) == (11, 1)
    wanted = functional.cross_entropy(module(x), torch.tensor(Y[:11])).item()
    assert metrics.loss == pytest.approx(wanted)
