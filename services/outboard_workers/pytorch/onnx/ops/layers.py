"""Ops that are a network's layers, other than those that slide a window."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from outboard_workers.interchange.element_types import has_one_type
from outboard_workers.pytorch.onnx.ops.registry import op


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,  # noqa: N803
    transB: int,  # noqa: N803
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    if not a.is_floating_point():  # The factors may still be fractions.
        scaled = a @ b if alpha == 1 else alpha * (a @ b).double()
        return (scaled if c is None else scaled + (c if beta == 1 else beta * c.double())).to(
            a.dtype
        )
    if c is not None and a.ndim == 2:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if c is None or not beta else torch.add(product, c, alpha=beta)


@op("Softmax")
def softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.softmax(axis)


@op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    """PyTorch's own rounds the logarithm of a probability near 1 to 0."""
    y = x.log_softmax(axis)
    likely = y > -0.5  # At most one is.
    others = y.exp().masked_fill(likely, 0).sum(axis, True)
    return torch.where(likely, torch.log1p(-others.clamp(max=0.5)), y)


@op("Dropout", ignores=["seed"])
def dropout(
    x: Tensor,
    ratio: float | None = None,
    _mode: bool | None = None,
    *,
    training: bool,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    ratio = 0.5 if ratio is None else ratio
    if outputs == 1:
        return functional.dropout(x, ratio, training)
    scales = functional.dropout(torch.ones_like(x), ratio, training)
    return x * scales, scales > 0


@op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: Literal[0],
    training: bool,
) -> Tensor:
    """ONNX's momentum is what stays of the statistics. At 1, training applies them as they are."""
    learning = training and momentum < 1
    if not x.dtype == scale.dtype == mean.dtype:  # ONNX lets each have a type of its own.
        wide, scale, bias = (each.to(mean.dtype) for each in (x, scale, bias))
        y = functional.batch_norm(
            wide, mean, variance, scale, bias, learning, 1 - momentum, epsilon
        )
        return y.to(x.dtype)
    return functional.batch_norm(x, mean, variance, scale, bias, learning, 1 - momentum, epsilon)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@op("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int
) -> Tensor:
    repeats = x.shape[1] // len(scale)  # Before opset 21, both have a number for each group.
    scale, bias = scale.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@op("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y, mean, inverse_deviation = torch.native_layer_norm(x, shape, scale, bias, epsilon)
    else:
        y, mean, inverse_deviation = torch.native_layer_norm(x, shape, None, None, epsilon)
        y = y * scale if bias is None else y * scale + bias
    if x.dtype == torch.float64:  # ONNX keeps the statistics in float32.
        return y, mean.float(), inverse_deviation.float()
    return y, mean, inverse_deviation


@op("RMSNormalization", check=has_one_type)
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


@op("LpNormalization")
def unit_length(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    return functional.normalize(x, p, axis, eps=torch.finfo(x.dtype).tiny)


@op("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    # PyTorch's puts the longer half of an even window on the other side.
    squares = functional.pad(x.square().flatten(2), (0, 0, (size - 1) // 2, size // 2))
    means = functional.avg_pool2d(squares.unsqueeze(1), (size, 1), 1).view_as(x)
    return x * (bias + alpha * means) ** -beta
