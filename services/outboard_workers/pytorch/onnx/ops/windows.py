"""Convolutions and pooling. ONNX pads each end of an axis apart, and PyTorch both alike."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from outboard_workers.pytorch.onnx.ops.registry import Ints, op

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


@dataclass(frozen=True, slots=True)
class Window:
    """Along one axis of an input."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def places(self, round_up: bool) -> int:
        slack = self.before + self.size + self.after - self.extent
        count = (slack + (self.stride - 1) * round_up) // self.stride + 1
        starts_outside = (count - 1) * self.stride >= self.before + self.size
        return count - (round_up and starts_outside)

    def overhang(self, round_up: bool) -> int:
        """How far past the padding the last window reaches."""
        reach = (self.places(round_up) - 1) * self.stride + self.extent
        return max(reach - self.before - self.size - self.after, 0)

    def sharing(self, padding: int, auto_pad: AutoPad) -> "Window":
        before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        return replace(self, before=before, after=padding - before)


def _windows(
    x: Tensor, kernel: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None
) -> list[Window]:
    rank = x.ndim - 2
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    columns = x.shape[2:], kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:]
    return [Window(*each) for each in zip(*columns, strict=True)]


def _auto_padded(windows: list[Window], auto_pad: AutoPad) -> list[Window]:
    if not auto_pad.startswith("SAME"):
        return windows
    return [
        w.sharing(max((w.size - 1) // w.stride * w.stride + w.extent - w.size, 0), auto_pad)
        for w in windows
    ]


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
    auto_pad: AutoPad,
    group: int,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    windows = _auto_padded(_windows(x, weight.shape[2:], strides, dilations, pads), auto_pad)
    both = [min(w.before, w.after) for w in windows]
    x = _pad(x, ((w.before - n, w.after - n) for w, n in zip(windows, both, strict=True)))
    return _convolve(x, weight, bias, windows, both, group)


@op("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    windows = _windows(x, weight.shape[2:], strides, dilations, pads)
    zeros = [0] * len(windows)
    extras = output_padding or zeros
    if output_shape or auto_pad.startswith("SAME"):
        sizes = (
            output_shape[-len(windows) :] if output_shape else [w.size * w.stride for w in windows]
        )
        for axis, (w, extra, size) in enumerate(zip(windows, extras, sizes, strict=True)):
            excess = w.stride * (w.size - 1) + w.extent + extra - size
            shared = w.sharing(max(excess, 0), auto_pad)
            windows[axis] = (
                replace(shared, after=excess - shared.before) if output_shape else shared
            )
    if all(w.before == w.after for w in windows):
        return _convolve(x, weight, bias, windows, [w.before for w in windows], group, extras)
    whole = _convolve(x, weight, None, windows, zeros, group, zeros)
    y = _pad(
        whole, ((-w.before, extra - w.after) for w, extra in zip(windows, extras, strict=True))
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * len(windows))


def _native_rounding(windows: Sequence[Window], round_up: bool) -> bool | None:
    """The ceil_mode with which PyTorch's own padding gives the same windows, if there is one."""
    if any(w.before > w.kernel // 2 or w.size < w.extent for w in windows):
        return None
    wanted = [w.places(round_up) for w in windows]
    for mode in (False, True):
        if wanted == [replace(w, after=w.before).places(mode) for w in windows]:
            return mode
    return None


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    ceil_mode: int,
    kernel_shape: Ints,
    storage_order: Literal[0],
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    windows = _auto_padded(_windows(x, kernel_shape, strides, dilations, pads), auto_pad)
    rounding, padding = _native_rounding(windows, bool(ceil_mode)), [w.before for w in windows]
    padded = x
    if rounding is None:
        lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        ends = ((w.before, w.after + w.overhang(bool(ceil_mode))) for w in windows)
        padded, padding = _pad(x, ends, lowest), [0] * len(windows)
    result: Tensor = getattr(functional, f"max_pool{len(windows)}d")(
        padded,
        kernel_shape,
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
    grown = zip(windows, padded.shape[2:], padding, strict=True)
    places = _pad(places, ((w.before - n, size - w.size - w.before + n) for w, size, n in grown))
    return y, places.flatten(2).gather(2, chosen.flatten(2)).view_as(chosen)


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    ceil_mode: int,
    count_include_pad: int,
    kernel_shape: Ints,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    windows = _auto_padded(_windows(x, kernel_shape, strides, dilations, pads), auto_pad)
    rounding = _native_rounding(windows, bool(ceil_mode))
    if rounding is not None and all(
        w.dilation == 1 and (w.before == w.after or not count_include_pad) for w in windows
    ):
        geometry = kernel_shape, [w.stride for w in windows], [w.before for w in windows]
        pool = getattr(functional, f"avg_pool{len(windows)}d")
        y: Tensor = pool(x, *geometry, rounding, bool(count_include_pad))
        return y

    def sums(planes: Tensor, padding: float) -> Tensor:
        planes = _pad(planes, ((w.before, w.after) for w in windows), padding)
        planes = _pad(planes, ((0, w.overhang(bool(ceil_mode))) for w in windows))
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
