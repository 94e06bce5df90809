"""Ops on boxes, and on other places in an image that a model computes."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outboard.wire.tensors import Array
from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.registry import Specs
from outboard_workers.pytorch.base.arrays import to_numpy
from outboard_workers.pytorch.onnx.ops.registry import Ints, op


@op("NonMaxSuppression")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: int | None = None,
    overlap: float | None = None,
    floor: float | None = None,
    *,
    center_point_box: Literal[0, 1],
) -> Tensor:
    first, second = np.split(to_numpy(boxes.float()), 2, axis=-1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    rows = [
        (image, label, box)
        for image, by_class in enumerate(to_numpy(scores.float()))
        for label, each in enumerate(by_class)
        for box in islice(
            _survivors(lows[image], highs[image], each, overlap or 0, floor), max(most or 0, 0)
        )
    ]
    return torch.tensor(rows, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


def _survivors(
    lows: Array, highs: Array, scores: Array, overlap: float, floor: float | None
) -> Iterator[int]:
    left, areas = np.argsort(-scores, kind="stable"), (highs - lows).prod(1)
    if floor is not None:
        left = left[scores[left] > floor]
    while len(left):
        best, left = left[0], left[1:]
        yield int(best)
        sides = np.minimum(highs[best], highs[left]) - np.maximum(lows[best], lows[left])
        shared = sides.clip(0).prod(1)
        with np.errstate(invalid="ignore"):  # Two empty boxes give NaN, and both stay.
            left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]


@op("MaxRoiPool")
def pool_regions(
    x: Tensor, regions: Sequence[Sequence[float]], *, pooled_shape: Ints, spatial_scale: float
) -> Tensor:
    pooled = []
    for image, *corners in regions:
        scaled = np.array(corners, np.float32) * np.float32(spatial_scale)
        left, top, right, bottom = (int(n + math.copysign(0.5, n)) for n in scaled.tolist())
        rows = _pool_axis(x[int(image)], 1, top, bottom, pooled_shape[0])
        pooled.append(_pool_axis(rows, 2, left, right, pooled_shape[1]))
    return torch.stack(pooled) if pooled else x.new_zeros(0, x.shape[1], *pooled_shape)


def _pool_axis(x: Tensor, axis: int, first: int, last: int, bins: int) -> Tensor:
    """A bin that lies outside gives 0."""
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
    starts, ends = (
        (rounded + first).clip(0, x.shape[axis]).astype(int).tolist()
        for rounded in (np.floor(edges[:-1]), np.ceil(edges[1:]))
    )
    parts = [x.narrow(axis, start, end - start) for start, end in zip(starts, ends, strict=True)]
    return torch.stack([p.max(axis).values if p.shape[axis] else p.sum(axis) for p in parts], axis)


def _has_a_kernel(node: Node, specs: Specs) -> str | None:
    """The rest are left to the op's decomposition."""
    x, grid = (specs[name] for name in node.inputs)
    ranks = (4,) if node.attributes["mode"].endswith("cubic") else (4, 5)
    fits = (x.unknown_rank or len(x.shape) in ranks) and x.dtype == grid.dtype
    return None if fits else "of this rank or type"


@op("GridSample", check=_has_a_kernel)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Tensor:
    name = mode if mode == "nearest" else "bi" + mode.removeprefix("bi")
    return functional.grid_sample(x, grid, name, padding_mode, bool(align_corners))
