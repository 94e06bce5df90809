"""Layers whose mode was pinned, and files that were recorded in train mode."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import outboard
from outboard.pytorch import SGD
from tests.pytorch.conftest import exported, images, step_in_process
from tests.pytorch.model.test_files import scripted
from tests.pytorch.onnx_models import assert_close, traced

# Of TorchScript's deprecation, and of what tracing fixes.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("suffix", ["pt", "bundle", "onnx"])
def test_a_pinned_layer_stays_in_eval_mode(ob, tmp_path, suffix):
    frozen = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    module = nn.Sequential(frozen.eval(), nn.Linear(3, 2), nn.BatchNorm1d(2))
    x, y, path = 5 + torch.randn(6, 3), torch.arange(6) % 2, tmp_path / f"net.{suffix}"
    if suffix == "bundle":
        outboard.pytorch.export(module, x, path)
    elif suffix == "pt":
        path.write_bytes(scripted(torch.jit.script, module))
    else:
        preserve = torch.onnx.TrainingMode.PRESERVE
        path.write_bytes(traced(module, x, training=preserve, do_constant_folding=False))
    model = ob.pytorch.load(path)
    # Tracing has run the module.
    module.load_state_dict({k: torch.tensor(v) for k, v in model.state_dict().items()}, False)
    direct = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(2):
        assert_close(model.run(x).values(), [module.eval()(x)])
        model.save(path)
        for each in (model, model := ob.pytorch.load(path)):
            loss = ob.pytorch.optimizer(each, SGD(lr=0.1)).train_step(x, y, loss="cross_entropy")
        module.train()[0].eval()
        assert loss.loss == pytest.approx(step_in_process(module, direct, x, y), rel=1e-5)
    state = model.state_dict()
    assert (state["0.0.running_mean"].any(), state["2.running_mean"].any()) == (False, True)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(4), nn.Dropout()

    def forward(self, x):
        with torch.no_grad():
            x = self.drop(x)
        x = self.norm(x)
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)


def decomposed(module, x):
    program = torch.export.export(module, (x,)).run_decompositions()
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("form", ["export", "trace", "trace in a script", "decomposed"])
def test_a_file_with_only_train_mode_infers_with_its_layers_in_eval_mode(ob, twin, tmp_path, form):
    module, x = (twin, images()[0]) if form == "decomposed" else (Attends(), torch.rand(5, 4, 3))
    if form == "trace in a script":
        inner = torch.jit.trace(module, x, check_trace=False)
        file = scripted(torch.jit.script, nn.Sequential(inner, nn.Dropout()))
    elif form == "trace":
        file = scripted(lambda: torch.jit.trace(module, x, check_trace=False))
    else:
        file = decomposed(module, x) if form == "decomposed" else exported(module, x)
    model = ob.pytorch.load(file)
    before = model.state_dict()
    assert model.modes == ("train",)
    assert_close(model.run(x).values(), [module.eval()(x)])
    np.testing.assert_equal(model.state_dict(), before)
    model.save(tmp_path / "net")
    for each in (model, ob.pytorch.load(tmp_path / "net")):
        each.train()
        assert (each.run(x)["output"] != each.run(x)["output"]).any()


def test_a_decomposed_batch_norm_trains(ob, twin):
    twin[4].p, (x, y) = 0, images()
    model = ob.pytorch.load(decomposed(twin, x))
    remote, direct = (
        ob.pytorch.optimizer(model, SGD(lr=0.1)),
        torch.optim.SGD(twin.parameters(), 0.1),
    )
    for _ in range(3):
        remote.train_step(x, y, loss="cross_entropy")
        step_in_process(twin, direct, x, y)
    state = model.state_dict()
    assert_close(state.values(), [twin.state_dict()[name] for name in state])
