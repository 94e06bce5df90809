"""To and from whole numbers. ``interchange.quantized`` writes the other quantized ops in these."""

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from outboard_workers.interchange.quantized import obstacle
from outboard_workers.pytorch.base.arrays import to_torch
from outboard_workers.pytorch.onnx.ops.registry import op


@op("QuantizeLinear", check=obstacle)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = _dtype(output_dtype or TensorProto.UINT8) if zero is None else zero.dtype
    wide = _dtype(precision) if precision else torch.float32
    y = (x.to(wide) / _spread(scale.to(wide), x, axis, block_size)).float()
    y = y if dtype.is_floating_point else y.round()
    if zero is not None:
        y = y + _spread(zero.float(), x, axis, block_size)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if saturate or not dtype.is_floating_point:
        y = y.clamp(limits.min, limits.max)
    return y.to(dtype)


@op("DequantizeLinear", check=obstacle)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block_size)
    y = y * _spread(scale.float(), x, axis, block_size)
    return y.to(_dtype(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear")
def quantize_to_fit(x: Tensor) -> list[Tensor]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1.0)
    zero = (-low / scale).clamp(0, 255).round().to(torch.uint8)
    return [quantize(x, scale, zero, axis=0), scale, zero]


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, in a shape that broadcasts to ``x``."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if parameter.ndim > 1:  # A batch of matrices may have one for each row, or for each column.
        return parameter
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim))


def _dtype(code: int) -> torch.dtype:
    return to_torch(np.zeros((), helper.tensor_dtype_to_np_dtype(code))).dtype
