"""Layers that slide a window over their bottom."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from outboard.caffe.v1.schema_pb2 import ConvolutionParameter, LayerParameter, PoolingParameter
from outboard_workers.caffe.layers.registry import (
    Shape,
    Shapes,
    at_least,
    canonical_axis,
    layer_type,
    require,
)


@dataclass(frozen=True)
class Window:
    """The window along one axis."""

    kernel: int
    stride: int
    pad: int
    dilation: int = 1

    def __post_init__(self) -> None:
        require(self.kernel, "it needs a kernel size above 0")
        require(self.stride and self.dilation, "stride and dilation must be above 0")

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def convolved(self, size: int) -> int:
        room = size + 2 * self.pad - self.extent
        # C++ division rounds toward zero, which lets a window overhang by less than a stride.
        result = (room // self.stride if room >= 0 else -(-room // self.stride)) + 1
        require(result > 0, f"its kernel of {self.extent} does not fit in an input of {size}")
        return result

    def deconvolved(self, size: int) -> int:
        return self.stride * (size - 1) + self.extent - 2 * self.pad

    def pooled(self, size: int, round_up: bool, padded: bool) -> int:
        room = size + 2 * self.pad - self.kernel
        result = (-(-room // self.stride) if round_up else room // self.stride) + 1
        if padded and (result - 1) * self.stride >= size + self.pad:
            result -= 1  # The last window would start in the padding.
        require(result > 0, f"its kernel of {self.kernel} does not fit in an input of {size}")
        return result


@layer_type("Convolution", "Deconvolution", bottoms=at_least(1), tops=at_least(1))
def convolution(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings, bottom = layer.convolution_param, bottoms[0]
    require(len(layer.top) == len(bottoms), "it needs one top for each bottom")
    require(len(set(bottoms)) == 1, "its bottoms must all have one shape")
    axis = canonical_axis(settings.axis, bottom)
    channels, outputs, group = bottom[axis], settings.num_output, settings.group
    require(outputs, "num_output must be positive")
    require(
        group and channels % group == 0 and outputs % group == 0,
        f"group {group} must divide both its {channels} channels and its {outputs} outputs",
    )
    windows = _convolution_windows(settings, len(bottom) - axis - 1)
    if layer.type == "Convolution":
        sizes, filters = (
            map(Window.convolved, windows, bottom[axis + 1 :]),
            (outputs, channels // group),
        )
    else:
        sizes, filters = (
            map(Window.deconvolved, windows, bottom[axis + 1 :]),
            (channels, outputs // group),
        )
    weights = (*filters, *(window.kernel for window in windows))
    top = (*bottom[:axis], outputs, *sizes)
    return Shapes([top] * len(bottoms), [weights, *[(outputs,)] * settings.bias_term])


@layer_type("Im2col")
def image_to_columns(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    (bottom,) = bottoms
    axis = canonical_axis(layer.convolution_param.axis, bottom)
    windows = _convolution_windows(layer.convolution_param, len(bottom) - axis - 1)
    rows = bottom[axis] * math.prod(window.kernel for window in windows)
    return Shapes([(*bottom[:axis], rows, *map(Window.convolved, windows, bottom[axis + 1 :]))])


@layer_type("Pooling", tops=range(1, 3))
def pooling(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings, (bottom,) = layer.pooling_param, bottoms
    require(len(bottom) == 4, f"its bottom has shape {list(bottom)}, and needs 4 axes")
    require(len(layer.top) == 1 or settings.pool == settings.MAX, "only MAX has a second top")
    windows = _pooling_windows(settings, bottom[2:])
    padded = any(window.pad for window in windows)
    round_up = settings.round_mode == settings.CEIL
    sizes = (w.pooled(size, round_up, padded) for w, size in zip(windows, bottom[2:], strict=True))
    return Shapes([(*bottom[:2], *sizes)] * 2)


@layer_type("SPP")
def spatial_pyramid(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    (bottom,) = bottoms
    levels = layer.spp_param.pyramid_height
    require(len(bottom) == 4, f"its bottom has shape {list(bottom)}, and needs 4 axes")
    require(0 < levels < 32, "pyramid_height must be from 1 to 31")
    if levels == 1:
        return Shapes([(*bottom[:2], 1, 1)])
    cells = 0
    for bins in (1 << level for level in range(levels)):
        kernels = [-(-size // bins) for size in bottom[2:]]
        pads = [(k * bins - size + 1) // 2 for k, size in zip(kernels, bottom[2:], strict=True)]
        cells += math.prod(
            Window(kernel, kernel, pad).pooled(size, round_up=True, padded=any(pads))
            for kernel, pad, size in zip(kernels, pads, bottom[2:], strict=True)
        )
    return Shapes([(bottom[0], bottom[1] * cells)])


def _per_axis(
    settings: ConvolutionParameter | PoolingParameter, field: str, axes: int, default: int
) -> list[int]:
    """A setting given once, for each axis, or as NAME_h and NAME_w."""
    given = {descriptor.name: value for descriptor, value in settings.ListFields()}
    stem = field.removesuffix("_size")
    if f"{stem}_h" in given or f"{stem}_w" in given:
        require(field not in given, f"it has both {field} and {stem}_h or {stem}_w")
        require(axes == 2, f"{stem}_h and {stem}_w need two spatial axes")
        return [given.get(f"{stem}_h", 0), given.get(f"{stem}_w", 0)]
    value = given.get(field, default)
    values = [value] if isinstance(value, int) else list(value)
    require(len(values) in (1, axes), f"it has {len(values)} of {field} for {axes} spatial axes")
    return values * axes if len(values) == 1 else values


def _convolution_windows(settings: ConvolutionParameter, axes: int) -> list[Window]:
    defaults = {"kernel_size": 0, "stride": 1, "pad": 0, "dilation": 1}
    return list(map(Window, *(_per_axis(settings, k, axes, v) for k, v in defaults.items())))


def _pooling_windows(settings: PoolingParameter, sizes: Shape) -> list[Window]:
    defaults = {"kernel_size": 0, "stride": 1, "pad": 0}
    kernels, strides, pads = (_per_axis(settings, k, 2, v) for k, v in defaults.items())
    if settings.global_pooling:
        require(
            not any(kernels + pads) and strides == [1, 1],
            "global pooling takes no kernel size, pad or stride",
        )
        kernels = list(sizes)
    windows = list(map(Window, kernels, strides, pads))
    require(all(w.pad < w.kernel for w in windows), "its pad must be smaller than its kernel")
    return windows
