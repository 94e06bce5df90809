"""What both workers that run TFLite's interpreter must know of it. It imports no runtime."""

import numpy as np

from outboard.wire.tensors import Array


def for_interpreter(array: Array) -> Array:
    """It takes a scalar's own memory for its string, and that of an object is a pointer."""
    if array.ndim or not array.dtype.hasobject:
        return array
    text: bytes = array.item()
    return np.ndarray((), f"S{len(text)}", text)  # np.array would pad an empty string to a NUL.


def from_interpreter(result: Array | bytes) -> Array:
    """It gives a scalar string as ``bytes``."""
    is_text = isinstance(result, bytes) or result.dtype.kind == "S"
    return np.asarray(result, object if is_text else None)
