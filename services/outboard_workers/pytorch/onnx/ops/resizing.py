"""Resize, one axis at a time. PyTorch's own has only some of ONNX's ways to place the samples."""

from collections.abc import Sequence
from functools import reduce
from typing import Unpack

import torch
from torch import Tensor

from outboard.wire.tensors import Array
from outboard_workers.interchange.resizing import Sampling, stretches, taps
from outboard_workers.pytorch.onnx.ops.registry import Ints, op


@op("Resize")
def resize(
    x: Tensor,
    region: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    **sampling: Unpack[Sampling],
) -> Tensor:
    y = x if x.is_floating_point() or sampling["mode"] == "nearest" else x.float()
    masks = []
    for axis, stretch in stretches(
        x.shape, region or (), scales or (), sizes or (), sampling
    ).items():
        found = taps(stretch, sampling)
        terms = [y.index_select(axis, _along(each, y, y.ndim - 1).long()) for each in found.places]
        if found.weights:
            shares = (_along(each, y, axis).to(y.dtype) for each in found.weights)
            terms = [term * share for term, share in zip(terms, shares, strict=True)]
        y = reduce(torch.add, terms)
        if found.outside is not None:
            masks.append(_along(found.outside, y, axis))
    for outside in masks:
        y = y.masked_fill(outside, sampling["extrapolation_value"])
    if y.dtype != x.dtype:  # As in onnxruntime, only a filtered result is rounded.
        limits = torch.iinfo(x.dtype)
        y = (y.round() if sampling.get("antialias") else y).clamp(limits.min, limits.max)
    return y.to(x.dtype)


def _along(vector: Array, x: Tensor, axis: int) -> Tensor:
    return torch.tensor(vector, device=x.device).reshape(len(vector), *[1] * (x.ndim - 1 - axis))
