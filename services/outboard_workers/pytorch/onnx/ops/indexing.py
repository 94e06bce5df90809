"""Ops that pick elements, or put them in places."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from outboard_workers.pytorch.base.arrays import to_numpy
from outboard_workers.pytorch.onnx.ops.registry import op

_Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@op("GatherND")
def gather_slices(x: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    batch = [
        torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis in range(batch_dims)
    ]
    return x[(*batch, *indices.unbind(-1))]


@op("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: _Reduction
) -> Tensor:
    places, updates = _from_start(indices, x.shape[axis]), updates.to(x.dtype)
    if reduction in _REDUCTIONS:
        return x.scatter_reduce(axis, places, updates, _REDUCTIONS[reduction])
    return (x.scatter_add if reduction == "add" else x.scatter)(axis, places, updates)


@op("ScatterND")
def scatter_slices(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: _Reduction) -> Tensor:
    if reduction in _REDUCTIONS:
        places = torch.arange(x.numel(), device=x.device).view(x.shape)[indices.unbind(-1)]
        flat = x.flatten(), places.flatten(), updates.flatten()
        return scatter_elements(*flat, axis=0, reduction=reduction).view(x.shape)
    return x.index_put(indices.unbind(-1), updates.to(x.dtype), accumulate=reduction == "add")


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.reshape(-1) if axis is None else x).index_select(axis or 0, condition.nonzero()[:, 0])


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@op("TopK")
def top_k(x: Tensor, k: int, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, Tensor]:
    # Of equal numbers ONNX takes the first, and torch.topk any.
    values, places = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k), places.narrow(axis, 0, k)


@op("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    """NumPy's, unlike PyTorch's, also says where each first occurs."""
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    array = to_numpy(x.float() if x.dtype == torch.bfloat16 else x)
    _, firsts, inverse, counts = np.unique(array, True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    results = [torch.tensor(each.ravel(), device=x.device) for each in (firsts, inverse, counts)]
    return [x.index_select(axis, results[0]), *results]


def _extreme(name: str, find: Callable[[Tensor, int, bool], Tensor]) -> None:
    @op(name)
    def place(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))


_extreme("ArgMax", torch.argmax)
_extreme("ArgMin", torch.argmin)
