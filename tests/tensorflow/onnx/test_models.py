"""Whole ONNX models: their names, layouts, partitions and verification."""

import warnings

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch
from torch import nn

from tests.support import fails
from tests.tensorflow.onnx.caffe_nets import assert_one_partition, large_but
from tests.tensorflow.onnx.graphs import (
    assert_same,
    assert_translated,
    inner_transposes,
    numbers,
    onnxruntime_results,
    op,
    write,
)

INPUT, IMAGES = "conv1/7x7", numbers(2, 3, 8, 6)
FREE = {INPUT: ("n", 3, "h", "w")}
PHONE_NETS = ("squeezenet_v1_0", "squeezenet_v1_1", "mobilenet_v1", "mobilenet_v2", "resnet50")


@pytest.fixture
def net(tmp_path):
    first = op("Conv", INPUT, numbers(4, 3, 3, 3), name="/first:0")
    scaled = op("Relu", op("Add", op("Mul", first, numbers(4, 1, 1)), numbers(4, 1, 1)))
    features = op("Conv", scaled, numbers(5, 4, 3, 3), numbers(5), name="z features")
    logits = op("Flatten", op("GlobalAveragePool", features), name="fc8-flickr")
    outputs = [features, logits, op("Identity", logits, name="again")]
    return write(tmp_path / "net.onnx", outputs, FREE)


def test_names_order_and_free_sizes_are_onnxs_on_every_side(ob, net, tmp_path):
    lite = assert_translated(ob, net, {INPUT: IMAGES}, {INPUT: numbers(1, 3, 5, 9)})
    assert [spec.name for spec in lite.subgraphs[0].inputs] == [INPUT]
    assert not {"MUL", "ADD", "SHAPE"} & set(lite.subgraphs[0].ops)
    with warnings.catch_warnings(action="ignore"):
        (stored,) = tf.lite.Interpreter(str(net.with_suffix(".tflite"))).get_input_details()
    assert stored["shape"].tolist() == [1, 3, 224, 224]

    model, wanted = ob.tensorflow.load(net), onnxruntime_results(net, {INPUT: IMAGES})
    assert (model.format, model.verification.samples) == ("ONNX", 0)
    assert list(model.verification.outputs) == list(wanted)
    assert any("Conv" in each.op for each in model.placement(IMAGES).ops)
    model.save(tmp_path / "saved")
    plain = tf.saved_model.load(str(tmp_path / "saved"))
    outputs = plain.signatures["serving_default"](**{INPUT: tf.constant(IMAGES)})
    assert_same({name: outputs[name].numpy() for name in wanted}, wanted, "tf.saved_model.load")
    assert len(plain.variables) == len(model.variables) == 4

    model.assign_variables({model.variables[-1].name: np.zeros(5, np.float32)})
    assert not np.allclose(model.run(IMAGES)["again"], wanted["again"])


def test_it_is_published_under_onnxs_names(ob, net):
    outputs = ob.tensorflow.load(net).publish("from-onnx").run({INPUT: IMAGES})
    ob.tensorflow.published("from-onnx").unload()
    wanted = onnxruntime_results(net, {INPUT: IMAGES})
    assert_same(outputs, wanted, "the published model")


def test_channels_last_and_fixed_sizes_leave_no_transpose(ob, net, tmp_path):
    images = IMAGES.transpose(0, 2, 3, 1)
    options = {"input_shapes": {INPUT: images.shape}, "outputs": "z features", "samples": images}
    model = ob.tensorflow.load(net, channels_last=True, **options)
    assert model.verification.samples == 1
    model.to_tflite(tmp_path / "net.tflite")
    lite = ob.tflite.load(tmp_path / "net.tflite")
    assert list(lite.subgraphs[0].ops) == ["CONV_2D", "CONV_2D"]
    wanted = onnxruntime_results(net, {INPUT: IMAGES})["z features"].transpose(0, 2, 3, 1)
    assert_same(lite.run(images), {"z features": wanted}, "TFLite")


