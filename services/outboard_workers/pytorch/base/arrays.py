"""NumPy arrays to and from torch tensors, without a copy where memory can be shared."""

from functools import cache

import numpy as np
import torch

from outboard.errors import UnsupportedError
from outboard.v1.tensor_pb2 import DataType, TensorSpec
from outboard.wire.tensors import (
    Array,
    DataTypeCode,
    dtype_code,
    dtype_name,
    dtype_named,
    is_numpy_type,
    numpy_dtype,
)

_COMMON = frozenset(map(np.dtype, ("float32", "float64", "int32", "int64", "uint8")))
# torch converts only NumPy's own types. Those of ml_dtypes cross as integers of the same width.
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


#: torch also names some narrower integers, which it cannot compute with.
DTYPES: dict[DataTypeCode, torch.dtype] = {
    code: getattr(torch, dtype_name(code))
    for code in DataType.values()
    if hasattr(torch, dtype_name(code)) and not dtype_name(code).endswith(("int2", "int4"))
}


def torch_dtype(code: DataTypeCode) -> torch.dtype:
    if code not in DTYPES:
        raise UnsupportedError(f"PyTorch has no {dtype_name(code)} tensors")
    return DTYPES[code]


@cache
def code_of(dtype: torch.dtype) -> DataTypeCode:
    return dtype_named(str(dtype).removeprefix("torch."))


def spec_of(name: str, tensor: torch.Tensor) -> TensorSpec:
    shape = [size if isinstance(size, int) else -1 for size in tensor.shape]
    return TensorSpec(name=name, dtype=code_of(tensor.dtype), shape=shape)


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype in _COMMON and array.flags.writeable:
        return torch.from_numpy(array)
    dtype = torch_dtype(dtype_code(array.dtype))
    if not array.flags.writeable:
        array = array.copy()
    if is_numpy_type(array.dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def to_numpy(tensor: torch.Tensor) -> Array:
    # It fails if the tensor is sparse, on a GPU, has a history, or is of a rare type.
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        pass
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    dtype = numpy_dtype(code_of(tensor.dtype))
    if is_numpy_type(dtype):
        return tensor.numpy(force=True)
    bits = tensor.detach().resolve_conj().view(_SAME_WIDTH[dtype.itemsize])
    return bits.numpy(force=True).view(dtype)
