"""Arrays to and from the byte layout of ``Tensor.data``."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, DataType

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = bytes | memoryview
DataTypeCode: TypeAlias = DataType.ValueType

MAX_RANK: Final = 32  # Limit: Dimensions of a tensor (INVALID_ARGUMENT)
MAX_ELEMENTS: Final = (1 << 58) - 1  # Limit: Elements of a tensor (INVALID_ARGUMENT)
_LENGTH_BYTES: Final = 4
_CODES: Final = {
    name.removeprefix("DATA_TYPE_").lower(): code for name, code in DataType.items() if code
}
_NAMES: Final = {code: name for name, code in _CODES.items()}


def dtype_name(code: DataTypeCode) -> str:
    return _NAMES.get(code, "unknown")


def dtype_named(name: str) -> DataTypeCode:
    if name not in _CODES:
        raise UnsupportedError(f"a tensor cannot hold {name}; the types are {', '.join(_CODES)}")
    return _CODES[name]


@cache
def dtype_code(dtype: np.dtype[Any]) -> DataTypeCode:
    return DATA_TYPE_STRING if dtype.kind in "OSUT" else dtype_named(dtype.name)


@cache
def numpy_dtype(code: DataTypeCode) -> np.dtype[Any]:
    if code not in _NAMES:
        raise InvalidArgumentError(f"a tensor needs a dtype that this release knows, not {code}")
    name = _NAMES[code]
    if code == DATA_TYPE_STRING:
        return np.dtype(object)  # The "S" dtype would drop trailing NUL bytes.
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    try:
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
    except (ImportError, AttributeError):
        raise UnsupportedError(f"NumPy has no {name}; pip install --upgrade ml-dtypes") from None
    return np.dtype(scalar)


def is_numpy_type(dtype: np.dtype[Any]) -> bool:
    """False for the types of ml_dtypes."""
    return dtype.type.__module__ == "numpy"


def element_count(shape: Sequence[int]) -> int:
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}")
    if shape and min(shape) < 0:
        raise InvalidArgumentError(f"shape {list(shape)} has a negative dimension")
    count = math.prod(shape)
    # NumPy refuses an empty array too when its other dimensions overflow.
    if (count or math.prod(filter(None, shape))) > MAX_ELEMENTS:
        raise InvalidArgumentError(f"shape {list(shape)} is too large for any machine")
    return count


def check_length(code: DataTypeCode, shape: Sequence[int], length: int) -> None:
    """Refuse a shape that ``length`` bytes cannot fill, before anything is allocated for it."""
    count = element_count(shape)
    if code == DATA_TYPE_STRING:
        if length >= count * _LENGTH_BYTES:
            return
        needed = f"at least {count * _LENGTH_BYTES}"
    else:
        if length == count * numpy_dtype(code).itemsize:
            return
        needed = str(count * numpy_dtype(code).itemsize)
    raise InvalidArgumentError(
        f"a {dtype_name(code)} tensor of shape {list(shape)} takes {needed} bytes, not {length}"
    )


def encoded_length(array: Array) -> int:
    if array.dtype.hasobject:
        return array.size * _LENGTH_BYTES + sum(map(len, array.flat))
    return array.nbytes


def encode(array: Array) -> memoryview:
    """The bytes of a native-endian array, or of an object array of ``bytes``."""
    if array.dtype.hasobject:
        parts = (len(item).to_bytes(_LENGTH_BYTES, "little") + item for item in array.flat)
        return memoryview(b"".join(parts))
    return array.ravel().view(np.uint8).data


def decode(code: DataTypeCode, shape: Sequence[int], data: Bytes) -> Array:
    """The array that ``data`` holds. Numbers share its memory."""
    check_length(code, shape, len(data))
    if code == DATA_TYPE_STRING:
        return _decode_strings(math.prod(shape), data).reshape(shape)
    return np.frombuffer(data, numpy_dtype(code)).reshape(shape)


def _decode_strings(count: int, data: Bytes) -> Array:
    strings = np.empty(count, object)
    end = 0
    for index in range(count):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise InvalidArgumentError(f"string {index} runs past the end of the tensor's data")
        strings[index] = bytes(data[start:end])
    if end != len(data):
        raise InvalidArgumentError(f"{len(data) - end} bytes follow the last of {count} strings")
    return strings
