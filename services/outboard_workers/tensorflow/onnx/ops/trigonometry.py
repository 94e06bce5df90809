"""Circular and hyperbolic functions, and their kin, in the few ops that TFLite has.

Each form keeps its relative precision near zero. TFLite has no float64, so that gets TensorFlow's.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.tensorflow.onnx.ops.registry import combined, translates
from outboard_workers.tensorflow.onnx.sizes import Tensor
from outboard_workers.tensorflow.onnx.values import Value

#: Past this, 1 is lost beside the square of a number.
_LARGE = 2.0**13


def _log1p(x: Tensor) -> Tensor:
    """Near zero, by the series of 2 atanh(x / (2 + x))."""
    z = x / (x + 2)
    series = 2 / 9
    for power in (7, 5, 3, 1):
        series = series * (z * z) + 2 / power
    far = tf.where(x <= x.dtype.max, tf.math.log(x + 1), x)  # XNNPACK's log of infinity is 88.
    return tf.where(tf.abs(x) < 0.25, z * series, far)


def _cosh(x: Tensor) -> Tensor:
    root = tf.exp(tf.abs(x) * 0.5)  # Its square overflows before the result does.
    return (root * 0.5) * root + tf.exp(-tf.abs(x)) * 0.5


def _asinh(x: Tensor) -> Tensor:
    size = tf.abs(x)
    small = _log1p(size + x * x / (1 + tf.sqrt(1 + x * x)))
    return tf.sign(x) * tf.where(size < _LARGE, small, tf.math.log(size) + math.log(2))


def _acosh(x: Tensor) -> Tensor:
    small = _log1p(tf.sqrt(x - 1) * (tf.sqrt(x - 1) + tf.sqrt(x + 1)))
    return tf.where(x < _LARGE, small, tf.math.log(x) + math.log(2))


_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": lambda x: tf.atan2(tf.sqrt((1 - x) * (1 + x)), x),
    "Acosh": _acosh,
    "Asin": lambda x: tf.atan2(x, tf.sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": lambda x: tf.atan2(x, tf.ones_like(x)),
    "Atanh": lambda x: tf.sign(x) * 0.5 * _log1p(2 * tf.abs(x) / (1 - tf.abs(x))),
    "Cosh": _cosh,
    "Expm1": lambda x: tf.tanh(x * 0.5) * (tf.exp(x) + 1),
    "Log1p": _log1p,
    "Sinh": lambda x: tf.tanh(x) * _cosh(x),
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
}


@translates(*_FORMS)
def function(x: Value, *, node: Node) -> Value:
    def apply(x: Tensor) -> Tensor:
        if x.dtype == tf.float64:
            return getattr(tf.math, node.op.lower())(x)
        return tf.cast(_FORMS[node.op](tf.cast(x, tf.float32)), x.dtype)

    return combined(apply, x)
