"""Every route keeps the order and the names of a model's inputs and outputs."""

import json

import keras
import numpy as np
import onnx.parser
import pytest
import tensorflow as tf

from tests.caffe.nets import inputs, layer
from tests.support import cli

INPUTS, OUTPUTS = ["query", "key"], ["minus", "added"]
VALUES = [np.float32([[10]]), np.float32([[1]])]


def from_onnx(ob, folder):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    graph = """g (float[N, 1] query, float[N, 1] key) => (float[N, 1] minus, float[N, 1] added)
        { added = Add(query, key) minus = Sub(query, key) }"""
    onnx.save(onnx.parser.parse_model(header + graph), folder / "model.onnx")
    return folder / "model.onnx"


def from_keras(ob, folder):
    given = [keras.Input((1,), name=name) for name in INPUTS]
    results = [keras.layers.Subtract(name="minus")(given), keras.layers.Add(name="added")(given)]
    keras.Model(given, results).save(folder / "model.keras")
    return folder / "model.keras"


def from_frozen_graph(ob, folder):
    with tf.Graph().as_default() as graph:
        given = [tf.compat.v1.placeholder(tf.float32, [None, 1], name) for name in INPUTS]
        tf.subtract(*given, "minus"), tf.add(*given, "added")
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return folder / "model.pb"


def from_caffe(ob, folder):
    text = inputs(query=(1, 1), key=(1, 1)) + layer("Eltwise", "", "query key>added")
    text += layer("Eltwise", "coeff: [1, -1]", "query key>minus")
    ob.caffe.load(text.encode()).to_onnx(folder / "model.onnx", outputs=OUTPUTS)
    return folder / "model.onnx"


def assert_in_order(model, described=None):
    described = described or model
    assert [spec.name for spec in described.inputs] == INPUTS
    assert [spec.name for spec in described.outputs] == OUTPUTS
    results = model.run(dict(zip(INPUTS, VALUES, strict=True)))
    assert [(name, a.item()) for name, a in results.items()] == [("minus", 9), ("added", 11)]


@pytest.mark.parametrize("source", [from_onnx, from_keras, from_frozen_graph, from_caffe])
def test_each_route(ob, tmp_path, source):
    model = ob.tensorflow.load(source(ob, tmp_path))
    for name in ("saved", "again.zip"):
        assert_in_order(model, model.signatures["serving_default"])
        model.save(tmp_path / name)
        model = ob.tensorflow.load(tmp_path / name)
    model.to_tflite(tmp_path / "model.tflite")
    lite = ob.tflite.load(tmp_path / "model.tflite")
    lite.split(segments=2).save(tmp_path / "pieces.zip")
    for each in (lite, ob.tflite.load_pieces(tmp_path / "pieces.zip")):
        assert_in_order(each)
    assert_in_order(lite, lite.signatures["serving_default"])
    for each in (model, lite) if source is from_onnx else ():
        assert_in_order(published := each.publish("ordered"), published.info())
    own = tf.saved_model.load(str(tmp_path / "saved"))
    assert own.signatures["serving_default"](query=VALUES[0], key=VALUES[1])["minus"] == 9


def test_unnamed_inputs_on_the_command_line(ob, cli_workers, tmp_path):
    cli("convert", from_onnx(ob, tmp_path), tmp_path / "saved")
    printed = cli("run", tmp_path / "saved", "[[10]]", "[[1]]", "--json").stdout
    assert json.loads(printed)["outputs"] == {"minus": [[9]], "added": [[11]]}


def test_outputs_that_are_inputs_and_an_input_that_is_not_read(ob, tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (string z, float[1] unused, float[1] a) => (float[1] a, string y, string x)
        { y = Identity(z) x = Identity(z) }"""
    ob.tensorflow.load(onnx.parser.parse_model(text).SerializeToString()).save(tmp_path / "saved")
    sample = {"z": b"word\0", "unused": [0], "a": [2]}
    ob.tensorflow.load(tmp_path / "saved").to_tflite(tmp_path / "m.tflite", samples=[sample])
    lite = ob.tflite.load(tmp_path / "m.tflite")
    assert [spec.name for spec in lite.inputs] == list(sample)
    results = [(name, array.item()) for name, array in lite.run(sample).items()]
    assert results == [("a", 2), ("y", b"word\0"), ("x", b"word\0")]
