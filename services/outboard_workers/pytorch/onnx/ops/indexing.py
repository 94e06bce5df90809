"""Ops that pick elements, or put them in places."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from outboard_workers.pytorch.onnx.ops.registry import op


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
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Literal["none", "add"]
) -> Tensor:
    scatter = x.scatter_add if reduction == "add" else x.scatter
    return scatter(axis, _from_start(indices, x.shape[axis]), updates.to(x.dtype))


@op("ScatterND")
def scatter_slices(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Literal["none", "add"]
) -> Tensor:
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


def _extreme(name: str, find: Callable[[Tensor, int, bool], Tensor]) -> None:
    @op(name)
    def place(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))


_extreme("ArgMax", torch.argmax)
_extreme("ArgMin", torch.argmin)
