"""What users stored with any release opens whole. ``stored/`` has a folder for each set."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from outboard.pytorch import bundle
from outboard_workers.pytorch.training import checkpoint
from outboard_workers.tflite.pieces import pieces
from tests.promises.storing import X, optimizer_of, train

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/expected.npz"))
each_set = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def expected(folder, name):
    with np.load(folder / "expected.npz") as arrays:
        return pytest.approx(arrays[name], abs=1e-5)


@each_set
def test_a_bundle_runs(ob, folder):
    model = ob.pytorch.load(folder / "model.bundle")
    assert set(model.modes) == {"train", "eval"}
    assert list(model.run(X).values()) == [expected(folder, "bundle")]


@pytest.mark.parametrize("folder", [f for f in FOLDERS if f.name != "0.1.0"], ids=lambda f: f.name)
def test_a_bundle_of_another_format_runs(ob, folder):
    np.testing.assert_array_equal(ob.pytorch.load(folder / "onnx.bundle").run(X)["y"], 2 * X)


@each_set
def test_a_checkpoint_goes_on_as_it_would_have(ob, folder):
    model = ob.pytorch.load(folder / "model.bundle")
    optimizer = optimizer_of(ob, model)
    optimizer.load_checkpoint(folder / "checkpoint.safetensors")
    train(optimizer, 3)
    weights = model.state_dict()
    assert len(weights) == 8
    for name, array in weights.items():
        assert array == expected(folder, f"resumed/{name}"), name


@each_set
def test_pieces_run(ob, folder):
    outputs = ob.tflite.load_pieces(folder / "pieces").run(X)
    assert list(outputs.values()) == [expected(folder, "pieces")]


def test_each_version_that_is_written_today_has_a_stored_file():
    def versions(folder):
        with (
            zipfile.ZipFile(folder / "model.bundle") as archive,
            safe_open(folder / "checkpoint.safetensors", "numpy") as tensors,
        ):
            return (
                json.loads(archive.read(bundle.MANIFEST))["version"],
                int(tensors.metadata()["outboard.checkpoint"]),
                json.loads((folder / "pieces/manifest.json").read_text())["version"],
            )

    assert (bundle.VERSION, checkpoint.VERSION, pieces.VERSION) in map(versions, FOLDERS)
