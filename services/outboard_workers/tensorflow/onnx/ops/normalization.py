"""Ops that rescale numbers by statistics."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Literal

import numpy as np
import tensorflow as tf

from outboard_workers.interchange.element_types import has_one_type
from outboard_workers.interchange.graph import Node
from outboard_workers.tensorflow.onnx.ops.registry import (
    combined,
    multiplied,
    padded,
    per_channel,
    reduced,
    translates,
)
from outboard_workers.tensorflow.onnx.ops.shapes import reshaped
from outboard_workers.tensorflow.onnx.sizes import Tensor
from outboard_workers.tensorflow.onnx.values import Constant, Value, channels_last


@translates("BatchNormalization", ignores=["momentum"])
def batch_normalization(
    x: Value, *parameters: Value, epsilon: float, training_mode: Literal[0]
) -> Value:
    """Four constants become two, which are held as its scale and its bias."""
    if not all(isinstance(each, Constant) for each in parameters):
        cast = partial(tf.cast, dtype=x.dtype)
        times, plus, centre, spread = (per_channel(combined(cast, p), x.rank) for p in parameters)
        factor = combined(lambda a, b: a * tf.math.rsqrt(b + epsilon), times, spread)
        return _scaled(combined(tf.subtract, x, centre), factor, plus)
    scale, bias, mean, variance = (each.array.astype(float) for each in parameters)
    gain = scale / np.sqrt(variance + epsilon)
    dtype = x.tensor.dtype.as_numpy_dtype
    folded = zip((gain, bias - mean * gain), parameters, strict=False)
    return _scaled(x, *(per_channel(Constant(a.astype(dtype), v.store), x.rank) for a, v in folded))


@translates("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    y = _standardized(x, range(2, x.rank), epsilon)[0]
    return _scaled(y, per_channel(scale, x.rank), per_channel(bias, x.rank))


@translates("GroupNormalization")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int
) -> Value:
    groups = reshaped(x, [x.size(0), num_groups, x.size(1) // num_groups, *x.sizes(2)])
    y = _standardized(groups, range(2, groups.rank), epsilon)[0]
    # Before opset 21 they have a number for each group, and since then for each channel.
    shape = [num_groups, -1, *[1] * (x.rank - 2)]
    return reshaped(_scaled(y, reshaped(scale, shape), reshaped(bias, shape)), x.sizes())


@translates("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float
) -> list[Value]:
    axes = range(x.axis(axis), x.rank)
    y, *statistics = _standardized(x, axes, epsilon)
    stashed = (combined(partial(tf.cast, dtype=tf.float32), each) for each in statistics)
    return [_scaled(y, scale, bias), *stashed]


@translates("RMSNormalization", check=has_one_type)
def rms_normalization(x: Value, scale: Value, *, axis: int, epsilon: float) -> Value:
    axes = range(x.axis(axis), x.rank)
    y = combined(tf.multiply, x, _inverse_deviation(x, axes, epsilon))
    return _scaled(y, scale, None)


@translates("LpNormalization")
def lp_normalization(x: Value, *, axis: int, p: Literal[1, 2]) -> Value:
    tensor, place = x.tensor, x.place(axis)
    if p == 1:
        norm = tf.reduce_sum(tf.abs(tensor), place, keepdims=True)
    else:
        norm = tf.sqrt(tf.reduce_sum(tensor * tensor, place, keepdims=True))
    return x.like(tensor / tf.where(norm > 0, norm, tf.ones([], norm.dtype)))


@translates("LRN")
def local_response_normalization(
    x: Value, *, size: int, bias: float, alpha: float, beta: float
) -> Value:
    order = channels_last(x.rank)
    image = x.held(order)
    if size % 2 and x.rank == 4 and x.dtype == tf.float32:
        return x.like(tf.nn.lrn(image, size // 2, bias, alpha / size, beta), order)
    squares = padded(image * image, [*[(0, 0)] * (x.rank - 1), ((size - 1) // 2, size // 2)])
    total = reduce(tf.add, (squares[..., at : at + 1 - size or None] for at in range(size)))
    return x.like(image * (bias + alpha / size * total) ** -beta, order)


@translates("Softmax", "LogSoftmax")
def softmax(x: Value, *, axis: int, node: Node) -> Value:
    function = tf.nn.softmax if node.op == "Softmax" else _log_softmax
    order = x.ending_with(axis)
    return x.like(function(x.held(order)), order)


def _log_softmax(x: Tensor) -> Tensor:
    """TensorFlow's own rounds the logarithm of a probability near 1 to 0."""
    y = tf.nn.log_softmax(x)
    likely, zero = y > -(2**-9 if x.dtype == tf.float32 else 0.5), tf.zeros([], x.dtype)
    others = tf.reduce_sum(tf.where(likely, zero, tf.exp(y)), -1, keepdims=True)
    if x.dtype == tf.float32:  # Two terms of the series will do, and TFLite has no log1p.
        return tf.where(likely, others * (others * -0.5 - 1), y)
    return tf.where(likely, tf.math.log1p(-tf.minimum(others, 0.5)), y)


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
