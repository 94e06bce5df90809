"""Ops that rescale numbers by statistics."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.tensorflow.onnx.ops.registry import (
    combined,
    multiplied,
    per_channel,
    reduced,
    translates,
)
from outboard_workers.tensorflow.onnx.ops.shapes import reshaped
from outboard_workers.tensorflow.onnx.values import Constant, Value, channels_last


@translates("BatchNormalization", training_mode=[0])
def batch_normalization(node: Node, x: Value, *parameters: Value) -> Value:
    """Its four constants become two, which are held as its scale and its bias."""
    scale, bias, mean, variance = (each.array.astype(float) for each in parameters)
    gain = scale / np.sqrt(variance + node.attributes["epsilon"])
    dtype = x.tensor.dtype.as_numpy_dtype
    folded = zip((gain, bias - mean * gain), parameters, strict=False)
    return _scaled(x, *(per_channel(Constant(a.astype(dtype), v.store), x.rank) for a, v in folded))


@translates("InstanceNormalization")
def instance_normalization(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    y = _standardized(x, range(2, x.rank), node.attributes["epsilon"])[0]
    return _scaled(y, per_channel(scale, x.rank), per_channel(bias, x.rank))


@translates("GroupNormalization")
def group_normalization(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    count = node.attributes["num_groups"]
    groups = reshaped(x, [x.size(0), count, x.size(1) // count, *x.sizes(2)])
    y = _standardized(groups, range(2, groups.rank), node.attributes["epsilon"])[0]
    # Before opset 21 they have a number for each group, and since then for each channel.
    shape = [count, -1, *[1] * (x.rank - 2)]
    return reshaped(_scaled(y, reshaped(scale, shape), reshaped(bias, shape)), x.sizes())


@translates("LayerNormalization")
def layer_normalization(
    node: Node, x: Value, scale: Value, bias: Value | None = None
) -> list[Value]:
    axes = range(x.axis(node.attributes["axis"]), x.rank)
    y, *statistics = _standardized(x, axes, node.attributes["epsilon"])
    return [_scaled(y, scale, bias), *statistics]


@translates("RMSNormalization")
def rms_normalization(node: Node, x: Value, scale: Value) -> Value:
    axes = range(x.axis(node.attributes["axis"]), x.rank)
    y = combined(tf.multiply, x, _inverse_deviation(x, axes, node.attributes["epsilon"]))
    return _scaled(y, scale, None)


@translates("LpNormalization", p=[1, 2])
def lp_normalization(node: Node, x: Value) -> Value:
    tensor, place = x.tensor, x.place(node.attributes["axis"])
    if node.attributes["p"] == 1:
        norm = tf.reduce_sum(tf.abs(tensor), place, keepdims=True)
    else:
        norm = tf.sqrt(tf.reduce_sum(tensor * tensor, place, keepdims=True))
    return x.like(tensor / tf.where(norm > 0, norm, tf.ones([], norm.dtype)))


@translates("LRN", size=range(1, 1 << 31, 2))
def local_response_normalization(node: Node, x: Value) -> Value:
    size, bias, alpha, beta = (node.attributes[name] for name in ("size", "bias", "alpha", "beta"))
    order = channels_last(x.rank)
    return x.like(tf.nn.lrn(x.held(order), size // 2, bias, alpha / size, beta), order)


@translates("Softmax", "LogSoftmax")
def softmax(node: Node, x: Value) -> Value:
    function = tf.nn.softmax if node.op == "Softmax" else tf.nn.log_softmax
    order = x.ending_with(node.attributes["axis"])
    return x.like(function(x.held(order)), order)


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> list[Value]:
    """The result, the mean, and the inverse of the standard deviation."""
    mean = reduced(tf.reduce_mean, x, axes)
    centred = combined(tf.subtract, x, mean)
    inverse = _inverse_deviation(centred, axes, epsilon)
    return [combined(tf.multiply, centred, inverse), mean, inverse]


def _inverse_deviation(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    variance = reduced(tf.reduce_mean, combined(tf.multiply, x, x), axes)
    return combined(lambda tensor: tf.math.rsqrt(tensor + epsilon), variance)


def _scaled(x: Value, scale: Value, bias: Value | None) -> Value:
    y = multiplied(x, scale)
    return combined(tf.add, y, bias) if bias else y
