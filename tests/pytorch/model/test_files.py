"""Bundles, TorchScript, layer lists, weights, and the files that are refused."""

import io
import json
import pickle
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import outboard
from outboard.pytorch import SGD, layers
from tests.pytorch.conftest import assert_same_weights, exported, images, seed_both, step_in_process
from tests.pytorch.model.test_models import Tied
from tests.support import fails, tool


def scripted(make, *arguments):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(make(*arguments), buffer := io.BytesIO())
    return buffer.getvalue()


def assert_runs_like(model, module, x):
    np.testing.assert_array_equal(model.run(x)["output"], module(x).detach())


@pytest.mark.parametrize("form", ["bundle", "script", "layers"])
def test_both_modes_equal_the_module(ob, bundle, twin, form):
    if form == "layers":
        ob.pytorch.seed(0)
        model = ob.pytorch.build(
            (1, 6, 6),
            [
                layers.Conv(out_channels=4, kernel_size=3),
                layers.BatchNorm(),
                layers.Activation(name="relu"),
                layers.Flatten(),
                layers.Dropout(p=0.3),
                layers.Linear(out_features=3),
            ],
        )
    else:
        model = ob.pytorch.load(bundle if form == "bundle" else scripted(torch.jit.script, twin))
    remote, direct = (
        ob.pytorch.optimizer(model, SGD(lr=0.1)),
        torch.optim.SGD(twin.parameters(), 0.1),
    )
    seed_both(ob)
    for choose, learns, infers in (
        (model.auto_mode, True, False),
        (model.eval, False, False),
        (model.train, True, True),
    ):
        choose()
        loss = step_in_process(twin.train(learns), direct, *images())
        assert remote.train_step(*images(), loss="cross_entropy").loss == loss
        assert_runs_like(model, twin.train(infers), images(5)[0])
    assert_same_weights(model, twin)


@pytest.mark.parametrize("form", ["export", "trace"])
@pytest.mark.parametrize(("has", "lacks"), [("train", "eval"), ("eval", "train")])
def test_a_file_with_one_mode_refuses_the_other(ob, twin, form, has, lacks):
    x, module = images()[0], twin.train(has == "train")
    model = ob.pytorch.load(
        exported(module, x) if form == "export" else scripted(torch.jit.trace, module, x)
    )
    assert model.modes == (has,)
    getattr(model, has)()
    with fails("UNSUPPORTED", f"no {lacks} mode.*outboard export"):
        getattr(model, lacks)()


def test_a_frozen_script_has_only_eval_mode(ob, twin):
    model = ob.pytorch.load(scripted(lambda: torch.jit.freeze(torch.jit.script(twin.eval()))))
    assert model.modes == ("eval",)
    x = images()[0]
    np.testing.assert_allclose(model.run(x)["output"], twin(x).detach(), atol=1e-6)


class Outputs(OrderedDict):
    """Like Hugging Face's output classes, which only their own library can rebuild."""


class Encoder(Tied):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, tokens, mask=None):
        hidden = self.block(self.embed(tokens), src_key_padding_mask=mask)
        return Outputs(logits=self.head(hidden).transpose(1, 2), hidden=hidden)


def test_a_transformer_with_tied_weights_and_its_own_output_class(ob, tmp_path):
    module, tokens = Encoder().eval(), torch.randint(7, (3, 5))
    inputs = {"tokens": tokens, "mask": (torch.arange(5) > 3).expand(3, 5)}
    outboard.pytorch.export(module, {k: v[:1] for k, v in inputs.items()}, tmp_path / "model")
    assert not module.block.training
    model = ob.pytorch.load(tmp_path / "model")
    remote, direct = (
        ob.pytorch.optimizer(model, SGD(lr=0.1)),
        torch.optim.SGD(module.parameters(), 0.1),
    )
    seed_both(ob)
    for _ in range(3):
        loss = step_in_process(lambda _: module.train()(**inputs)["logits"], direct, None, tokens)
        assert remote.train_step(inputs, tokens, loss="cross_entropy").loss == loss
    assert_same_weights(model, module)
    np.testing.assert_allclose(
        model.run(inputs)["hidden"], module.eval()(**inputs)["hidden"].detach(), atol=1e-6
    )

    model.save_weights(tmp_path / "weights")
    fresh = Encoder()
    fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    assert_same_weights(model, fresh)
    safetensors.torch.save_model(fresh := Encoder(), tmp_path / "once")  # One name of the two.
    model.load_weights(tmp_path / "once")
    assert_same_weights(model, fresh)


