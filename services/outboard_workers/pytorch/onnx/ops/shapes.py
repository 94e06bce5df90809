"""Ops that read shapes, make tensors, or only move numbers."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outboard.wire.tensors import Array
from outboard_workers.pytorch.base.arrays import to_torch
from outboard_workers.pytorch.onnx.ops.registry import Ints, op


@op("Shape")
def shape_of(x: Tensor, *, start: int, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


@op("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device=x.device)


@op("ConstantOfShape")
def filled(shape: Ints, *, value: Array | None = None, device: torch.device) -> Tensor:
    number = to_torch(np.zeros(1, np.float32) if value is None else value)
    return number.to(device).reshape(()).expand(tuple(shape)).contiguous()


@op("Range")
def count(start: Tensor, limit: float, delta: float) -> Tensor:
    steps = max(math.ceil((limit - start.item()) / delta), 0)
    wide = torch.float32 if start.is_floating_point() and start.itemsize < 4 else start.dtype
    return (start.to(wide) + delta * torch.arange(steps, dtype=wide, device=start.device)).to(
        start.dtype
    )


@op("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@op("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(tuple(perm or reversed(range(x.ndim))))


@op("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, tuple(shape)))


@op("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(tuple(repeats))


@op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@op("Split")
def split(
    x: Tensor, lengths: Ints | None = None, *, axis: int, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    if not lengths:
        size, parts = x.shape[axis], num_outputs or outputs
        each = -(-size // parts)
        lengths = [min(each, max(size - each * part, 0)) for part in range(parts)]
    return x.split_with_sizes(lengths, axis)


@op("Slice")
def slice_of(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        start, end, _ = slice(max(start, -size), end, step).indices(size)
        if step < 0:  # PyTorch steps only forward.
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(*[slice(None)] * (axis % x.ndim), slice(start, end, step))]
    return x


@op("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: float | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"],
) -> Tensor:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    ends = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    if mode == "constant":
        amounts = [n for axis in reversed(range(x.ndim)) for n in ends.get(axis, (0, 0))]
        if min(amounts, default=0) >= 0:
            return functional.pad(x, amounts, value=value)
        grown = functional.pad(x, [max(n, 0) for n in amounts], value=value)
        return functional.pad(grown, [min(n, 0) for n in amounts])  # It may crop into the pads.
    for axis, (before, after) in ends.items():
        if before or after:
            kept = np.arange(x.shape[axis])[max(-before, 0) : x.shape[axis] + min(after, 0)]
            places = np.pad(kept, (max(before, 0), max(after, 0)), mode)
            x = x.index_select(axis, torch.tensor(places, device=x.device))
    return x


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"]) -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    y = functional.pixel_unshuffle(x, blocksize)
    if mode == "CRD":
        return y
    return torch.unflatten(y, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


@op("Trilu")
def triangle(x: Tensor, diagonal: int | None = None, *, upper: int) -> Tensor:
    return x.triu(diagonal or 0) if upper else x.tril(diagonal or 0)
