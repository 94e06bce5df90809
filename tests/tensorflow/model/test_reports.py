"""The placement report and conversion to TFLite."""

import json
from collections import Counter

import keras
import numpy as np
import onnx.parser
import pytest
import tensorflow as tf

from outboard import ConversionWarning
from tests.support import cli, fails

X = np.ones((5, 3), np.float32)


class Split(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(tf.ones([3, 2]), name="weights")
        self.calls = tf.Variable(0.0, name="calls")
        words = tf.lookup.KeyValueTensorInitializer(["a"], [1])
        self.table = tf.lookup.StaticHashTable(words, 0)

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def call(self, x):
        self.calls.assign_add(1)
        product = tf.matmul(x, self.weights, name="product")
        with tf.device("/job:worker/device:CPU:2"):
            return {"y": tf.tanh(product)}

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def linear(self, x):
        return {"y": x @ self.weights}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def shout(self, text):
        return {"text": tf.strings.upper(text)}

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def fifth(self, x):
        return {"y": x[4]}


@pytest.fixture(scope="module")
def split(save):
    return save(Split(), "call", "linear", "shout", "fifth")


def test_the_report_has_each_ops_device_and_the_copies(worker, split):
    model = worker.load(split, device="CPU:1")
    report = model.placement(X)
    devices = {op.op: op.device for op in report.ops}
    assert (devices["MatMul"], devices["Tanh"]) == ("/device:CPU:1", "/device:CPU:2")
    assert all(op.seconds > 0 for op in report.ops)
    crossings = {(c.source[-5:], c.destination[-5:], c.bytes) for c in report.copies}
    assert {("CPU:0", "CPU:1", 60), ("CPU:1", "CPU:2", 40)} <= crossings
    assert model.read_variables("calls")["calls"] == 0
    np.testing.assert_allclose(model.run(X)["y"], np.tanh(np.full((5, 2), 3)), rtol=1e-6)


class Fusable(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None, 4, 4, 2])])
    def call(self, x):
        kernel, bias = tf.constant(np.ones((3, 3, 2, 2), "f")), tf.constant([1.0, 2.0])
        x = tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), kernel, 1, "VALID")
        x = tf.reduce_sum(tf.nn.relu(tf.nn.bias_add(x, bias)), [1, 2])
        return {"y": tf.nn.elu(tf.nn.bias_add(x @ kernel[0, 0], bias))}


@pytest.mark.parametrize("onednn", ["0", "1"])
@pytest.mark.large
def test_the_report_has_the_ops_that_were_written_on_any_processor(serve, save, onednn):
    with serve("tensorflow", env={"TF_ENABLE_ONEDNN_OPTS": onednn}).connect() as ob:
        report = ob.tensorflow.load(save(Fusable(), "call")).placement()
    ops = [op.op for op in report.ops if op.op not in ("Const", "Identity", "StridedSlice")]
    assert ops == ["Pad", "Conv2D", "BiasAdd", "Relu", "Sum", "MatMul", "BiasAdd", "Elu"]


def test_a_loops_runs_are_counted_on_made_up_inputs(ob, tf1):
    report = ob.tensorflow.load(tf1.saved).placement()
    assert Counter(op.runs for op in report.ops if op.op == "Mul") == {3: 1}
    assert report.copies == ()


def test_each_quantization_reports_the_error_that_tflite_shows(ob, convnet, tmp_path):
    model, path, results = ob.tensorflow.load(convnet.saved), tmp_path / "net.tflite", {}
    kinds = {None: "float32", "float16": "float16", "dynamic": "int8", "int8": "int8"}
    for quantize, stored_as in kinds.items():
        anything = {"tolerance": float("inf")} if quantize else {}  # So no layer stays wide.
        result = model.to_tflite(
            path, quantize=quantize, samples=np.split(convnet.x, 4), **anything
        )
        lite = ob.tflite.load(path)
        difference = np.abs(next(iter(lite.run(convnet.x).values())) - convnet.y)
        difference = difference[12:] if stored_as == "int8" else difference  # Those held out.
        error = results[quantize] = result.verification.outputs["output_0"]
        assert result.size == path.stat().st_size
        assert error.max_absolute == pytest.approx(difference.max(), rel=0.5, abs=1e-5)
        assert error.mean_absolute == pytest.approx(difference.mean(), rel=0.2, abs=1e-5)
        details = tf.lite.Interpreter(str(path)).get_tensor_details()
        weights = [
            np.dtype(each["dtype"]).name for each in details if each["shape"].prod() == 14400
        ]
        assert stored_as in weights
        assert ("QUANTIZE" in lite.subgraphs[0].ops) == (quantize == "int8")
    assert (
        results[None].relative < 1e-5 < results["float16"].relative < results["int8"].relative < 0.1
    )


