"""Functions of one tensor, element by element.

Several are written in the very form that TFLite's converter knows, and turns into one op.
"""

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, Literal

import tensorflow as tf
from onnx import helper

from outboard.v1.tensor_pb2 import DATA_TYPE_STRING
from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.precision import saturation_limit
from outboard_workers.interchange.registry import Specs
from outboard_workers.interchange.translation import TranslationError
from outboard_workers.tensorflow.onnx.ops.registry import combined, translates
from outboard_workers.tensorflow.onnx.sizes import Tensor
from outboard_workers.tensorflow.onnx.values import Constant, Sizes, Value

# Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
_ERF_RATE = 0.3275911
_ERF_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
# log(1 + e) is 2 atanh(z), for z = e / (e + 2). This fit in z**2 is within 2e-7 up to e = 1.
_ATANH_SERIES = (0.342263787, 0.39589407, 0.666760081, 1.99999967)


def _erf(x: Tensor) -> Tensor:
    """TFLite has no such op."""
    t, series = 1 / (1 + _ERF_RATE * tf.abs(x)), 0.0
    for coefficient in _ERF_SERIES:
        series = (series + coefficient) * t
    return tf.sign(x) * (1 - series * tf.exp(-x * x))


def _softplus(x: Tensor) -> Tensor:
    """The converter's own overflows past 88, and has no digits left below -16."""
    if x.dtype == tf.float64:
        return tf.nn.softplus(x)
    small = tf.exp(-tf.abs(x))
    z = small / (small + 2)
    series = reduce(lambda total, term: total * (z * z) + term, _ATANH_SERIES)
    return tf.nn.relu(x) + z * series


def _mish(x: Tensor) -> Tensor:
    """The tanh of softplus, which is a ratio of exponentials."""
    grown = tf.exp(tf.minimum(x, 20))
    return x * ((product := grown * (grown + 2)) / (product + 2))


def _elu(x: Tensor, *, alpha: float) -> Tensor:
    return tf.nn.elu(x) if alpha == 1 else tf.nn.relu(x) + alpha * tf.nn.elu(tf.minimum(x, 0))


def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    if approximate == "tanh":
        return tf.nn.gelu(x, approximate=True)
    # The converter would merge a product before it into this form, and then not know it.
    merges = tf.is_symbolic_tensor(x) and x.op.type in ("Mul", "RealDiv")
    erf = _erf if merges or x.dtype != tf.float32 else tf.math.erf
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return tf.nn.leaky_relu(x, alpha) if 0 < alpha < 1 else _prelu(x, alpha)


def _is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    """With no infinite constant, which TFLite's converter would make finite."""
    below, above = x < x.dtype.min, x > x.dtype.max
    if detect_negative and detect_positive:
        return below | above
    return below if detect_negative else above if detect_positive else below & above


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return tf.nn.relu(x) + -slope * tf.nn.relu(-x)


#: Each takes the op's attributes by name.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": lambda x: tf.abs(x) if x.dtype.is_floating else tf.maximum(x, -x),
    "BitwiseNot": lambda x: -1 - x,
    "Ceil": tf.math.ceil,
    "Celu": lambda x, *, alpha: alpha * tf.nn.elu(x / alpha),
    "Cos": tf.cos,
    "Elu": _elu,
    "Erf": _erf,
    "Exp": tf.exp,
    "Floor": tf.floor,
    "Gelu": _gelu,
    "HardSigmoid": lambda x, *, alpha, beta: tf.nn.relu6(x * (6 * alpha) + 6 * beta) * (1 / 6),
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "IsInf": _is_infinite,
    "IsNaN": lambda x: tf.not_equal(x, x),
    "LeakyRelu": _leaky_relu,
    "Log": tf.math.log,
    "Mish": _mish,
    "Neg": tf.negative,
    "Not": tf.logical_not,
    "Reciprocal": lambda x: 1 / x,
    "Relu": tf.nn.relu,
    "Round": tf.round,
    "Selu": lambda x, *, alpha, gamma: gamma * _elu(x, alpha=alpha),
    "Sigmoid": tf.sigmoid,
    "Sign": tf.sign,
    "Sin": tf.sin,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + tf.abs(x)),
    "Sqrt": tf.sqrt,
    "Swish": lambda x, *, alpha: x * tf.sigmoid(x * alpha),
    "Tanh": tf.tanh,
    "ThresholdedRelu": lambda x, *, alpha: tf.where(x > alpha, x, tf.zeros([], x.dtype)),
}
_NEVER_NEGATIVE = ("Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softplus")


