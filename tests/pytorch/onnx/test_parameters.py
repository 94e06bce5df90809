"""Which of an ONNX file's arrays fine-tuning changes."""

import json
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import outboard
from outboard.pytorch import SGD
from tests.pytorch.conftest import step_in_process
from tests.pytorch.model.test_files import scripted
from tests.pytorch.model.test_models import Tied
from tests.pytorch.onnx_models import assert_close, traced, written
from tests.support import fails


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.head = nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)  # Equal, and not tied.
        self.token = nn.Parameter(torch.rand(1, 1, 4))
        for name, shape in {"positions": (5, 4), "basis": (4, 4), "class_weight": (3,)}.items():
            self.register_buffer(name, torch.rand(shape))

    def forward(self, tokens):
        x = self.first(self.embed(tokens) + self.positions) * self.token
        x = self.second(self.hidden(x) @ self.basis)
        return self.head(x.mean(1)) * self.class_weight


@pytest.mark.parametrize("exporter", ["dynamo", "older", "older, opset 13", "bundle", "script"])
def test_only_parameters_train(ob, tmp_path, exporter):
    module, path = WithTables().eval(), tmp_path / "net.onnx"
    x, y = torch.randint(7, (6, 5)), torch.arange(6) % 3
    if exporter == "dynamo":
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (x,), path, verbose=False)
    elif exporter.startswith("older"):  # It has no record, and nothing shows that this is learned.
        path.write_bytes(traced(module, x, opset_version=13 if "13" in exporter else 18))
        module.token.requires_grad_(False)
    else:
        outboard.pytorch.export(module, x, bundle := tmp_path / "net.pt2")
        file = bundle if exporter == "bundle" else scripted(torch.jit.script, module)
        ob.pytorch.load(file, frozen="hidden.weight").to_onnx(path, samples=[x])
        module.hidden.weight.requires_grad_(False)
    direct = torch.optim.SGD(module.parameters(), lr=0.5)
    for _ in range(2):  # The second time, from the record that saving wrote.
        model = ob.pytorch.load(path)
        assert {"positions", "basis", "class_weight"} <= set(model.frozen)
        assert ("token" in model.frozen) == exporter.startswith("older")
        ob.pytorch.optimizer(model, SGD(lr=0.5)).train_step(x, y, loss="cross_entropy")
        step_in_process(module, direct, x, y)
        assert_close(model.run(x).values(), [module(x)])
        model.save(path)


def test_with_no_record_only_the_weights_and_biases_of_layers_train(ob, tmp_path):
    file = written(
        "a = Mul(x, gain) h = MatMul(a, w) i = Add(h, b) j = Add(i, mask) k = Mul(j, scale) "
        "l = Add(k, shift) m = Mul(l, two) n = Clip(m, low) y = Add(n, table)",
        {"x": (3, 4)},
        gain=(4,),
        w=(4, 2),
        b=(2,),
        scale=[2.0, 3.0],
        shift=(2,),
        table=(3, 2),
        mask=[0, -np.inf],
        two=2.0,
        low=-9.0,
    )
    model = ob.pytorch.load(file)
    assert [spec.name for spec in model.parameters] == ["w", "b", "scale", "shift", "table"]
    assert model.frozen == ("scale", "shift", "table")
    model.unfreeze("scale")
    model.save(tmp_path / "net.onnx")
    assert ob.pytorch.load(tmp_path / "net.onnx").frozen == ("shift", "table")


def test_a_script_keeps_its_ties_in_onnx(ob, tmp_path):
    module, tokens = Tied(), torch.randint(7, (6,))
    model = ob.pytorch.load(scripted(torch.jit.script, module))
    model.to_onnx(tmp_path / "net.onnx", samples=[tokens])
    names = {spec.name for spec in ob.pytorch.load(tmp_path / "net.onnx").parameters}
    assert names == {"embed.weight", "head.bias"}


def test_a_caffe_net_records_its_blobs(ob, tmp_path):
    net = ob.caffe.load(
        b"""input: "x" input_shape { dim: 1 dim: 3 }
        layer { name: "s" type: "Scale" bottom: "x" top: "s"
                blobs { shape { dim: 3 } data: [1, 2, 3] } }
        layer { name: "y" type: "Power" bottom: "s" top: "y" power_param { scale: 2 } }"""
    )
    net.to_onnx(path := tmp_path / "net.onnx")
    (entry,) = onnx.load(path).metadata_props
    recorded = json.loads(entry.value)
    assert recorded.pop("s.0")
    assert set(recorded.values()) == {False}


def test_a_checkpoint_that_trained_a_frozen_table_goes_on_training_it(ob, tmp_path):
    file = written("h = MatMul(x, w) y = Add(h, table)", {"x": (2, 3)}, w=(3, 4), table=(2, 4))
    x, y, path = np.ones((2, 3), "f"), np.arange(2), tmp_path / "run.safetensors"

    def optimizer_of(model):
        return ob.pytorch.optimizer(model, SGD(lr=0.1, momentum=0.9))

    first, second = ob.pytorch.load(file), ob.pytorch.load(file)
    assert list(second.frozen) == ["table"]
    first.unfreeze("*")
    undisturbed, resumed = optimizer_of(first), optimizer_of(second)
    undisturbed.train_step(x, y, loss="cross_entropy")
    undisturbed.save_checkpoint(path)
    resumed.load_checkpoint(path)
    for optimizer in (undisturbed, resumed):
        optimizer.train_step(x, y, loss="cross_entropy")
    np.testing.assert_equal(second.state_dict(), first.state_dict())

    with fails("INVALID_CHECKPOINT", "choice or grouping"):  # The user's own choice stands.
        optimizer_of(ob.pytorch.load(file, frozen="table")).load_checkpoint(path)
