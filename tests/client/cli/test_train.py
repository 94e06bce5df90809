"""``outboard train``, and the arrays that every command reads."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from outboard.cli import train as command
from outboard.pytorch import layers
from outboard_examples import make_caffe_net
from tests.pytorch.conftest import exported
from tests.support import cli

X = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
EXTRAS = {
    "ids": np.arange(30),
    "files": np.array([Path("a")], object),
    "saved_on": np.array("2024-01-01", "M8[D]"),
}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(cli_workers, ob, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ob.pytorch.seed(0)
    ob.pytorch.build(4, [layers.Linear(out_features=3)]).save("net.bundle")
    np.savez("data.npz", x=X, y=Y)


def train(flags, data="data.npz", **options):
    return cli("train", "net.bundle", data, *flags.split(), **options)


def test_a_file_as_people_save_it_trains_as_the_clean_one(ob):
    rows = np.asfortranarray(X.astype(">f8"))
    np.savez_compressed("messy.npz", rows=rows, labels=np.eye(3)[Y], **EXTRAS)
    clean = train("--seed 0 --lr 0.1 --no-verify --json -o clean.safetensors")
    assert json.loads(clean.stdout)["loss"] == "cross_entropy"
    messy = train("--seed 0 --lr 0.1 -o net.bundle", "messy.npz")
    assert "The loss is cross_entropy, against 'labels'" in messy.stdout
    assert all(name in messy.stderr for name in EXTRAS)
    tuned = ob.pytorch.load("net.bundle").state_dict()
    np.testing.assert_equal(tuned, safetensors.numpy.load_file("clean.safetensors"))


def test_a_large_array_in_another_order_is_sent_in_blocks(ob, monkeypatch):
    monkeypatch.setattr(command, "_BLOCK_BYTES", 250)
    for array in (np.asfortranarray(X), X.astype(">f8")):
        np.testing.assert_array_equal(command._resident(ob.pytorch, array).numpy(), X)


def test_resuming_takes_the_flags_that_are_given_and_keeps_the_rest():
    def rate(flags):
        report = json.loads(train(f"--optimizer sgd --checkpoint run --json {flags}").stdout)
        return [(each["epoch"], each["lr"]) for each in report["epochs"]]

    assert rate("--lr 0.5") == [(1, 0.5)]
    assert rate("--epochs 2 --lr 0.25") == [(2, 0.25)]
    assert rate("--epochs 3") == [(3, 0.25)]
    assert "another kind of optimizer, sgd" in train("--checkpoint run", status=1).stderr


def test_a_model_that_cannot_take_the_last_row_is_still_evaluated_and_saved():
    Path("net.bundle").write_bytes(exported(nn.Linear(4, 3), torch.zeros(29, 4), dynamic=False))
    assert "skipped its last batch" in train("--batch-size 29 -o out.safetensors").stderr
    assert Path("out.safetensors").exists()


def test_a_bad_row_replaces_no_file():
    train("--checkpoint run -o out.safetensors")
    files = {path: path.read_bytes() for path in map(Path, ("run", "out.safetensors"))}
    np.savez("data.npz", x=np.where(np.arange(30)[:, None] == 7, np.inf, X), y=Y)
    assert "row 7" in train("--checkpoint run -o out.safetensors --epochs 2", status=1).stderr
    assert files == {path: path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("-o out.bin", 2, "names no format"),
        ("-o data.npz", 1, "is an input"),
        ("-o run", 2, "a file of its own"),
        ("-o out.pt", 1, "name of a .pt file"),
        ("--checkpoint run.npz -o run", 1, "name of a .npz file"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_training(flags, status, cause):
    assert cause in train(f"--checkpoint run {flags}", status=status).stderr
    assert not Path("run").exists()


def test_outputs_are_saved_all_or_none_and_a_failure_keeps_the_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = Path("net.bundle").read_bytes()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")  # It looks writable, and cannot be opened.
    failed = train("-o net.bundle -o socket", status=1)
    (rescued,) = tmp_path.glob("*/weights.safetensors")
    assert str(rescued) in failed.stderr
    assert Path("net.bundle").read_bytes() == before


@pytest.mark.parametrize("worker", ["pytorch", "tensorflow", "tflite", "caffe"])
def test_run_and_convert_take_such_files_on_every_worker(ob, tmp_path, worker):
    make_caffe_net.main(tmp_path)
    x = np.random.default_rng(0).uniform(-1, 1, (2, 3, 32, 32)).astype(np.float32)
    np.savez("messy.npz", pictures=np.asfortranarray(x.astype(">f8")), y=Y[:2], **EXTRAS)
    model = ("deploy.prototxt", "--weights", "weights.caffemodel")
    expected = ob.caffe.load(model[0], model[2]).run(x)
    if name := {"pytorch": "net.onnx", "tensorflow": "saved/", "tflite": "net.tflite"}.get(worker):
        cli("convert", model[0], name, *model[1:], "--samples", "messy.npz")
        model = (name,)
    done = cli("run", *model, "messy.npz", "--json")
    assert "so it uses one of" in done.stderr
    (got,), (wanted,) = json.loads(done.stdout)["outputs"].values(), expected.values()
    np.testing.assert_allclose(got, wanted, atol=1e-5)
