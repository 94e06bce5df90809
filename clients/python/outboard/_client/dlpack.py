"""Reads DLPack tensors, including those of types that ``numpy.from_dlpack`` refuses."""

import ctypes
from typing import Any

import numpy as np

from outboard.wire.tensors import Array, DataTypeCode, dtype_code, dtype_named

_UNSIGNED = 1
# (DLDataTypeCode, bits) for each type that NumPy lacks.
_FOREIGN_TYPES = {
    (4, 16): "bfloat16",
    (5, 32): "complex32",
    (9, 8): "float8_e4m3b11fnuz",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}


class _TensorPrefix(ctypes.Structure):
    """DLTensor, as far as its type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports a tensor of a foreign type as unsigned integers of the same width."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.foreign_type: str | None = None

    def __dlpack__(self, **_: object) -> Any:
        capsule = self._source.__dlpack__()
        tensor = _TensorPrefix.from_address(_capsule_pointer(capsule, b"dltensor"))
        self.foreign_type = _FOREIGN_TYPES.get((tensor.code, tensor.bits))
        if self.foreign_type:
            tensor.code = _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()


def from_dlpack(source: Any) -> tuple[DataTypeCode, Array]:
    """The tensor's type, and an array over its memory whose elements have the same width."""
    relabelled = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    foreign = relabelled.foreign_type
    return dtype_named(foreign) if foreign else dtype_code(array.dtype), array
