"""Convolutions and pooling. ONNX pads each end of an axis apart, and PyTorch both alike."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, Unpack

import torch
from torch import Tensor
from torch.nn import functional

from outboard_workers.interchange.windows import (
    Geometry,
    PoolGeometry,
    TransposedGeometry,
    Window,
    has_one_divisor,
    sliding,
    transposed,
)
from outboard_workers.pytorch.onnx.ops.registry import Ints, op


def _pad(x: Tensor, ends: Iterable[tuple[int, int]], value: float = 0) -> Tensor:
    amounts = [amount for pair in reversed(list(ends)) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    windows: Sequence[Window],
    padding: Ints,
    group: int = 1,
    output_padding: Ints | None = None,
) -> Tensor:
    """Transposed, if it has ``output_padding``."""
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    if output_padding is None:
        function = getattr(functional, f"conv{len(windows)}d")
        y: Tensor = function(x, weight, bias, strides, padding, dilations, group)
    else:
        function = getattr(functional, f"conv_transpose{len(windows)}d")
        y = function(x, weight, bias, strides, padding, output_padding, group, dilations)
    return y


@op("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    **geometry: Unpack[Geometry],
) -> Tensor:
    windows = sliding(x.shape, geometry, weight.shape[2:])
    both = [min(w.before, w.after) for w in windows]
    x = _pad(x, ((w.before - n, w.after - n) for w, n in zip(windows, both, strict=True)))
    return _convolve(x, weight, bias, windows, both, group)


@op("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    **geometry: Unpack[TransposedGeometry],
) -> Tensor:
    windows = transposed(x.shape, geometry, weight.shape[2:])
    if all(0 <= w.before - w.after < w.stride for w in windows):
        extras = [w.before - w.after for w in windows]
        return _convolve(x, weight, bias, windows, [w.before for w in windows], group, extras)
    zeros = [0] * len(windows)
    whole = _convolve(x, weight, None, windows, zeros, group, zeros)
    y = _pad(whole, ((-w.before, -w.after) for w in windows))
    return y if bias is None else y + bias.reshape(-1, *[1] * len(windows))


def _native_rounding(x: Tensor, windows: Sequence[Window]) -> bool | None:
    """The ceil_mode with which PyTorch's own padding gives the same windows, if there is one."""
    axes = list(zip(windows, x.shape[2:], strict=True))
    if any(w.before > w.kernel // 2 or size < w.extent for w, size in axes):
        return None
    wanted = [w.places(size) for w, size in axes]
    even = [(replace(w, after=w.before, overhang=0), size) for w, size in axes]
    if wanted == [w.places(size) for w, size in even]:
        return False
    return wanted == [w.rounded_up().places(size) for w, size in even] or None


@op("MaxPool")
def max_pool(
    x: Tensor, *, storage_order: Literal[0, 1], outputs: int, **geometry: Unpack[PoolGeometry]
) -> Tensor | tuple[Tensor, Tensor]:
    windows = sliding(x.shape, geometry)
    rounding, padding = _native_rounding(x, windows), [w.before for w in windows]
    padded = x
    if rounding is None:
        lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        padded, padding = _pad(x, (w.pads for w in windows), lowest), [0] * len(windows)
    result: Tensor = getattr(functional, f"max_pool{len(windows)}d")(
        padded,
        [w.kernel for w in windows],
        [w.stride for w in windows],
        padding,
        [w.dilation for w in windows],
        ceil_mode=bool(rounding),
        return_indices=outputs > 1,
    )
    if outputs == 1:
        return result
    y, chosen = result  # PyTorch counts places within a padded channel, and ONNX through all of x.
    places = torch.arange(x.numel(), device=x.device).view(x.shape)
    if storage_order:  # Each channel is counted from its first axis on.
        backwards = places.view(*x.shape[:2], *x.shape[:1:-1])
        places = backwards.permute(0, 1, *range(x.ndim - 1, 1, -1))
    if rounding is None:
        places = _pad(places, (w.pads for w in windows))
    return y, places.flatten(2).gather(2, chosen.flatten(2)).view_as(chosen)


@op("AveragePool", check=has_one_divisor)
def average_pool(x: Tensor, *, count_include_pad: int, **geometry: Unpack[PoolGeometry]) -> Tensor:
    windows = sliding(x.shape, geometry)
    rounding, kernel_shape = _native_rounding(x, windows), [w.kernel for w in windows]
    if rounding is not None and all(
        w.dilation == 1 and (w.before == w.after or not count_include_pad) for w in windows
    ):
        sizes = kernel_shape, [w.stride for w in windows], [w.before for w in windows]
        pool = getattr(functional, f"avg_pool{len(windows)}d")
        y: Tensor = pool(x, *sizes, rounding, bool(count_include_pad))
        return y

    def sums(planes: Tensor, padding: float) -> Tensor:
        planes = _pad(planes, ((w.before, w.after) for w in windows), padding)
        planes = _pad(planes, ((0, w.overhang) for w in windows))
        return _convolve(planes, x.new_ones(1, 1, *kernel_shape), None, windows, [0] * len(windows))

    counts = sums(x.new_ones(1, 1, *x.shape[2:]), count_include_pad)
    means = sums(x.reshape(-1, 1, *x.shape[2:]), 0) / counts
    return means.reshape(*x.shape[:2], *means.shape[2:])


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    # Not amax, which would share the gradient among equal numbers, as no pooling does.
    return x.flatten(2).max(2).values.reshape(*x.shape[:2], *[1] * (x.ndim - 2))
