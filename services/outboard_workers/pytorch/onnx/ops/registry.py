"""The table of PyTorch's translations, which ``interchange.translation`` describes.

An op may also ask for ``training``, and for the model's ``device``.
"""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import torch
from onnx import helper
from torch import Tensor

from outboard.wire.tensors import dtype_code, dtype_name
from outboard_workers.interchange.element_types import FLOAT8, ElementTypes
from outboard_workers.interchange.precision import COMPUTED_IN_FLOAT32
from outboard_workers.interchange.registry import Check, FunctionT, Registry
from outboard_workers.interchange.registry import Ints as Ints
from outboard_workers.pytorch.base.arrays import DTYPES, torch_dtype

_STORED_ONLY = frozenset({"uint16", "uint32", "uint64", *FLOAT8})
OPS = Registry(
    "PyTorch", ElementTypes(frozenset(map(dtype_name, DTYPES)), _STORED_ONLY, _STORED_ONLY)
)


def op(
    *names: str, ignores: Collection[str] = (), check: Check | None = None
) -> Callable[[FunctionT], FunctionT]:
    def register(function: FunctionT) -> FunctionT:
        for name in names:
            add = OPS.register(name, ignores=ignores, check=check)
            add(_in_float32(function) if name in COMPUTED_IN_FLOAT32 else function)
        return function

    return register


def element_type(code: int) -> torch.dtype:
    return torch_dtype(dtype_code(helper.tensor_dtype_to_np_dtype(code)))


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its first result goes back to the type of its first input."""

    @wraps(function)
    def widened(*inputs: Any, **attributes: Any) -> Any:
        if (dtype := inputs[0].dtype) not in (torch.float16, torch.bfloat16):
            return function(*inputs, **attributes)
        wide = (each.float() if isinstance(each, Tensor) else each for each in inputs)
        results = function(*wide, **attributes)
        if isinstance(results, Tensor):
            return results.to(dtype)
        return [results[0].to(dtype), *results[1:]]

    return widened
