"""ONNX files as models, and models as ONNX files."""

import io
import json
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import outboard
from outboard.pytorch import SGD, Adam, Group, layers
from tests.pytorch.conftest import convnet, exported, images, step_in_process
from tests.pytorch.onnx_models import assert_close, in_onnxruntime, noise, traced, written
from tests.support import cli, fails

TRAINING = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}


def names(model):
    return [spec.name for spec in model.parameters]


class Mixed(nn.Module):
    """What ordinary models have: constants beside weights, and shapes that the graph computes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4]).view(1, 1, 1, 1))
        self.stem = nn.Conv2d(1, 4, 2, padding="same")
        self.scale = nn.Parameter(torch.rand(4, 1, 1))
        self.norm, self.hidden, self.head = nn.LayerNorm(4), nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        x = nn.functional.hardswish(self.stem((x - self.mean) / 2)) * self.scale
        x = nn.functional.interpolate(x, (9, 9), mode="bilinear")
        x = nn.functional.max_pool2d(x, 2, ceil_mode=True)
        tokens = self.norm(x.view(x.size(0), 4, -1).transpose(1, 2))
        return self.head(nn.functional.gelu(self.hidden(tokens)).mean(1))


@pytest.mark.parametrize("exporter", [9, 13, 20, "dynamo"])
def test_an_exported_module_trains_as_the_module_does(ob, tmp_path, exporter):
    module, (x, y), path = Mixed().eval(), images(), tmp_path / "net.onnx"
    if exporter == "dynamo":  # It puts the weights in a second file.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (x[:1],), path, verbose=False)
    elif exporter == 9:  # That opset has no such interpolation.
        module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
        path.write_bytes(traced(module, x[:1], opset_version=exporter))
    else:
        path.write_bytes(traced(module, x[:1], opset_version=exporter, do_constant_folding=False))
    model = ob.pytorch.load(path)
    assert model.modes == ("train", "eval")
    assert model.inputs[0].shape == (-1, 1, 6, 6)
    assert model.verification.difference < model.verification.tolerance == 1e-4
    own = dict(module.named_parameters())
    assert len(names(model)) == len(own)
    renamed = {"hidden.weight"} if exporter == "dynamo" else set()  # It stores that transposed.
    assert own.keys() - names(model) <= renamed

    # The older exporter does not record that this one was learned.
    assert model.frozen == (("scale",) if exporter in (13, 20) else ())
    model.unfreeze("*")
    remote = ob.pytorch.optimizer(model, SGD(lr=0.5))
    direct = torch.optim.SGD(module.parameters(), lr=0.5)
    for _ in range(3):
        loss = remote.train_step(x, y, loss="cross_entropy").loss
        assert loss == pytest.approx(step_in_process(module, direct, x, y), rel=1e-5)
    assert model.to_onnx(tmp_path / "out.onnx").difference < 1e-5
    assert_close(in_onnxruntime(tmp_path / "out.onnx", x), [module(x)])


@pytest.mark.parametrize("options", [TRAINING, {"do_constant_folding": False}])
def test_batch_norm_and_dropout_follow_the_mode(ob, twin, options):
    x, y = images()
    # Exported for inference, a new BatchNorm's variance is an alias of its scale.
    model = ob.pytorch.load(traced(twin, x, **options))
    if options is not TRAINING:
        twin[4].p = 0
    assert sorted(names(model)) == sorted(dict(twin.named_parameters()))
    remote = ob.pytorch.optimizer(model, SGD(lr=0.1))
    direct = torch.optim.SGD(twin.parameters(), lr=0.1)
    ob.pytorch.seed(1)
    torch.manual_seed(1)
    for _ in range(3):
        remote.train_step(x, y, loss="cross_entropy")
        step_in_process(twin, direct, x, y)
    state = model.state_dict()
    assert twin.state_dict().keys() - state.keys() == {"1.num_batches_tracked"}
    assert_close(state.values(), [twin.state_dict()[name] for name in state])
    assert_close(model.run(x).values(), [twin.eval()(x)])

    with fails("NOT_FINITE"):
        remote.train_step(x * 1e30, y, loss="cross_entropy")
    np.testing.assert_equal(model.state_dict(), state)


def classifier(batch="n"):
    """Its names are ones that no torch.nn.Module could hold."""
    model = onnx.load_from_string(
        written(
            "h = Gemm(x, w, b) n = BatchNormalization(h, g, s, mean, var) r = Relu(n) "
            "p = MatMul(r, v) scores = Add(c, p) y = Softmax(scores)",
            {"x": (batch, 4)},
            w=(4, 5),
            b=(5,),
            g=(5,),
            s=(5,),
            mean=(5,),
            var=[1.0] * 5,
            v=(5, 7),
            c=(7,),
        )
    )
    renamed = {"w": "fc/1.0", "b": "fc/1", "g": "training", "s": "a..b"}
    for tensor in model.graph.initializer:
        tensor.name = renamed.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    return model.SerializeToString()


X, Y = noise("x", 8, 4), np.arange(8) % 2


def test_it_does_all_that_other_models_do(ob, tmp_path):
    def start():
        model = ob.pytorch.load(classifier(), logits=True, frozen="train*")
        return model, ob.pytorch.optimizer(model, Adam(), groups=[Group("fc/*", Adam(lr=0.1))])

    model, optimizer = start()
    assert names(model) == ["fc/1.0", "fc/1", "training", "a..b", "v", "c"]
    before = model.state_dict()
    optimizer.fit(X, Y, loss="cross_entropy", batch_size=4)
    after = model.state_dict()
    assert [name for name in before if (before[name] == after[name]).all()] == ["training"]

    optimizer.save_checkpoint(tmp_path / "run")
    other, resumed = start()
    resumed.load_checkpoint(tmp_path / "run")
    for each in (optimizer, resumed):
        each.train_step(X, Y, loss="cross_entropy")
    np.testing.assert_equal(other.state_dict(), model.state_dict())
    other.load_state_dict(before)
    model.save_weights(tmp_path / "weights")
    other.load_weights(tmp_path / "weights")
    np.testing.assert_equal(other.run(X), model.run(X))

    model.publish("from-onnx")
    assert_close(ob.pytorch.published("from-onnx").run(X).values(), model.run(X).values())
    ob.pytorch.published("from-onnx").unload()
    narrow = ob.pytorch.load(classifier(), autocast="bfloat16").run(X)["y"]
    np.testing.assert_allclose(narrow.astype("f"), in_onnxruntime(classifier(), X)[0], atol=0.1)


def test_dispatch_modes_see_nodes_by_name_and_dry_runs_compute_shapes(ob):
    x, y = images()
    model = ob.pytorch.load(traced(Mixed(), x, dynamic_axes={"x": {0: "n"}}))
    optimizer = ob.pytorch.optimizer(model, SGD())
    with ob.pytorch.mode("trace") as trace:
        optimizer.train_step(x, y, loss="cross_entropy")
    seen = {(op.phase, op.module) for op in trace.report().ops if "convolution" in op.name}
    assert seen == {("forward", "/stem/Conv"), ("backward", "/stem/Conv")}
    many = outboard.Spec("", "float32", (10**7, 1, 6, 6))
    with ob.pytorch.mode("fake") as dry:
        assert next(iter(model.run(many).values())).shape == (10**7, 3)
        optimizer.train_step(many, outboard.Spec("", "int64", (10**7,)), loss="cross_entropy")
    assert dry.report().peak_bytes > 10**10


def test_outputs_and_logits_cut_the_graph(ob):
    whole = ob.pytorch.load(classifier())
    assert whole.probabilities == ("y",)
    optimizer = ob.pytorch.optimizer(whole, SGD())
    for train in (optimizer.fit, optimizer.train_step):
        with fails("INVALID_ARGUMENT", "ends in a Softmax"):
            train(X, Y, loss="cross_entropy")
    logits = ob.pytorch.load(classifier(), logits=True)
    assert (logits.probabilities, logits.outputs[0].shape) == ((), (-1, 7))
    assert_close(whole.run(X).values(), [torch.tensor(logits.run(X)["scores"]).softmax(1)])
    trunk = ob.pytorch.load(classifier(), outputs=["r", "h"])
    assert (list(trunk.run(X)), len(trunk.parameters)) == (["r", "h"], 4)

    reshaped = written("s = Softmax(x) y = Flatten(s)", {"x": ("n", 4)})
    assert_close(ob.pytorch.load(reshaped, logits=True).run(X).values(), [X])


@pytest.mark.parametrize(
    ("body", "arrays", "new"),
    [
        ("f = Flatten(x) y = Gemm <transB = 1> (f, w, b)", {"w": (7, 36), "b": (7,)}, "w b"),
        ("f = Flatten(x) t = Transpose(w) y = MatMul(f, t)", {"w": (7, 36)}, "w"),
        (
            "c = Conv(x, w, b) r = Relu(c) p = GlobalAveragePool(r) y = Reshape(p, s)",
            {"w": (7, 1, 1, 1), "b": (7,), "s": [7, 7]},
            "w b",
        ),
        (
            "c = Conv(x, w) a = Add(c, b) n = Shape <end = 1> (x) s = Concat <axis = 0> (n, k) "
            "r = Reshape(a, s) y = LogSoftmax(r)",
            {"w": (7, 1, 6, 6), "b": (1, 7, 1, 1), "k": [7]},
            "w b",
        ),
    ],
)
def test_the_last_layer_is_replaced(ob, tmp_path, body, arrays, new):
    def load():
        ob.pytorch.seed(3)
        return ob.pytorch.load(written(body, {"x": (7, 1, 6, 6)}, **arrays), classes=3)

    model, (x, y) = load(), images()
    assert (model.new_parameters, model.outputs[0].shape[1:]) == (tuple(new.split()), (3,))
    np.testing.assert_equal(load().state_dict(), model.state_dict())
    if "Relu" in body:  # No class starts dead.
        assert (model.run(x)["y"] > 0.9).all()
    epochs = ob.pytorch.optimizer(model, SGD(lr=0.1)).fit(x, y, loss="cross_entropy", epochs=3)
    assert epochs[-1].loss < epochs[0].loss
    model.to_onnx(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert_close(model.run(x).values(), in_onnxruntime(tmp_path / "out.onnx", x))


def test_a_batch_size_stays_fixed_where_items_affect_each_other(ob):
    assert ob.pytorch.load(classifier(batch=1)).inputs[0].shape == (-1, 4)
    for body in ("y = Softmax <axis = 0> (x)", "y = Add(x, rows)"):
        model = ob.pytorch.load(written(body, {"x": (8, 4)}, rows=(8, 4)))
        assert model.inputs[0].shape == (8, 4)


def test_all_ops_with_no_translation_are_named_at_once(ob):
    file = written(
        'a = Multinomial(x) b = acme.Frob(a) c = Resize <mode = "area"> (b, "", s) '
        "y = If(yes) "
        "<then_branch = t () => (p) { p = Bernoulli(c) }, "
        "else_branch = e () => (q) { q = Neg(c) }>",
        {"x": (2, 2, 2)},
        opset=18,
        s=[2.0],
        yes=True,
    )
    with fails("UNSUPPORTED", "Multinomial .*acme.Frob .*Resize with mode=area .*Bernoulli"):
        ob.pytorch.load(file)
    assert list(
        ob.pytorch.load(written("a = Neg(x) y = Multinomial(a)", {"x": (2, 2)}), outputs="a").run(
            X[:2, :2]
        )
    ) == ["a"]


def diverging():
    """The two runtimes round a long sum apart, and the sine of it shows that."""
    return written(
        "r = Relu(x) total = ReduceSum(r, last) big = Mul(total, gain) "
        "wave = Sin(big) y = Neg(wave)",
        {"x": (16, 5000)},
        last=[-1],
        gain=1e4,
    )


def test_a_divergence_names_its_first_layer(ob):
    file = diverging()
    with fails("CONVERSION_DIVERGED", "first layer to diverge is 'wave'"):
        ob.pytorch.load(file)
    assert ob.pytorch.load(file, tolerance=3).verification.difference > 1e-4
    assert ob.pytorch.load(file, samples=np.zeros((16, 5000), "f")).verification.samples == 1
    assert ob.pytorch.load(file, verify=False).verification.not_verified


def test_scores_near_zero_are_no_divergence(ob):
    file = written("low = Sub(x, far) s = Sigmoid(low) y = Flatten(s)", {"x": (2, 99)}, far=14.0)
    assert ob.pytorch.load(file).verification.outputs["y"].max_absolute < 1e-6


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"outputs": "nope"}, "no value 'nope'"),
        ({"outputs": "r", "logits": True}, "no Softmax makes 'r'"),
        ({"outputs": ["h", "y"], "classes": 2}, "name the one whose last layer"),
        ({"outputs": "x", "classes": 2}, "cannot be replaced"),
        ({"classes": 0}, "at least one class"),
        ({"classes": -1}, "wrong type or range"),
        ({"samples": X[:, :3]}, "must have shape"),
    ],
)
def test_options_that_do_not_fit(ob, options, cause):
    with fails("INVALID_ARGUMENT", cause):
        ob.pytorch.load(classifier(), **options)


def test_other_refusals(ob, bundle):
    with fails("INVALID_ARGUMENT", "for ONNX files"):
        ob.pytorch.load(bundle, logits=True)
    with fails("INVALID_MODEL", "cut short"):
        ob.pytorch.load(classifier()[:-50])
    model = ob.pytorch.load(written("y = MatMul(x, w)", {"x": ("n", "k")}, w=(3, 2)))
    with fails("EXECUTION_FAILED", "MatMul node 'y'"):
        model.run(X)


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module), buffer := io.BytesIO())
    return buffer.getvalue()


class Exotic(nn.Module):
    def forward(self, x):
        return torch.special.i0(x) + torch.digamma(x)


class Chaotic(nn.Module):
    def __init__(self):
        super().__init__()
        self.calm, self.wild = nn.ReLU(), Wave()

    def forward(self, x):
        return -self.wild(self.calm(x))


class Wave(nn.Module):
    def forward(self, x):
        return torch.sin(x.sum(1) * 1e4)


@pytest.fixture(scope="module")
def exporting(workers):
    """One lease, since each imports PyTorch's exporter for itself, which takes seconds."""
    with workers.new_client() as client:
        yield client.pytorch


