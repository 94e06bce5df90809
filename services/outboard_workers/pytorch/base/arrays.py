"""NumPy arrays to and from torch tensors, without a copy where memory can be shared."""

from functools import cache
from typing import Any

import numpy as np
import torch

from outboard.errors import UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, DataType, TensorSpec
from outboard.wire.structures import leaves
from outboard.wire.tensors import (
    Array,
    DataTypeCode,
    dtype_code,
    dtype_name,
    dtype_named,
    is_numpy_type,
    numpy_dtype,
)
from outboard_workers.pytorch.base.devices import CPU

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


def spec_of(name: str, tensor: torch.Tensor | Array) -> TensorSpec:
    if isinstance(tensor, np.ndarray):
        return TensorSpec(name=name, dtype=DATA_TYPE_STRING, shape=tensor.shape)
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


def to_value(array: Array, device: torch.device, copy: bool = False) -> Any:
    """A model's input: a tensor, or the array itself if it is text, which no tensor can hold."""
    if array.dtype.hasobject:
        return array
    tensor = to_torch(array)
    return tensor if device is CPU and not copy else tensor.to(device, copy=copy)


def from_python(value: Any, dtype: DataTypeCode | None = None) -> Any:
    """A model's output, from a tensor, a number, a string, or lists of numbers or of strings."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value
    if isinstance(value, str) or dtype == DATA_TYPE_STRING:
        encoded = [text.encode() for _, text in leaves(value)]
        return np.array(encoded, object).reshape(np.shape(np.array(value, "U1")))
    if dtype:
        return torch.tensor(value, dtype=torch_dtype(dtype))
    if not isinstance(value, int | float | complex):
        raise UnsupportedError(f"the model returns a {type(value).__name__}, which cannot be sent")
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def to_numpy(tensor: torch.Tensor | Array) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor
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