def test_conversion_takes_the_variables_as_they_are_now(worker, split, tf1, ob, tmp_path):
    model = worker.load(split)
    model.assign_variables({"weights": np.full((3, 2), 2, np.float32)})
    model.to_tflite(tmp_path / "out.tflite", signature="linear")
    assert ob.tflite.load(tmp_path / "out.tflite").run(X, signature="linear")["y"].max() == 6
    for source in (tf1.saved, tf1.frozen):
        result = worker.load(source).to_tflite(tmp_path / "out.tflite", samples=[tf1.x])
        assert result.verification.outputs["y"].relative < 1e-5


def test_a_vocabulary_goes_into_the_converted_model(ob, tf1, tmp_path):
    model = ob.tensorflow.load(tf1.saved)
    result = model.to_tflite(tmp_path / "out.tflite", signature="lookup", samples=[["two", "ten"]])
    assert result.verification.outputs["ids"].max_absolute == 0


def test_what_cannot_be_converted_or_measured_is_said(worker, split, tmp_path):
    model, path = worker.load(split), tmp_path / "out.tflite"
    with fails("UNSUPPORTED", "cannot express StringUpper"):
        model.to_tflite(path, signature="shout")
    with fails("INVALID_ARGUMENT", "needs samples"):
        model.to_tflite(path, quantize="int8")
    with fails("INVALID_ARGUMENT", "must have shape"):
        model.to_tflite(path, input_shapes={"x": (1, 4)})
    assert not path.exists()
    with fails("INVALID_ARGUMENT", "end the name in .tflite"):
        model.to_tflite(tmp_path / "out.pb")
    with fails("INVALID_ARGUMENT", "end the name in .zip"):
        model.save(tmp_path / "out.keras")
    with pytest.warns(ConversionWarning, match="not verified.*out of bounds"):
        assert model.to_tflite(path, signature="fifth").verification.not_verified
    with fails("EXECUTION_FAILED", "the tolerance cannot be checked"):
        model.to_tflite(path, signature="fifth", tolerance=0.1)


def test_a_quantized_file_is_broken_only_if_asked(cli_workers, tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[1, 2] x) => (float[1, 1] y)
        <float[2, 1] w = {0, 1}> { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    int8 = ("--quantize", "int8", "--samples", "[[1000, 0.1], [-1000, 0.2]]")
    convert = ("convert", tmp_path / "m.onnx", tmp_path / "m.tflite", *int8)
    assert "Sensitive layer" in cli(*convert).stdout
    assert "warning: output 'y' has a cosine" in cli(*convert, "--tolerance", "inf").stderr


def test_a_recurrent_layer_converts_with_a_fixed_batch_size(ob, tmp_path):
    recurrent = keras.Sequential([keras.Input((4, 3), name="steps"), keras.layers.GRU(2)])
    recurrent.save(tmp_path / "gru.keras")
    model, path = ob.tensorflow.load(tmp_path / "gru.keras"), tmp_path / "gru.tflite"
    with fails("UNSUPPORTED", "give input_shapes"):
        model.to_tflite(path)
    (error,) = model.to_tflite(
        path, input_shapes={"steps": (2, 4, 3)}
    ).verification.outputs.values()
    assert error.relative < 1e-5


@pytest.mark.usefixtures("cli_workers")
@pytest.mark.large
def test_the_commands(convnet, split, tmp_path):
    traced = cli("tensorflow", "placement", split, "[[1, 2, 3]]", "--cpus", 3, "--json")
    assert {"op": "Tanh", "device": "/device:CPU:2"}.items() <= next(
        op for op in json.loads(traced.stdout)["ops"] if op["op"] == "Tanh"
    ).items()
    assert "Nothing was copied" in cli("tensorflow", "placement", split, "--clear-devices").stdout

    np.save(tmp_path / "images.npy", convnet.x)
    convert = ["tensorflow", "to-tflite", convnet.keras, tmp_path / "net.tflite"]
    int8 = ["--quantize", "int8", "--samples", tmp_path / "images.npy", "--tolerance"]
    assert "tolerance 1e-06 cannot be met" in cli(*convert, *int8, 1e-6, status=1).stderr
    assert not (tmp_path / "net.tflite").exists()
    assert "Error on 3 held-out samples" in cli(*convert, *int8, 0.1).stdout
    assert (tmp_path / "net.tflite").read_bytes()[4:8] == b"TFL3"
