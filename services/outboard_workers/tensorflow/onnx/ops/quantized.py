"""To and from whole numbers. ``interchange.quantized`` writes the other quantized ops in these."""

from functools import partial

import tensorflow as tf
from onnx import TensorProto, helper

from outboard_workers.interchange.precision import saturation_limit
from outboard_workers.interchange.quantized import obstacle
from outboard_workers.tensorflow.onnx.ops.registry import combined, translates
from outboard_workers.tensorflow.onnx.sizes import Tensor
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Value


class _Integers(Computed):
    """Whole numbers that are at hand as floats too. A cast each way would split a delegate."""

    def __init__(self, floats: Computed, dtype: tf.DType) -> None:
        measures = {axis: floats.measure(axis) for axis in floats.order}
        super().__init__(tf.cast(floats.tensor, dtype), floats.order, measures)
        self.floats = floats


@translates("QuantizeLinear", check=obstacle)
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.tensor.dtype if zero else _dtype(output_dtype or TensorProto.UINT8)
    wide, spread = _dtype(precision or TensorProto.FLOAT), partial(_spread, x, axis, block_size)
    y = _cast(combined(tf.divide, _cast(x, wide), spread(_cast(scale, wide))))
    y = combined(tf.round, y) if dtype.is_integer else y
    y = combined(tf.add, y, spread(_cast(zero))) if zero else y
    if dtype.is_integer:
        return _Integers(combined(partial(_clip, float(dtype.min), float(dtype.max)), y), dtype)
    if saturate and (limit := saturation_limit(dtype.name)):
        y = combined(partial(_clip, -limit, limit), y)
    return _cast(y, dtype)


@translates("DequantizeLinear", check=obstacle)
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    spread = partial(_spread, x, axis, block_size)
    y = combined(tf.subtract, _cast(x), spread(_cast(zero))) if zero else _cast(x)
    if not (isinstance(scale, Constant) and (scale.array == 1).all()):
        y = combined(tf.multiply, y, spread(_cast(scale)))
    return _cast(y, _dtype(output_dtype) if output_dtype else scale.tensor.dtype)


@translates("DynamicQuantizeLinear")
def quantize_to_fit(x: Value) -> list[Value]:
    low, high = tf.minimum(tf.reduce_min(x.tensor), 0), tf.maximum(tf.reduce_max(x.tensor), 0)
    scale = tf.where(high > low, (high - low) / 255, 1.0)
    zero = _Integers(Computed(tf.round(_clip(0, 255, -low / scale))), tf.uint8)
    return [quantize(x, Computed(scale), zero, axis=0), Computed(scale), zero]


def _spread(x: Value, axis: int, block_size: int, parameter: Value) -> Value:
    """A scale or a zero point, in a shape that broadcasts to ``x``."""
    if set(parameter.shape) <= {1}:
        return parameter.squeezed(range(parameter.rank))
    if block_size:
        blocks = tf.range(x.size(axis)) // block_size
        return Computed(tf.gather(parameter.plain, blocks, axis=x.axis(axis)))
    if parameter.rank > 1:  # A batch of matrices may have one for each row, or for each column.
        return parameter
    return parameter.unsqueezed(range(1, x.rank - x.axis(axis)))


def _clip(low: float, high: float, tensor: Tensor) -> Tensor:
    return tf.minimum(tf.maximum(tensor, low), high)


def _cast(x: Value, dtype: tf.DType = tf.float32) -> Value:
    if isinstance(x, _Integers):
        x = x.floats
    if isinstance(x, Constant):
        return Constant(x.array.astype(dtype.as_numpy_dtype))
    return combined(partial(tf.cast, dtype=dtype), x)


def _dtype(code: int) -> tf.DType:
    return tf.as_dtype(helper.tensor_dtype_to_np_dtype(code))
