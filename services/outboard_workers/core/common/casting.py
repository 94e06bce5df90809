"""Converts between element types, refusing what would change a value by more than rounding."""

import numpy as np

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING
from outboard.wire.tensors import (
    Array,
    DataTypeCode,
    dtype_code,
    dtype_name,
    is_numpy_type,
    numpy_dtype,
)

#: Text takes several times the memory, and the front writes it.
_MOST_WRITTEN_CELLS = 1 << 20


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


def convert_column(array: Array, code: DataTypeCode, what: str) -> Array:
    """In a table, a number or a truth value may name a category, and NaN is a missing one."""
    is_number = array.dtype.kind in "biuf" and is_numpy_type(array.dtype)
    if code != DATA_TYPE_STRING or not is_number or array.size > _MOST_WRITTEN_CELLS:
        return convert(array, code, what)
    values, places = np.unique(array, return_inverse=True)
    texts = [f"{each:.0f}" if _is_whole(each) else str(each) for each in values]
    cells: Array = np.array([each.encode() for each in texts], object)[places]
    return cells.reshape(array.shape)


def _is_whole(value: np.generic) -> bool:
    return isinstance(value, np.floating) and value.is_integer()
