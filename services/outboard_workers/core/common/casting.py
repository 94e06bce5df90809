"""Converts between element types, refusing what would change a value by more than rounding."""

import numpy as np

from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import (
    Array,
    DataTypeCode,
    dtype_code,
    dtype_name,
    is_numpy_type,
    numpy_dtype,
)


def type_name(array: Array) -> str:
    return dtype_name(dtype_code(array.dtype))


def convert(array: Array, code: DataTypeCode, what: str) -> Array:
    source, target = type_name(array), dtype_name(code)
    if source == target:
        return array
    if not array.size:
        return np.empty(array.shape, numpy_dtype(code))
    if "string" in (source, target) or ("complex" in source and "complex" not in target):
        raise InvalidArgumentError(f"{what} must be {target}, and {source} does not convert to it")
    widest = np.complex128 if "complex" in target else np.float64
    with np.errstate(all="ignore"):
        if not is_numpy_type(array.dtype):  # Some pairs of the other types have no cast.
            array = array.astype(widest)
        converted = array.astype(numpy_dtype(code))
        if "float" in target or "complex" in target:
            testable = converted if is_numpy_type(converted.dtype) else converted.astype(widest)
            lost = np.isfinite(array) != np.isfinite(testable)
        else:
            lost = (converted.astype(array.dtype) != array) | (
                (converted.astype(widest) < 0) != (array < 0)
            )
    if lost.any():
        raise InvalidArgumentError(f"{what} must be {target}, which cannot hold {array[lost][0]}")
    return converted
