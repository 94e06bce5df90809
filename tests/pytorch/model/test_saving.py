"""A model as it is now, in the format that the file's name says."""

import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import outboard
from outboard.pytorch import SGD, layers
from outboard.pytorch.v1.pytorch_pb2 import SaveModelRequest
from tests.pytorch.conftest import assert_same_weights, exported, images
from tests.pytorch.model.test_files import scripted
from tests.pytorch.model.test_models import Tied
from tests.pytorch.onnx_models import assert_close, traced
from tests.support import cli, fails


def trained(ob, model, x, y):
    ob.pytorch.seed(1)
    ob.pytorch.optimizer(model, SGD(lr=0.1)).fit(x, y, loss="cross_entropy", batch_size=4)
    return model


@pytest.mark.parametrize(
    ("source", "formats"),
    [
        ("bundle", "bundle pt2 onnx safetensors"),
        ("layers", "bundle pt2 onnx safetensors"),
        ("train only", "pt2 bundle safetensors"),
        ("script", "pt bundle onnx safetensors"),
        ("onnx", "onnx bundle safetensors"),
    ],
)
def test_a_saved_model_goes_on_as_the_original(ob, bundle, twin, tmp_path, source, formats):
    x, y = images()
    stack = [layers.BatchNorm(), layers.Flatten(), layers.Dropout(), layers.Linear(out_features=3)]
    model = {
        "bundle": lambda: ob.pytorch.load(bundle),
        "layers": lambda: ob.pytorch.build([1, 6, 6], stack),
        "train only": lambda: ob.pytorch.load(exported(twin, x)),
        "script": lambda: ob.pytorch.load(scripted(torch.jit.script, twin)),
        "onnx": lambda: ob.pytorch.load(traced(twin, x, do_constant_folding=False)),
    }[source]()
    assert model.formats == tuple(formats.split())
    model.freeze(last := model.parameters[-1].name)
    trained(ob, model, x, y)
    copies = []
    for suffix in {model.formats[0], "bundle"}:
        model.save(path := tmp_path / f"net.{suffix}")
        model.save(path)  # A file may replace its own kind.
        copies.append(again := ob.pytorch.load(path))
        assert (again.modes, again.inputs, again.frozen) == (model.modes, model.inputs, (last,))
        np.testing.assert_equal(again.run(x[:3]), model.run(x[:3]))
    if "eval" in model.modes:
        served = ob.pytorch.publish(f"saved-{source}", tmp_path / "net.bundle")
        assert_close(served.run(x[:3].numpy()).values(), model.run(x[:3]).values())
        engine = served.info().properties["engine"]
        ob.pytorch.published(served.name).remove()
        assert engine == ("onnxruntime" if source == "onnx" else "eager")
    wanted = trained(ob, model, x, y).state_dict()
    for again in copies:
        np.testing.assert_equal(trained(ob, again, x, y).state_dict(), wanted)


def test_the_name_picks_the_format(ob, bundle, tmp_path):
    x, y = images()
    model = trained(ob, ob.pytorch.load(bundle), x, y)
    for name in ("net.PT2", "net.safetensors", "net"):
        model.save(tmp_path / name)
    with (tmp_path / "net.PT2").open("rb") as file:
        in_process = torch.export.load(file).module()
    np.testing.assert_array_equal(in_process(x).detach(), model.run(x)["output"])
    weights = safetensors.numpy.load_file(tmp_path / "net.safetensors")
    np.testing.assert_equal(weights, model.state_dict())
    assert "train.pt2" in zipfile.ZipFile(tmp_path / "net").namelist()
    with fails("UNSUPPORTED", "its formats are 'bundle'"):
        ob.pytorch.call(SaveModelRequest(model=model._handle, format="pt"))


class Counting(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        y = x + self.gain * self.calls
        self.calls += 1
        return y


@pytest.mark.parametrize("form", ["exported", "scripted"])
def test_state_that_changes_the_answers_is_not_dropped_by_an_onnx_file(ob, tmp_path, form):
    x, path = torch.ones(2, 3), tmp_path / "net.onnx"
    model, unaffected = (
        ob.pytorch.load(exported(m, x) if form == "exported" else scripted(torch.jit.script, m))
        for m in (Counting(1.0), Counting(0.0))
    )
    with fails("CONVERSION_DIVERGED", "keeps state between calls"):
        model.to_onnx(path, samples=[x])
    assert not path.exists()
    assert model.state_dict()["calls"] == 0
    assert unaffected.to_onnx(path, samples=[x]).difference == 0


def test_tied_weights_stay_tied(ob, tmp_path):
    module, tokens = Tied(), torch.randint(7, (8,))
    ob.pytorch.load(exported(module, tokens)).save(tmp_path / "net.bundle")
    state = trained(ob, ob.pytorch.load(tmp_path / "net.bundle"), tokens, tokens).state_dict()
    np.testing.assert_array_equal(state["embed.weight"], state["head.weight"])
    assert (state["embed.weight"] != module.embed.weight.detach().numpy()).any()


def test_no_model_is_replaced_by_another_format(ob, bundle, twin, tmp_path):
    model, script = ob.pytorch.load(bundle), ob.pytorch.load(scripted(torch.jit.script, twin))
    for name in ("net.bundle", "net"):
        (tmp_path / name).write_bytes(bundle.read_bytes())
    torch.save(twin.state_dict(), tmp_path / "state.pt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    optimizer = ob.pytorch.optimizer(model, SGD())
    with ob.pytorch.mode("trace") as trace:
        model.run(images()[0])

    def export(path):
        outboard.pytorch.export(twin, images()[0], path)

    for write, name, cause in [
        (model.save_weights, "net.bundle", "in .safetensors"),
        (model.save_weights, "net", "is a bundle file"),
        (model.to_onnx, "net.bundle", "in .onnx"),
        (model.to_onnx, "net", "is a bundle file"),
        (model.save, "state.pt", "in .bundle or .pt2"),
        (model.save, "net.tflite", "in .bundle or .pt2"),
        (script.save, "net.pt2", "in .pt or .bundle"),
        (script.save, "state.pt", "is a torch.save file"),
        (optimizer.save_checkpoint, "net.bundle", "in .safetensors"),
        (optimizer.save_checkpoint, "net", "is a bundle file"),
        (optimizer.save_checkpoint, "state.pt", "is a torch.save file"),
        (trace.save_trace, "net.bundle", "in .json"),
        (export, "state.pt", "in .bundle or .pt2"),
        (export, "net.onnx", "in .bundle or .pt2"),
    ]:
        with fails("INVALID_ARGUMENT", cause):
            write(tmp_path / name)
    # Before it looks for the module.
    done = cli("export", "absent.py:Net", tmp_path / "net.onnx", "--input", "2,2", status=1)
    assert "in .bundle or .pt2" in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_exporter_writes_eval_mode_to_a_pt2_file(ob, tmp_path):
    module, x = nn.Sequential(nn.Linear(3, 9), nn.Dropout()), torch.rand(4, 3)
    outboard.pytorch.export(module, x, path := tmp_path / "net.pt2")
    assert module.training
    assert torch.equal(torch.export.load(path).module()(x), module.eval()(x))
    assert_same_weights(ob.pytorch.load(path), module)
