"""Writes a small Caffe net and its weights. Caffe's messages come with the client."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from google.protobuf import text_format

from outboard.caffe import schema
from outboard.wire.tensors import Array

PROTOTXT = """\
name: "TwoBlocks"
input: "data"
input_shape { dim: [1, 3, 32, 32] }
layer {
  name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
  convolution_param { num_output: 4 kernel_size: 3 pad: 1 bias_term: false }
}
layer { name: "bn1" type: "BatchNorm" bottom: "conv1" top: "conv1" }
layer { name: "relu1" type: "ReLU" bottom: "conv1" top: "conv1" }
layer {
  name: "pool1" type: "Pooling" bottom: "conv1" top: "pool1"
  pooling_param { pool: MAX kernel_size: 3 stride: 2 }
}
layer {
  name: "conv2" type: "Convolution" bottom: "pool1" top: "conv2"
  convolution_param { num_output: 8 kernel_size: 3 stride: 2 bias_term: false }
}
layer {
  name: "bn2" type: "BatchNorm" bottom: "conv2" top: "conv2"
  batch_norm_param { use_global_stats: true eps: 0.001 }
}
layer {
  name: "scores" type: "InnerProduct" bottom: "conv2" top: "scores"
  inner_product_param { num_output: 10 }
}
layer { name: "prob" type: "Softmax" bottom: "scores" top: "prob" }
"""
# Caffe stores BatchNorm's statistics as running sums, with the weight of those sums beside them.
SUM_WEIGHT = 20.0


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    blobs = {
        "conv1": [random.normal(size=(4, 3, 3, 3))],
        "conv2": [random.normal(size=(8, 4, 3, 3))],
        "scores": [random.normal(size=(10, 392)), np.zeros(10)],
    }
    for name, channels in (("bn1", 4), ("bn2", 8)):
        statistics = [random.normal(size=channels), random.uniform(0.5, 2, channels), np.ones(1)]
        blobs[name] = [SUM_WEIGHT * values for values in statistics]
    write(PROTOTXT, blobs, folder)


def write(prototxt: str, blobs: Mapping[str, Sequence[Array]], folder: Path) -> None:
    trained = text_format.Parse(prototxt, schema.NetParameter())
    for layer in trained.layer:
        for array in blobs.get(layer.name, []):
            layer.blobs.add(shape=schema.BlobShape(dim=array.shape), data=array.ravel())
    (folder / "deploy.prototxt").write_text(prototxt)
    (folder / "weights.caffemodel").write_bytes(trained.SerializeToString())
