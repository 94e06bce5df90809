"""A bundle holds each tensor once, and so does the model that is loaded from it."""

import gc
import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import outboard
from outboard.pytorch import SGD, bundle, layers
from outboard_workers.pytorch.model import formats
from tests.promises.test_stored import FOLDERS
from tests.pytorch.conftest import exported
from tests.pytorch.model.test_files import edited
from tests.support import fails

WIDTH = 512
TABLE_BYTES = 4 * WIDTH * WIDTH
X = torch.linspace(-1, 1, 2 * WIDTH).reshape(2, WIDTH)


class EveryKind(nn.Module):
    """Four tables of one size, of which one has two names, and a constant for each mode."""

    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.tied.weight = self.first.weight
        self.register_buffer("kept", torch.eye(WIDTH))
        self.register_buffer("unsaved", torch.eye(WIDTH).flip(0), persistent=False)
        self.attribute = torch.eye(WIDTH).roll(1, 0)
        self.register_buffer("nothing", torch.full((2,), torch.nan))

    def forward(self, x):
        x = self.tied(self.first(x)) @ self.kept @ self.unsaved @ self.attribute
        return x * torch.tensor([2.0] if self.training else [3.0])


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundles") / "net.bundle"
    outboard.pytorch.export(module := EveryKind(), X, path)
    return module, path


def test_each_table_is_written_once_and_each_mode_keeps_its_own(ob, every_kind, tmp_path):
    module, path = every_kind
    ob.pytorch.load(path).save(again := tmp_path / "again.bundle")
    for each in (path, again):
        assert each.stat().st_size // TABLE_BYTES == 4
        model = ob.pytorch.load(each)
        for training in (True, False):
            model.train() if training else model.eval()
            wanted = module.train(training)(X).detach()
            np.testing.assert_allclose(model.run(X)["output"], wanted, atol=1e-5)


def test_saving_leaves_the_model_whole_and_a_step_reaches_both_modes(ob, tmp_path):
    one_program = ob.pytorch.load(exported(nn.Linear(WIDTH, WIDTH), X))
    built = ob.pytorch.build(WIDTH, [layers.Linear(out_features=WIDTH)])
    for model in (one_program, built):
        for _ in range(2):
            model.save(path := tmp_path / "net.bundle")
        assert path.stat().st_size // TABLE_BYTES == 1
        before, twins = model.run(X)["output"], (model, ob.pytorch.load(path))
        for each in twins:
            ob.pytorch.optimizer(each, SGD(lr=1)).train_step(X, X, loss="mse")
        first, second = (each.run(X)["output"] for each in twins)
        np.testing.assert_array_equal(first, second)
        assert (first != before).any()


@pytest.mark.large
def test_a_loaded_bundle_of_any_version_holds_its_weights_once(every_kind):
    def tensors():
        gc.collect()
        return {id(t): t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)}

    # The stored bundles have one tensor of 96 bytes.
    stored = [(folder / "model.bundle", 96, 1) for folder in FOLDERS]
    for path, size, count in [(every_kind[1], TABLE_BYTES, 4), *stored]:
        before = tensors()
        graphs = formats.load(path, torch.device("cpu"), False, "", lambda _: None)
        held = (t.untyped_storage() for key, t in tensors().items() if key not in before)
        assert len({each.data_ptr() for each in held if each.nbytes() == size}) == count
        del graphs


def test_a_tensor_that_neither_file_holds_is_named(ob, every_kind):
    manifest = json.loads(zipfile.ZipFile(every_kind[1]).read(bundle.MANIFEST))
    manifest["shared"].append("absent")
    damaged = edited(every_kind[1].read_bytes(), {bundle.MANIFEST: json.dumps(manifest).encode()})
    with fails("INVALID_MODEL", "lacks 'absent'"):
        ob.pytorch.load(damaged)
