"""Resize, one axis at a time. PyTorch's own has only some of ONNX's ways to place the samples."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from outboard.wire.tensors import Array
from outboard_workers.pytorch.onnx.ops.registry import Ints, op

Placing: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
]
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@op("Resize", ignores=["extrapolation_value"])
def resize(
    x: Tensor,
    _region: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Placing,
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    cubic_coeff_a: float,
    exclude_outside: int,
    antialias: Literal[0] = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
) -> Tensor:
    for axis, wanted in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        old = x.shape[axis]
        # In float32, as onnxruntime has it, so that a sample on a boundary falls on the same side.
        scale = np.float32(wanted) / np.float32(old if sizes else 1)
        if scale == 1:
            continue
        new = int(wanted if sizes else scale * np.float32(old))
        places = _places(coordinate_transformation_mode, old, new, scale)
        if mode == "nearest":
            x = _pick(x, axis, _ROUNDINGS[nearest_mode](places))
            continue
        taps = np.floor(places) + np.array(
            [[0], [1]] if mode == "linear" else [[-1], [0], [1], [2]]
        )
        distances = np.abs(taps - places)
        weights = 1 - distances if mode == "linear" else _cubic(distances, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < old)
            weights /= weights.sum(0)
        shares = x.new_tensor(weights).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis % x.ndim))
        terms = [_pick(x, axis, tap) * share for tap, share in zip(taps, shares, strict=True)]
        x = reduce(torch.add, terms)
    return x


def _places(placing: Placing, old: int, new: int, scale: np.float32) -> Array:
    """Where in the input each element of the output lies."""
    places: Array = np.arange(new, dtype=np.float32)
    if placing == "asymmetric":
        places = places / scale
    elif placing == "align_corners":
        places = places * (old - 1) / max(new - 1, 1)
    elif placing != "pytorch_half_pixel" or new > 1:
        shift = (old - new / scale) / 2 if placing == "half_pixel_symmetric" else 0
        places = (places + 0.5) / scale - 0.5 + shift
    return places


def _cubic(distances: Array, a: float) -> Array:
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = a * (((distances - 5) * distances + 8) * distances - 4)
    weights: Array = np.where(distances <= 1, near, far)
    return weights


def _pick(x: Tensor, axis: int, places: Array) -> Tensor:
    inside = places.clip(0, x.shape[axis] - 1).astype(np.int64)
    return x.index_select(axis, torch.tensor(inside, device=x.device))
