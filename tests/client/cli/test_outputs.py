"""An output is what its name says, and no command replaces an input by something else."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from outboard import cli as commands
from outboard_examples import make_caffe_net
from tests.hostile.packing import packed
from tests.hostile.samples import chain_of_nodes
from tests.support import cli, fails

NET = "deploy.prototxt --weights weights.caffemodel"


@pytest.fixture(autouse=True)
def _in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_caffe_net.main(tmp_path)
    shutil.copy("deploy.prototxt", "net")
    for name in ("m.tflite", "model", "piece_0.tflite"):
        Path(name).write_bytes(packed(chain_of_nodes(2)))
    np.savez("x.npz", np.float32([1]))
    Path("site").mkdir()
    Path("site/manifest.json").write_text("{}")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"caffe onnx {NET} -o out.tflite", "end the name in .onnx"),
        (f"caffe draw {NET} -o out.png", "end the name in .svg"),
        ("caffe draw net -o net", "is an input"),
        (f"caffe deploy {NET} -o weights.caffemodel", "end the name in .prototxt"),
        (f"caffe fold {NET} -o a.prototxt --output-weights a.h5", "end the name in .caffemodel"),
        ("caffe fold net -o a.prototxt --output-weights net", "is an input"),
        ("caffe rewrite net --format binary -o net", "is an input"),
        ("tensorflow to-tflite model out.pb", "end the name in .tflite"),
        ("tflite partition m.tflite --html m.tflite", "end the name in .html"),
        ("tflite partition model --html model", "is an input"),
        ("tflite split m.tflite out.tflite", "end the name in .zip"),
        ("tflite split piece_0.tflite .", "is an input"),
        ("tflite split m.tflite site", "is not that of pieces"),
        ("run m.tflite x.npz -o m.tflite", "end the name in .npz"),
        ("run model x.npz -o model", "is an input"),
        ("run m.tflite input=x.npz -o x.npz", "is an input"),
        (f"convert {NET} site", "site exists"),
    ],
)
def test_a_command_refuses_before_it_needs_a_worker(monkeypatch, command, cause):
    monkeypatch.setenv("OUTBOARD_PYTHON", "no-such-python")
    before = contents()
    with fails("INVALID_ARGUMENT", cause):
        commands.outboard.main(command.split(), standalone_mode=False)
    assert contents() == before


def test_a_method_writes_what_the_name_says(ob):
    net, message = ob.caffe.load("deploy.prototxt"), ob.caffe.open("deploy.prototxt")
    net.save("net.json"), message.save("message.JSON"), message.save("net.caffemodel")
    for name in ("net.json", "message.JSON"):
        assert json.loads(Path(name).read_text())["name"] == net.name
    assert Path("net.caffemodel").read_bytes() == message.serialize("binary")
    before, lite = contents(), ob.tflite.load("m.tflite")
    for save in (
        lambda: net.save("weights.caffemodel"),
        lambda: net.save("a.prototxt", "b.prototxt"),
        lambda: net.to_onnx("deploy.prototxt"),
        lambda: net.draw("a.pdf"),
        lambda: message.save("a.prototxt", "binary"),
        lambda: message.save("a.solverstate"),
        lambda: lite.partition([0]).save_html("a.svg"),
        lambda: lite.split(segments=2).save("a.tar"),
    ):
        with fails("INVALID_ARGUMENT", "cannot write"):
            save()
    assert contents() == before


def test_several_outputs_do_not_go_into_one_array(cli_workers):
    np.save("image.npy", np.zeros((1, 3, 32, 32), "f"))
    blobs = ("--blob", "prob", "--blob", "scores")
    done = cli("run", *NET.split(), "image.npy", *blobs, "-o", "out.npy", status=1)
    assert ("there are 2 outputs" in done.stderr, Path("out.npy").exists()) == (True, False)
