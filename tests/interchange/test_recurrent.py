"""LSTM, GRU and RNN, in both importers."""

import warnings

import numpy as np
import pytest
import torch

from outboard.pytorch import Adam
from tests.interchange.imported import assert_imported, in_onnxruntime
from tests.pytorch.onnx_models import noise, traced, written
from tests.support import fails

GATES, HIDDEN, WIDTH = {"LSTM": 4, "GRU": 3, "RNN": 1}, 3, 4
BOTH, BACK = 'direction="bidirectional"', 'direction="reverse"'
#: The op, its attributes, and which it has of bias, lengths, initial states and peepholes.
COMMON = [("LSTM", BOTH, "blhp"), ("GRU", f"{BACK}, linear_before_reset=1", "bh"), ("RNN", "", "")]
RARE = [
    ("LSTM", f"{BACK}, clip=0.5, input_forget=1", "bp"),
    ("LSTM", 'activations=["HardSigmoid", "Elu", "Softsign"], activation_alpha=[0.3, 0.7]', "h"),
    ("GRU", f"{BOTH}, clip=0.8", "blh"),
    ("GRU", 'activations=["Sigmoid", "Softplus"], linear_before_reset=1', "l"),
    (
        "GRU",
        f'{BOTH}, activations=["Sigmoid", "LeakyRelu", "Sigmoid", "ScaledTanh"], '
        "activation_alpha=[0.1, 0.9], activation_beta=[0.5]",
        "b",
    ),
    ("RNN", f'{BOTH}, activations=["Relu", "Tanh"], clip=1.0', "blh"),
    ("RNN", 'activations=["Affine"], activation_alpha=[0.1], activation_beta=[0.2]', "b"),
    ("RNN", 'activations=["ThresholdedRelu"], activation_alpha=[0.2], clip=1.0', "b"),
]


def layers(cases, shape, layout=0):
    """One graph with all of them. ``ends`` has the lengths, and ``h`` the states."""
    batch, nodes, outputs, arrays = shape[1 - layout], ["lengths = Cast<to=6>(ends)"], [], {}
    for at, (op, attributes, has) in enumerate(cases):
        count, rows = 1 + (BOTH in attributes), GATES[op] * HIDDEN
        shapes = {"w": (rows, WIDTH), "r": (rows, HIDDEN), "b": (2 * rows,), "p": (3 * HIDDEN,)}
        arrays |= {f"{n}{at}": noise(f"{n}{at}", count, *s) / 2 for n, s in shapes.items()}
        given = {"b": f"b{at}", "l": "lengths", "h": f"h{count}", "p": f"p{at}"}
        inputs = [given[n] if n in has else '""' for n in ("blhhp" if op == "LSTM" else "blh")]
        results = [f"{name}_{at}" for name in ("y", "hidden", "cell")[: 2 + (op == "LSTM")]]
        attributes = ", ".join(filter(None, [f"hidden_size={HIDDEN}, layout={layout}", attributes]))
        call = f"{op}<{attributes}>(x, w{at}, r{at}, {', '.join(inputs)})"
        nodes.append(f"{', '.join(results)} = {call}")
        outputs += results
    states = {f"h{n}": (batch, n, HIDDEN) if layout else (n, batch, HIDDEN) for n in (1, 2)}
    return written(
        "\n".join(nodes), {"x": shape, "ends": [batch], **states}, " ".join(outputs), **arrays
    )


def sample(steps, ends):
    states = {f"h{n}": noise("h", n, len(ends), HIDDEN) for n in (1, 2)}
    return {"x": noise("x", steps, len(ends), WIDTH), "ends": np.float32(ends), **states}


def test_a_short_sequence_of_a_fixed_length_needs_no_loop(ob, tmp_path):
    ops = assert_imported(ob, tmp_path, layers(COMMON, (3, 2, WIDTH)), sample(3, [3, 1]))
    assert "WHILE" not in ops


@pytest.mark.large
@pytest.mark.parametrize("shape", [("steps", "batch", WIDTH), (70, 3, WIDTH), (4, "batch", WIDTH)])
def test_every_attribute_at_any_length(ob, tmp_path, shape):
    samples = [sample(70, [70, 0, 33]), sample(4, [2]), sample(4, [4, 3]), sample(1, [1, 1])]
    fitting = [
        each
        for each in samples
        if all(
            size == n or isinstance(size, str)
            for size, n in zip(shape, each["x"].shape, strict=True)
        )
    ]
    assert_imported(ob, tmp_path, layers(COMMON + RARE * (shape[0] == "steps"), shape), *fitting)


@pytest.mark.large
def test_the_batch_may_come_first(ob, tmp_path):
    """onnxruntime has no such layout, so it runs the same layers on transposed values."""

    def oracle(_, given):
        swapped = {name: a.swapaxes(0, 1) if a.ndim == 3 else a for name, a in given.items()}
        results = in_onnxruntime(layers(COMMON, (5, 2, WIDTH)), swapped)
        return {name: np.moveaxis(array, -2, 0) for name, array in results.items()}

    given = {name: a.swapaxes(0, 1) if a.ndim == 3 else a for name, a in sample(5, [5, 2]).items()}
    assert_imported(ob, tmp_path, layers(COMMON, (2, 5, WIDTH), layout=1), given, oracle=oracle)


@pytest.mark.parametrize("kind", ["pytorch", "tensorflow"])
def test_an_unknown_activation_is_refused_by_name(ob, kind):
    with fails("UNSUPPORTED", "RNN with the activation Mish"):
        getattr(ob, kind).load(layers([("RNN", 'activations=["Mish"]', "")], (2, 1, WIDTH)))


class Tagger(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.layers = kind(WIDTH, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.head = torch.nn.Linear(10, 2)

    def forward(self, x):
        return self.head(self.layers(x)[0].mean(1))


def by_torch_export(module, example):
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module.eval(), (example,), input_names=["x"], verbose=False)
    return program.model_proto.SerializeToString()


@pytest.mark.parametrize(
    ("kind", "export"),
    [
        (torch.nn.LSTM, traced),
        pytest.param(
            torch.nn.GRU, lambda *a: traced(*a, do_constant_folding=False), marks=pytest.mark.large
        ),
        pytest.param(torch.nn.RNN, traced, marks=pytest.mark.large),
        pytest.param(torch.nn.LSTM, by_torch_export, marks=pytest.mark.large),
    ],
)
def test_an_imported_model_trains_as_its_source_does(ob, kind, export):
    source, x, y = Tagger(kind), torch.from_numpy(noise("x", 8, 6, WIDTH)), torch.arange(8) % 2
    model = ob.pytorch.load(export(source, x[:1]))
    optimizer = ob.pytorch.optimizer(model, Adam(lr=0.02))
    theirs = torch.optim.Adam(source.parameters(), lr=0.02)
    for _ in range(5):
        theirs.zero_grad()
        (loss := torch.nn.functional.cross_entropy(source(x), y)).backward()
        theirs.step()
        step = optimizer.train_step(x.numpy(), y.numpy(), loss="cross_entropy")
        assert step.loss == pytest.approx(loss.item(), abs=1e-4)
