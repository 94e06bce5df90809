"""Ops on the bits of integers."""

from typing import Literal

import torch
from torch import Tensor

from outboard_workers.pytorch.onnx.ops.registry import element_type, op


@op("BitShift")
def shift(x: Tensor, counts: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    """A count that is negative, or as large as the type's width, shifts all the bits out."""
    wide, counts = x.long(), counts.long()
    fits = (counts >= 0) & (counts < 8 * x.itemsize)
    counts = counts.where(fits, 63)
    if direction == "LEFT":
        return (wide << counts).where(fits, 0).to(x.dtype)
    if x.dtype.is_signed:
        return (wide >> counts).to(x.dtype)
    copies_of_the_sign = (wide >> 63) << (63 - counts) << 1
    return ((wide >> counts) ^ copies_of_the_sign).where(fits, 0).to(x.dtype)


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(element_type(to))


@op("BitwiseNot")
def invert(x: Tensor) -> Tensor:
    return torch.bitwise_not(x)
