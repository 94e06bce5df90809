"""Ops on the bits of integers."""

from typing import Literal

import tensorflow as tf
from onnx import helper

from outboard_workers.tensorflow.onnx.ops.registry import combined, translates
from outboard_workers.tensorflow.onnx.sizes import Tensor
from outboard_workers.tensorflow.onnx.values import Value


@translates("BitShift")
def shift(x: Value, counts: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    """A count that is negative, or as large as the type's width, shifts all the bits out."""

    def apply(x: Tensor, counts: Tensor) -> Tensor:
        width, wide = 8 * x.dtype.size, tf.cast(counts, tf.int64)
        fits = (wide >= 0) & (wide < width)
        move = tf.bitwise.left_shift if direction == "LEFT" else tf.bitwise.right_shift
        most = move(x, tf.cast(tf.where(fits, wide, width - 1), x.dtype))
        return move(most, tf.cast(~fits, x.dtype))

    return combined(apply, x, counts)


@translates("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    def apply(bits: Tensor) -> Tensor:
        bits = tf.cast(bits, tf.uint8) if bits.dtype == tf.bool else bits
        dtype = tf.as_dtype(helper.tensor_dtype_to_np_dtype(to))
        return tf.cast(bits, dtype) if dtype == tf.bool else tf.bitcast(bits, dtype)

    return combined(apply, x)
