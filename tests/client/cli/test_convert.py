"""``outboard convert``, with each result run by its own framework and held to the source's."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import outboard
from outboard_examples import make_caffe_net
from tests.support import cli, shared

X = np.random.default_rng(0).uniform(-1, 1, (4, 3, 32, 32)).astype(np.float32)
CAFFE = ("deploy.prototxt", "--weights", "weights.caffemodel")


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_net(cli_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_caffe_net.main(tmp_path)
    np.save("x.npy", X)


def convert(*arguments):
    steps = json.loads(cli("convert", *arguments, "--json").stdout)["steps"]
    assert not any(each["not_verified"] for each in steps)
    return {each["step"]: each for each in steps}


def run_tflite(path, x):
    (output,) = (runner := Interpreter(str(path)).get_signature_runner()).get_output_details()
    return runner(**dict.fromkeys(runner.get_input_details(), x))[output]


def test_a_published_net_in_tflite_gives_real_caffes_answer():
    net = shared("caffe/nets/mtcnn_onet")
    steps = convert(net / "net.prototxt", "out.tflite", "--weights", net / "weights.caffemodel")
    assert list(steps) == ["Caffe to ONNX", "ONNX to SavedModel", "SavedModel to float TFLite"]
    got = Interpreter("out.tflite").get_signature_runner()(**np.load(net / "inputs.npz"))
    wanted = np.load(net / "outputs.npz")
    assert len(got) == 3
    for name, array in got.items():
        assert np.abs(array - wanted[name]).max() <= 1e-4 * np.abs(wanted[name]).max()


@pytest.mark.large
def test_a_module_goes_to_onnx_and_on_to_a_channels_last_file():
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.Flatten()
    module = torch.nn.Sequential(*layers, torch.nn.Linear(3600, 3)).eval()
    outboard.pytorch.export(module, X, "net.bundle")
    wanted = module(torch.from_numpy(X)).detach().numpy()

    assert (
        convert("net.bundle", "net.onnx", "--samples", "x.npy")["PyTorch to ONNX"]["samples"] == 4
    )
    (got,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": X})
    assert got == pytest.approx(wanted, abs=1e-4)

    # As PyTorch's own exporter saves one.
    options = {"save_as_external_data": True, "location": "split.onnx.data"}
    onnx.save(onnx.load("net.onnx"), "split.onnx", **options)
    fixed = ("--input-shape", "input=4,3,32,32")
    convert("split.onnx", "net.tflite", "--channels-last", "--samples", "x.npy", *fixed)
    assert run_tflite("net.tflite", X.transpose(0, 2, 3, 1)) == pytest.approx(wanted, abs=1e-4)


def test_a_saved_model_on_the_way_and_an_inner_blob(ob):
    convert(CAFFE[0], "saved", *CAFFE[1:], "--blob", "pool1", "--fold")
    convert("saved", "out.tflite", "--input-shape", "data=4,3,32,32")
    wanted = ob.caffe.load("deploy.prototxt", "weights.caffemodel").run(X, ["pool1"])["pool1"]
    assert run_tflite("out.tflite", X) == pytest.approx(wanted, abs=1e-4)


def test_trained_weights_go_back_into_caffes_files(ob):
    convert(CAFFE[0], "net.onnx", *CAFFE[1:])
    model = ob.pytorch.load("net.onnx", logits=True, classes=3)
    optimizer = ob.pytorch.optimizer(model, outboard.pytorch.SGD(lr=1e-3))
    optimizer.train_step(X, [0, 1, 2, 0], loss="cross_entropy")
    model.save_weights("trained.safetensors")
    convert(CAFFE[0], "new.caffemodel", *CAFFE[1:], "--trained", "trained.safetensors")
    got = ob.caffe.load("new.prototxt", "new.caffemodel").run(X, ["scores"])["scores"]
    assert got == pytest.approx(model.run(X)["scores"], abs=1e-4)


def test_past_the_tolerance_the_layer_is_named_and_an_older_file_stays():
    Path("out.tflite").write_text("older")
    before = set(Path().iterdir())
    strict = ("--quantize", "int8", "--samples", "x.npy", "--tolerance", "1e-6", "--blob", "scores")
    refusal = cli("convert", CAFFE[0], "out.tflite", *CAFFE[1:], *strict, status=1).stderr
    assert re.search(r"most sensitive layer is '(conv\d|scores)'", refusal)
    assert "(CONVERSION_DIVERGED)" in refusal
    assert (Path("out.tflite").read_text(), set(Path().iterdir())) == ("older", before)


def test_every_op_with_no_translation_is_named():
    text = "g (float[2, 2] x) => (float[] y) { a = Multinomial(x) b = Relu(a) y = ours.Magic(b) }"
    header = '<ir_version: 8, opset_import: ["" : 17, "ours" : 1]>'
    onnx.save(onnx.parser.parse_model(header + text), "odd.onnx")
    refusal = cli("convert", "odd.onnx", "out.tflite", status=1).stderr
    assert "Multinomial (in 'a'); ours.Magic (in 'y')" in refusal
    assert not Path("out.tflite").exists()


def test_trained_weights_under_the_wrong_flag_are_refused(ob):
    ob.caffe.load("deploy.prototxt", "weights.caffemodel").to_onnx("net.onnx")
    assert "--trained" in cli("convert", "net.onnx", "out.onnx", *CAFFE[1:], status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("out.pt2",), 2, "cannot write .pt2 files"),
        (("out.onnx", "--quantize", "float16"), 2, "--quantize has no use"),
        (("out.tflite", "--quantize", "int8"), 2, "needs --samples"),
        (("deploy.caffemodel",), 1, "deploy.prototxt is an input"),
        (("nowhere/out.onnx",), 1, "there is no folder nowhere"),
        (("out.onnx",), 1, "the net has no weights"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(arguments, status, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in cli("convert", "deploy.prototxt", *arguments, status=status).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