@pytest.mark.parametrize("kind", ["bundle", "eval", "script", "layers"])
def test_any_trained_model_exports(exporting, bundle, tmp_path, kind):
    x, y = images()
    if kind == "layers":
        stack = [layers.Conv(out_channels=2, kernel_size=3), layers.BatchNorm(), layers.Flatten()]
        model = exporting.build(
            [1, 6, 6], [*stack, layers.Dropout(), layers.Linear(out_features=3)]
        )
    elif kind == "eval":
        model = exporting.load(exported(convnet().eval(), x))
    else:
        model = exporting.load(bundle if kind == "bundle" else scripted(convnet()))
    optimizer = exporting.optimizer(model, SGD(lr=0.1))
    optimizer.fit(x, y, loss="cross_entropy", epochs=2)
    report = model.to_onnx(path := tmp_path / "net.onnx", samples=[x[:2]] * (kind == "script"))
    assert (list(report.outputs), report.not_verified) == (["output"], "")
    assert list(tmp_path.iterdir()) == [path]
    assert_close(in_onnxruntime(path, x[:5]), model.run(x[:5]).values())
    assert_close(exporting.load(path).run(x).values(), model.run(x).values())
    before = model.state_dict()
    optimizer.train_step(x, y, loss="cross_entropy")  # Exporting has left it as it was.
    moved = [name for name, value in model.state_dict().items() if (value != before[name]).any()]
    assert ("1.running_mean" in moved, "0.weight" in moved) == (kind != "eval", True)


