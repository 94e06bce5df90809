"""Functions of several tensors that broadcast, element by element."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import numpy as np
import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.tensorflow.onnx.ops.registry import combined, multiplied, translates
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor, is_known, larger, smaller
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Sizes, Value


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return tf.truncatediv(a, b) if a.dtype.is_integer else a / b


def _divide_sizes(a: Size, b: Size) -> Size:
    return int(a / b) if is_known(a, b) else tf.truncatediv(a, b)


_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": tf.add,
    "And": tf.logical_and,
    "BitwiseAnd": tf.bitwise.bitwise_and,
    "BitwiseOr": tf.bitwise.bitwise_or,
    "BitwiseXor": tf.bitwise.bitwise_xor,
    "Div": _divide,
    "Equal": tf.equal,
    "Greater": tf.greater,
    "GreaterOrEqual": tf.greater_equal,
    "Less": tf.less,
    "LessOrEqual": tf.less_equal,
    "Max": tf.maximum,
    "Min": tf.minimum,
    "Or": tf.logical_or,
    "Sub": tf.subtract,
    "Sum": tf.add,
    "Xor": tf.math.logical_xor,
}
_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Div": _divide_sizes,
    "Max": larger,
    "Min": smaller,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


@translates("Mul", *_FUNCTIONS)
def arithmetic(*operands: Value, node: Node) -> Value:
    of_sizes = any(isinstance(each, Sizes) for each in operands)
    if of_sizes and node.op in _ON_SIZES and not any(isinstance(v, Computed) for v in operands):
        return reduce(partial(_on_sizes, _ON_SIZES[node.op]), operands)
    if node.op == "Mul":
        return multiplied(*operands)
    return reduce(partial(combined, _FUNCTIONS[node.op]), operands)


@translates("Mean")
def mean(*operands: Value) -> Value:
    return combined(lambda *tensors: reduce(tf.add, tensors) / len(tensors), *operands)


@translates("Mod")
def mod(a: Value, b: Value, *, fmod: Literal[0, 1]) -> Value:
    def signed_like_dividend(a: Tensor, b: Tensor) -> Tensor:
        rest = tf.maximum(a, -a) % tf.maximum(b, -b)
        return tf.where(a < 0, -rest, rest)

    return combined(signed_like_dividend if fmod else operator.mod, a, b)


@translates("Pow")
def power(x: Value, exponent: Value) -> Value:
    if isinstance(exponent, Constant) and exponent.rank == 0 and exponent.array == 2:
        return combined(lambda base: base * base, x)
    dtype = tf.float64 if x.dtype.is_integer and exponent.dtype.is_floating else x.dtype
    return combined(
        lambda a, b: tf.cast(tf.pow(tf.cast(a, dtype), tf.cast(b, dtype)), a.dtype), x, exponent
    )


@translates("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return combined(tf.where, condition, a, b)


def _on_sizes(function: Callable[[Size, Size], Size], a: Value, b: Value) -> Value:
    left, right = a.integers(), b.integers()
    places = np.broadcast(
        np.arange(len(left)).reshape(a.sizes()), np.arange(len(right)).reshape(b.sizes())
    )
    return Sizes.of([function(left[i], right[j]) for i, j in places], places.shape, a.dtype)
