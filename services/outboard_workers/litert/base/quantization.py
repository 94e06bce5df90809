"""Real values to and from a quantized tensor's."""

import numpy as np

from outboard.errors import InvalidArgumentError
from outboard.tflite.v1.tflite_pb2 import TensorInfo
from outboard.wire.tensors import Array, dtype_name, numpy_dtype


def is_quantized(info: TensorInfo) -> bool:
    return any(info.scales) and "int" in dtype_name(info.spec.dtype)


def quantize(values: Array, info: TensorInfo) -> Array:
    """As the runtime's QUANTIZE does: halves round away from zero, and the rest is clamped."""
    if np.isnan(values).any():
        raise InvalidArgumentError(
            f"input {info.spec.name!r} holds a NaN, which has no quantized form"
        )
    scales, zero_points = _parameters(info, values.ndim)
    scaled = (values / scales).astype(np.float64)
    limits = np.iinfo(dtype := numpy_dtype(info.spec.dtype))
    stored = np.trunc(scaled + np.copysign(0.5, scaled)) + zero_points
    return np.asarray(stored.clip(limits.min, limits.max), dtype)


def dequantize(stored: Array, info: TensorInfo) -> Array:
    scales, zero_points = _parameters(info, stored.ndim)
    return np.asarray((stored.astype(np.float64) - zero_points) * scales, np.float32)


def _parameters(info: TensorInfo, rank: int) -> tuple[Array, Array]:
    per_axis = len(info.scales) > 1
    shape = [-1 if axis == info.quantized_dimension else 1 for axis in range(rank * per_axis)]
    scales = np.array(info.scales, np.float32).reshape(shape)
    return scales, np.array(info.zero_points or [0], np.int64).reshape(shape)
