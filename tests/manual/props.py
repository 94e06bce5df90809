"""The files and variables that each page takes for granted."""

import runpy
import shutil
from pathlib import Path

import numpy as np

import outboard
from outboard.pytorch import SGD, layers
from outboard_examples import make_caffe_net, make_churn, make_tutorial
from tests.pytorch.tasks import tiny
from tests.support import shared

SETTINGS = {}
NET_PY = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Conv2d(3, 4, 8, stride=8)
        self.head = torch.nn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.encoder(x).relu().flatten(1))
"""
DETECTOR = """
input: "data" input_shape { dim: [1, 3, 32, 32] }
layer { name: "a" type: "Softmax" bottom: "data" top: "rpn_cls_prob_reshape" }
layer { name: "b" type: "PReLU" bottom: "data" top: "rpn_bbox_pred" }
layer {
  name: "proposal" type: "Python" top: "rois"
  bottom: "rpn_cls_prob_reshape" bottom: "rpn_bbox_pred"
}
layer {
  name: "pool" type: "ROIPooling" bottom: "data" bottom: "rois" top: "pool"
  roi_pooling_param { pooled_w: 2 pooled_h: 2 }
}
"""


def setting(*pages):
    def register(function):
        SETTINGS.update(dict.fromkeys(pages, function))

    return register


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def labels(count):
    return np.arange(count) % 3


def bundle(path):
    Path("net.py").write_text(NET_PY)
    module = runpy.run_path("net.py")["Net"]()
    outboard.pytorch.export(module, noise(2, 3, 32, 32), path)
    return module


def sine(path):
    import tensorflow as tf

    function = tf.function(lambda x: tf.sin(x), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec([1, 1], name="x"))
    Path(path).write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert())


@setting("tflite.md")
def _(ob):
    shutil.copy(shared("tflite/models/resnet_cifar_float.tflite"), "model.tflite")
    return {"x": noise(1, 32, 32, 3)}


@setting("optimize.md")
def _(ob):
    shutil.copy(shared("tflite/models/dtln_1_hybrid.tflite"), "model.tflite")
    return {}


@setting("quantization.md")
def _(ob):
    shutil.copy(shared("tflite/models/resnet_cifar_float.tflite"), "model.tflite")
    np.save("images.npy", images := (noise(10, 32, 32, 3) + 1) * 127)
    return {"images": images}


@setting("python.md")
def _(ob):
    sine("model.tflite")
    return {"x": noise(1, 1), "model": ob.tflite.load("model.tflite")}


@setting("pytorch.md")
def _(ob):
    images = noise(2, 3, 32, 32)
    return {"module": bundle("net.bundle"), "example_input": images, "x": images}


@setting("training.md")
def _(ob):
    bundle("net.bundle")
    x, y = noise(6, 3, 32, 32), labels(6)
    for name in ("data.npz", "held_out.npz"):
        np.savez(name, x=x, y=y)
    return {"model": ob.pytorch.load("net.bundle"), "x": x, "y": y}


@setting("operations.md")
def _(ob):
    def make_optimizer(client):
        return client.pytorch.optimizer(
            client.pytorch.build(2, [layers.Linear(out_features=3)]), SGD(lr=0.1)
        )

    batches = [(noise(4, 2), labels(4))] * 2
    return {"batches": batches, "make_optimizer": make_optimizer, "optimizer": make_optimizer(ob)}


@setting("jobs.md", "replicas.md")
def _(ob):
    make_churn.main(Path())
    return {}


@setting("engines.md")
def _(ob):
    return {"model": ob.pytorch.build(2, [layers.Linear(out_features=3)])}


@setting("serving.md")
def _(ob):
    bundle("models/classifier.bundle")
    sine("models/sine.tflite")
    return {"x": noise(1, 1), "model": ob.pytorch.load("models/classifier.bundle")}


@setting("caffe.md", "caffe-messages.md")
def _(ob):
    make_caffe_net.main(Path())
    np.save("images.npy", images := noise(2, 3, 32, 32))
    Path("faster_rcnn.prototxt").write_text(DETECTOR)
    detector = ob.caffe.load("faster_rcnn.prototxt")
    detector.set_params({"b": [noise(3)]})
    detector.save("unused.prototxt", "faster_rcnn.caffemodel")
    ob.caffe.blob(images[:1]).save("mean.binaryproto")
    Path("solver.prototxt").write_text('net: "train_val.prototxt" base_lr: 0.01')
    shutil.copy(shared("caffe/nets/lenet_v0/net.prototxt"), "old.prototxt")
    shutil.copy(shared("caffe/train/lenet/net.prototxt"), "train_val.prototxt")
    proposals = np.float32([[0, 2, 2, 20, 20]])
    return {"images": images, "image": images[:1], "my_proposals": lambda scores: proposals}


@setting("finetuning.md")
def _(ob):
    make_tutorial.main(Path())
    x, y = noise(8, 3, 32, 32), labels(8) % 2
    np.savez("data.npz", x=x, y=y)
    return {"x": x, "y": y}


@setting("onnx-tensorflow.md")
def _(ob):
    make_tutorial.main(Path())
    ob.caffe.load("deploy.prototxt", "weights.caffemodel").to_onnx("net.onnx")
    return {}


@setting("convert.md")
def _(ob):
    make_caffe_net.main(Path())
    bundle("net.bundle")
    return {}


@setting("tensorflow.md", "tensorflow-devices.md")
def _(ob):
    import keras
    import tensorflow as tf

    inputs = keras.Input((4,), name="x")
    keras.Model(inputs, keras.layers.Dense(4, name="logits")(inputs)).save("model.keras")
    module = tf.Module()
    module.kernel = tf.Variable(noise(4, 4), name="dense/kernel")
    module.bias = tf.Variable(noise(4), name="dense/bias")
    rows = tf.TensorSpec([None, 4])

    @tf.function(input_signature=[rows], autograph=False)
    def predict(x):
        return {"logits": x @ module.kernel + module.bias}

    @tf.function(input_signature=[rows, rows], autograph=False)
    def train(x, y):
        error = predict(x)["logits"] - y
        module.bias.assign_sub(0.1 * tf.reduce_mean(error, 0))
        return {"loss": tf.reduce_mean(error**2)}

    tf.saved_model.save(module, "saved_model_dir", {"serving_default": predict, "train": train})
    np.save("x.npy", x := noise(4, 4))
    np.save("images.npy", noise(100, 4))  # With few, the held-out rows pass the calibrated range.
    return {"x": x, "array": x, "batch_1": x, "batch_2": -x, "batches": [(x, x)], "bias": x[0]}


@setting("tasks.md")
def _(ob):
    tiny.embedding("embedder")
    return {}