def _register(op: str, function: Callable[..., Tensor]) -> None:
    @translates(op)
    @wraps(function)
    def apply(x: Value, **attributes: Any) -> Value:
        y = combined(lambda tensor: function(tensor, **attributes), x)
        y.never_negative = op in _NEVER_NEGATIVE
        return y


for _op, _function in _FUNCTIONS.items():
    _register(_op, _function)


@translates("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    def apply(x: Tensor, slope: Tensor) -> Tensor:
        units = [1] * (x.shape.rank - 1 - slope.shape.rank)  # The form has one axis fewer than x.
        return _prelu(x, tf.reshape(slope, [*units, *slope.shape]) if units else slope)

    return combined(apply, x, slope)


@translates("Clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    limits = [each.array.item() if isinstance(each, Constant) else None for each in (low, high)]
    if limits == [0, 6] and x.tensor.dtype.is_floating:
        x = combined(tf.nn.relu6, x)
    else:
        for limit, bounded in ((low, tf.maximum), (high, tf.minimum)):
            x = combined(bounded, x, limit) if limit else x
    if limits[0] is not None and limits[1] is not None:
        x.never_negative = min(limits[0], limits[1]) >= 0
    return x


@translates("Identity")
def identity(x: Value) -> Value:
    return x


@translates("Dropout", ignores=["seed"])
def dropout(
    x: Value, ratio: Value | None = None, training: bool | None = None, *, node: Node
) -> list[Value]:
    if training and not (ratio and ratio.array == 0):
        raise TranslationError("it is in training mode; export the model for inference")
    if not any(node.outputs[1:]):
        return [x]
    return [x, combined(lambda tensor: tf.fill(tf.shape(tensor), True), x)]


def _is_numeric(node: Node, specs: Specs) -> str | None:
    ends = {specs[name].dtype for name in (node.inputs[0], node.outputs[0])}
    return "to or from string" if DATA_TYPE_STRING in ends and len(ends) > 1 else None


@translates("Cast", ignores=["round_mode"], check=_is_numeric)
def cast(x: Value, *, to: int, saturate: int = 1) -> Value:
    return _cast(x, saturate, tf.as_dtype(helper.tensor_dtype_to_np_dtype(to)))


@translates("CastLike", ignores=["round_mode"], check=_is_numeric)
def cast_like(x: Value, other: Value, *, saturate: int = 1) -> Value:
    if isinstance(x, Constant) and not saturation_limit(other.dtype.name):
        return Constant(x.array.astype(other.dtype.as_numpy_dtype), x.store)
    return _cast(x, saturate, other.dtype)


def _cast(x: Value, saturate: int, dtype: tf.DType) -> Value:
    if x.dtype == dtype and not saturation_limit(dtype.name):
        return x
    if isinstance(x, Sizes) and dtype in (tf.int32, tf.int64):  # As tf2onnx and Paddle write.
        return Sizes.of(x.integers(), tuple(x.sizes()), dtype)
    if saturate and (limit := saturation_limit(dtype.name)):
        x = combined(lambda tensor: tf.clip_by_value(tf.cast(tensor, tf.float32), -limit, limit), x)
    return combined(lambda tensor: tf.cast(tensor, dtype), x)