class Block(nn.Module):
    """Bits of MobileNet v3, ConvNeXt and U-Net, with sizes taken from shapes as people write it."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.pool = nn.Sequential(nn.ReLU6(), nn.MaxPool2d(3, 2, 1, ceil_mode=True))
        self.spatial = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.excite = nn.Sequential(nn.Linear(8, 8), nn.Hardsigmoid())
        self.last = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, 4, 3, 2), nn.PReLU(4))
        self.head = nn.Linear(64, 5)

    def forward(self, x):
        batch = x.size(0)
        x = self.pool(self.stem(x))
        x = x + self.mlp(self.spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = x * self.excite(x.mean((2, 3))).view(batch, 8, 1, 1)
        return self.head(self.last(x).reshape(batch, -1))


@pytest.mark.parametrize("opset", [9, 17, pytest.param(None, marks=pytest.mark.large)])
def test_what_pytorchs_exporters_write(ob, opset, tmp_path):
    path, example = tmp_path / "block.onnx", (torch.zeros(2, 3, 16, 16),)
    options = {"dynamic_shapes": ({0: "n"},)}
    if opset:
        options = {"dynamo": False, "opset_version": opset, "dynamic_axes": {"x": {0: "n"}}}
    with warnings.catch_warnings(action="ignore"):
        block = Block().eval()
        block.pool[1].ceil_mode = opset != 9
        block.head = nn.Linear(36 if opset == 9 else 64, 5)
        torch.onnx.export(block, example, path, input_names=["x"], **options)
    lite = assert_translated(ob, path, {"x": numbers(3, 3, 16, 16)})
    assert {"GELU", "PRELU"} <= set(lite.subgraphs[0].ops)
    assert not inner_transposes(path.with_suffix(".tflite"))


@pytest.mark.parametrize("name", large_but(PHONE_NETS, "squeezenet_v1_1"))
def test_xnnpack_takes_all_in_float_and_in_int8(ob, name, tmp_path):
    assert_one_partition(ob, name, tmp_path)


def test_all_that_has_no_translation_is_named_at_once(ob, tmp_path):
    sums = op("CumSum", INPUT, op("ArgMax", op("Flatten", INPUT, axis=0), axis=1))
    odd = op("RandomNormalLike", op("DepthToSpace", sums, blocksize=1, mode="RCD"), name="odd")
    path = write(tmp_path / "net.onnx", [op("Cast", odd, to=onnx.TensorProto.STRING)], FREE)
    named = (
        r"CumSum with an input 'axis' that is not a constant .*DepthToSpace with mode=RCD .*"
        r"RandomNormalLike \(in 'odd'\); Cast to or from string"
    )
    with fails("UNSUPPORTED", named) as caught:
        ob.tensorflow.load(path)
    assert caught.value.metadata["ops"] == "CumSum,DepthToSpace,RandomNormalLike,Cast"


def test_what_does_not_fit_is_said(ob, net, convnet, tmp_path):
    with fails("INVALID_ARGUMENT", r"must have shape \[any, any, any, 3\]"):
        ob.tensorflow.load(net, channels_last=True, samples=IMAGES)
    with fails("INVALID_ARGUMENT", "only ONNX takes"):
        ob.tensorflow.load(convnet.saved, channels_last=True)
    unfit = write(tmp_path / "a.onnx", [op("Conv", INPUT, numbers(2, 6, 1, 1), name="c")], FREE)
    with fails("UNSUPPORTED", "node 'c' .* for 6 channels, and its input has 3"):
        ob.tensorflow.load(unfit)
    with fails("INVALID_ARGUMENT", "give input_shapes for 'x'"):
        ob.tensorflow.load(write(tmp_path / "b.onnx", [op("Relu", "x")], {"x": None}))
    wide = op("Cast", INPUT, to=onnx.TensorProto.DOUBLE)
    model = ob.tensorflow.load(write(tmp_path / "c.onnx", [op("Tanh", op("Sqrt", wide))], FREE))
    with fails("UNSUPPORTED", "cannot express Sqrt, Tanh"):
        model.to_tflite(tmp_path / "c.tflite")


def test_a_translation_that_diverges_names_its_layer(ob, tmp_path):
    """Folded into the convolution, the shift by a million no longer rounds its results."""
    shifted = op("Add", op("Conv", op("Relu", INPUT), numbers(4, 3, 1, 1), name="conv"), 1e6)
    path = write(tmp_path / "net.onnx", [op("Tanh", op("Add", shifted, -1e6))], FREE)
    with fails("CONVERSION_DIVERGED", "first layer to diverge is 'conv'"):
        ob.tensorflow.load(path)
    assert 1e-4 < ob.tensorflow.load(path, tolerance=0.5).verification.difference < 0.5


def test_a_tflite_file_that_diverges_names_its_layer_and_is_not_written(ob, tmp_path):
    """float16 holds the first layer's weights exactly, and rounds the second's."""
    exact, rounded = np.eye(40, dtype=np.float32), numbers(40, 40)
    hidden = op("Relu", op("MatMul", op("Tanh", op("MatMul", "x", exact)), rounded, name="/fc:2"))
    graph = write(tmp_path / "net.onnx", [op("MatMul", hidden, exact * 2)], {"x": ("n", 40)})
    dense = [
        keras.layers.Dense(40, "tanh", False, keras.initializers.Constant(weights), name=name)
        for name, weights in {"one": exact, "two": rounded, "three": exact}.items()
    ]
    keras.Sequential([keras.Input((40,)), *dense]).save(tmp_path / "net.keras")
    for source, layer in ((graph, "'/fc:2'"), (tmp_path / "net.keras", r"'\S*/two\S*'")):
        model, path = ob.tensorflow.load(source), tmp_path / f"{source.suffix[1:]}.tflite"
        with fails("CONVERSION_DIVERGED", f"first layer to diverge is {layer}"):
            model.to_tflite(path, quantize="float16", tolerance=1e-5)
        assert not path.exists()
        assert model.to_tflite(path, quantize="float16").verification.difference > 1e-5