def test_weights_load_whole_or_not_at_all(ob, tmp_path):
    model = ob.pytorch.build(2000, [layers.Linear(out_features=1000)])
    model.save_weights(tmp_path / "large")
    before, zeros = model.state_dict(), np.zeros(1000, np.float32)
    for state, cause in (
        ({"0.bias": zeros}, "1 missing"),
        ({"0.bias": zeros, "0.weight": zeros}, "shape"),
    ):
        with fails("INVALID_CHECKPOINT", cause):
            model.load_state_dict(state)
    np.testing.assert_equal(model.state_dict(), before)
    report = model.load_state_dict({"0.bias": zeros, "extra": zeros}, strict=False)
    assert (report.missing, report.unexpected) == (["0.weight"], ["extra"])
    assert not model.state_dict()["0.bias"].any()
    model.load_weights(tmp_path / "large")
    np.testing.assert_equal(model.state_dict(), before)
    assert ob.pytorch.memory().live_handles == 1


def test_freezing_after_the_optimizer_is_made(ob, bundle):
    model = ob.pytorch.load(bundle)
    optimizer, before = ob.pytorch.optimizer(model, SGD(lr=1, weight_decay=0.1)), model.state_dict()
    assert model.freeze("[01].*") == ["5.weight", "5.bias"]
    assert model.unfreeze("1.bias") == ["1.bias", "5.weight", "5.bias"]
    optimizer.train_step(*images(), loss="cross_entropy")
    after = model.state_dict()
    changed = [s.name for s in model.parameters if (after[s.name] != before[s.name]).any()]
    assert changed == ["1.bias", "5.weight", "5.bias"]


def test_autocast(ob, bundle, twin):
    model, (x, y) = ob.pytorch.load(bundle, autocast="bfloat16"), images()
    seed_both(ob)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.run(x)["output"].tolist() == twin.eval()(x).tolist()
        loss = nn.functional.cross_entropy(twin.train()(x), y).item()
    assert ob.pytorch.optimizer(model, SGD()).train_step(x, y, loss="cross_entropy").loss == loss


@pytest.mark.large
def test_compile(ob):
    tool("g++")
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.rand(4, 3)
    model = ob.pytorch.load(exported(module, x), compile=True)
    remote, direct = (
        ob.pytorch.optimizer(model, SGD(lr=0.1)),
        torch.optim.SGD(module.parameters(), 0.1),
    )
    for _ in range(3):
        loss = step_in_process(module, direct, x, x, nn.functional.mse_loss)
        assert remote.train_step(x, x, loss="mse").loss == pytest.approx(loss)
    assert "torchinductor" in Path(f"/proc/{ob.pytorch.info().lease_pid}/maps").read_text()


def test_a_gpu_that_does_not_exist_is_never_replaced(ob, bundle):
    for device in (f"cuda:{torch.cuda.device_count()}", "gpu", "meta"):
        with fails("DEVICE_NOT_FOUND", "only cpu"):
            ob.pytorch.load(bundle, device=device)
    expected = "cuda:0" if torch.cuda.is_available() else "cpu"
    assert ob.pytorch.load(bundle, device="auto").device == expected