@pytest.mark.large
def test_a_failed_export_says_why_and_writes_nothing(exporting, tmp_path):
    x, wide = images()[0], torch.rand(16, 5000)
    for file, samples, reason, cause in [
        (exported(Exotic(), x), [], "UNSUPPORTED", "ONNX for .*i0, .*digamma"),
        (scripted(Exotic()), [x], "UNSUPPORTED", "ONNX for aten::i0, aten::digamma"),
        (scripted(convnet()), [], "INVALID_ARGUMENT", "give a sample"),
        (exported(convnet(), x), [], "UNSUPPORTED", "train mode built in"),
        (exported(Chaotic(), wide), [wide], "CONVERSION_DIVERGED", "to diverge is 'wild'"),
    ]:
        with fails(reason, cause):
            exporting.load(file).to_onnx(tmp_path / "net.onnx", samples=samples)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("cli_workers")
@pytest.mark.large
def test_the_command_fine_tunes_with_a_caffe_solver(tmp_path):
    (tmp_path / "net.onnx").write_bytes(classifier(batch=1))
    (tmp_path / "solver.prototxt").write_text('base_lr: 0.5 momentum: 0.5 lr_policy: "fixed"')
    np.savez(tmp_path / "data.npz", x=X, y=Y)

    def train(flags, **options):
        return cli("train", "net.onnx", "data.npz", *flags.split(), cwd=tmp_path, **options)

    assert "pass --logits" in train("--classes 2", status=1).stderr
    done = train(
        "--logits --classes 2 --only [vc] --solver solver.prototxt --epochs 20 --seed 0 --json "
        "-o out.onnx -o out.safetensors"
    )
    assert "every lr_mult and decay_mult is 1" in done.stderr
    report = json.loads(done.stdout)
    assert report["epochs"][-1]["loss"] < 0.9 * report["epochs"][0]["loss"]
    (scores,) = in_onnxruntime(tmp_path / "out.onnx", X)
    assert (scores.argmax(1) == Y).mean() == report["evaluation"]["accuracy"]
    assert (tmp_path / "out.safetensors").exists()