def test_other_layers_and_those_that_do_not_fit(ob):
    seed_both(ob)
    model = ob.pytorch.build(
        (2, 12),
        [
            layers.MaxPool(kernel_size=2),
            layers.AvgPool(kernel_size=3, stride=1),
            layers.LayerNorm(),
            layers.Activation(name="gelu"),
            layers.GlobalAvgPool(),
            layers.Linear(out_features=2, bias=False),
        ],
    )
    module = nn.Sequential(
        nn.MaxPool1d(2),
        nn.AvgPool1d(3, 1),
        nn.LayerNorm(4),
        nn.GELU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Linear(1, 2, bias=False),
    )
    assert_runs_like(model, module, torch.rand(3, 2, 12))
    assert model.outputs[0].shape == (-1, 2, 2)
    with fails("INVALID_ARGUMENT", r"layer 1 does not fit its input of shape \[16\]"):
        ob.pytorch.build((4, 4), [layers.Flatten(), layers.MaxPool(kernel_size=2)])
    with fails("QUOTA_EXCEEDED"):
        ob.pytorch.build(1 << 25, [layers.Linear(out_features=1 << 25)])


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def edited(content, changes):
    """An archive with members replaced or added, by their names below its root."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as new,
    ):
        root, slash, _ = old.namelist()[-1].partition("/")
        members = {name: old.read(name) for name in old.namelist()}
        for name, change in changes.items():
            name = f"{root}/{name}" if slash else name
            members[name] = change(members[name]) if callable(change) else change
        for name, data in members.items():
            new.writestr(name, data)
    return buffer.getvalue()


def test_pickles_and_native_code_are_refused_before_they_run(ob, bundle, tmp_path):
    trap, honest = Touches(tmp_path / "ran"), exported(nn.Linear(2, 2), torch.ones(2, 2))
    custom = {
        "config": {
            "c": {
                "path_name": "opaque_obj_0",
                "is_param": False,
                "use_pickle": False,
                "tensor_meta": None,
            }
        }
    }
    pickled_weight = {
        "data/weights/weight_0": saved(trap),
        "data/weights/model_weights_config.json": lambda text: text.replace(
            b'pickle": false', b'pickle": true'
        ),
    }
    for content in (
        saved(trap),
        saved(trap, _use_new_zipfile_serialization=False),
        safetensors.torch.save({"w": torch.ones(1)}),
        edited(honest, pickled_weight),
        edited(honest, {"data/weights/model.pt": saved(trap)}),
        edited(honest, {"data/sample_inputs/model.pt": saved((trap,))}),
        edited(honest, {"data/sample_inputs/MODEL.pt": saved((trap,))}),
        edited(honest, {"data/aotinductor/model/model.so": b"\x7fELF"}),
        edited(
            honest,
            {
                "data/constants/opaque_obj_0": pickle.dumps(trap),
                "data/constants/model_constants_config.json": json.dumps(custom),
            },
        ),
        edited(bundle.read_bytes(), {"eval.pt2": edited(honest, pickled_weight)}),
    ):
        with fails("INVALID_MODEL", "'outboard export'"):
            ob.pytorch.load(content)
    with fails("INVALID_CHECKPOINT", "save_file"):
        ob.pytorch.load(edited(honest, {})).load_weights(saved(trap))
    assert not list(tmp_path.iterdir())


class Saves(nn.Module):
    def forward(self, x):
        torch.save(x, "leaked")
        return x


def test_a_script_that_writes_files_and_a_bundle_from_the_future(ob, bundle):
    with fails("INVALID_MODEL", "torch.save"):
        ob.pytorch.load(scripted(torch.jit.script, Saves()))
    with fails("INVALID_MODEL", "version 9"):
        ob.pytorch.load(
            edited(bundle.read_bytes(), {"outboard.json": lambda m: m.replace(b": 2", b": 9")})
        )


def test_a_failed_export_leaves_the_older_file(tmp_path):
    (path := tmp_path / "model").write_bytes(b"older")
    with fails("INVALID_MODEL", "torch.export fails"):
        outboard.pytorch.export(nn.Linear(2, 2), torch.ones(2, 5), path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"older"]
