"""Convolutions, over any number of axes."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from outboard.caffe.v1.schema_pb2 import FillerParameter
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import (
    Affine,
    Bottoms,
    LayerType,
    NotConvertibleError,
    Rearranging,
    Shape,
    Shapes,
    Site,
    Tops,
    absorbed,
    aligned,
    at_least,
    canonical_axis,
    require,
)
from outboard_workers.caffe.layers.onnx_builder import Value
from outboard_workers.caffe.layers.windows import Window, per_axis


class Sliding(LayerType, names=()):
    """The axes before ``axis`` are the batch, and those after it are spatial."""

    settings_field = "convolution_param"

    def windows(self, rank: int, axis: int) -> list[Window]:
        defaults = {"kernel_size": 0, "stride": 1, "pad": 0, "dilation": 1}
        return list(map(Window, *per_axis(self.settings, rank - axis - 1, **defaults)))

    def overhang(self, window: Window, size: int | None) -> int:
        """C++ division rounds toward zero, which lets a window overhang by less than a stride."""
        excess = 0 if size is None else window.extent - size - 2 * window.pad
        return excess if 0 < excess < window.stride else 0

    def top_size(self, window: Window, size: int) -> int:
        return window.places(size, self.overhang(window, size))

    def slid(self, bottom: Shape, axis: int, windows: Sequence[Window], channels: int) -> Shapes:
        sizes = bottom[axis + 1 :]
        top = (*bottom[:axis], channels, *map(self.top_size, windows, sizes))
        return Shapes([top], fixed_size=any(map(self.overhang, windows, sizes)))

    def slide(self, x: Value, op_type: str, operands: Sequence[Value], group: int) -> Value:
        axis = canonical_axis(self.settings.axis, x.shape)
        windows = self.windows(len(x.shape), axis)
        spatial = len(windows)
        ends = [
            w.pad + self.overhang(w, n) for w, n in zip(windows, x.shape[axis + 1 :], strict=True)
        ]
        batch = x if axis == 1 else x.reshape(-1, *x.sizes(axis))
        if not spatial:  # ONNX needs at least one spatial axis.
            windows, ends = [Window(1, 1, 0)], [0]
            batch, operands = batch.unsqueeze(2), [operands[0].unsqueeze(2), *operands[1:]]
        y = batch.op(
            op_type,
            *operands,
            kernel_shape=[w.kernel for w in windows],
            strides=[w.stride for w in windows],
            pads=[w.pad for w in windows] + ends,
            dilations=[w.dilation for w in windows],
            group=group,
        )
        y = y if spatial else y.squeeze(2)
        if axis == 1:
            return y
        y.shape = (None,) * (spatial + 2)
        return y.reshape(*x.sizes(0, axis), *y.sizes(1))


class Convolution(Sliding, names=("Convolution", "DepthwiseConvolution")):
    """The second name is a faster kernel for the same settings."""

    bottoms: ClassVar[int | range] = at_least(1)
    tops: ClassVar[int | range] = at_least(1)
    op_type: ClassVar[str] = "Conv"

    def outputs_and_group(self, channels: int) -> tuple[int, int]:
        return self.settings.num_output, self.settings.group

    def filters(self, channels: int, outputs: int, group: int) -> Shape:
        return outputs, channels // group

    def shapes(self, bottoms: Bottoms) -> Shapes:
        bottom = bottoms[0]
        require(len(self.layer.top) == len(bottoms), "it needs one top for each bottom")
        require(len(set(bottoms)) == 1, "its bottoms must all have one shape")
        axis = canonical_axis(self.settings.axis, bottom)
        channels = bottom[axis]
        outputs, group = self.outputs_and_group(channels)
        require(outputs, "num_output must be positive")
        require(
            group and channels % group == 0 and outputs % group == 0,
            f"group {group} must divide both its {channels} channels and its {outputs} outputs",
        )
        windows = self.windows(len(bottom), axis)
        weights = (*self.filters(channels, outputs, group), *(w.kernel for w in windows))
        shapes = self.slid(bottom, axis, windows, outputs)
        shapes.tops *= len(bottoms)
        shapes.params = [weights, *[(outputs,)] * self.settings.bias_term]
        return shapes

    def fillers(self) -> list[FillerParameter]:
        return [self.settings.weight_filler, self.settings.bias_filler]

    def emit(self, site: Site) -> Tops:
        operands = [site.param(index) for index in range(len(site.arrays))]
        _, group = self.outputs_and_group(len(site.arrays[0]))
        return [self.slide(x, self.op_type, operands, group) for x in site.bottoms]

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        # Each number of a top takes one filter, and in a deconvolution, each of a bottom.
        blobs = shapes.tops if self.op_type == "Conv" else bottoms
        return 2 * sum(map(math.prod, blobs)) * math.prod(shapes.params[0][1:])

    def absorb(self, arrays: Sequence[Array], affine: Affine, top: Shape) -> list[Array] | str:
        if affine.axis != canonical_axis(self.settings.axis, top):
            return "has its outputs on another axis"
        return absorbed(*self.by_output(arrays[0], affine.scale), arrays, affine)

    def by_output(self, weights: Array, scale: Array) -> tuple[Array, Array]:
        """Both, shaped so that each output's weights meet its scale."""
        return weights, aligned(scale, 0, weights.ndim)


class ConvolutionDepthwise(Convolution):
    """MobileNet's: one filter for each channel, whatever num_output and group say."""

    bottoms = tops = 1

    def outputs_and_group(self, channels: int) -> tuple[int, int]:
        return channels, channels


class Deconvolution(Convolution):
    op_type = "ConvTranspose"

    def overhang(self, window: Window, size: int | None) -> int:
        return 0

    def top_size(self, window: Window, size: int) -> int:
        return window.stride * (size - 1) + window.extent - 2 * window.pad

    def filters(self, channels: int, outputs: int, group: int) -> Shape:
        return channels, outputs // group

    def by_output(self, weights: Array, scale: Array) -> tuple[Array, Array]:
        group = self.settings.group
        grouped = weights.reshape(group, len(weights) // group, weights.shape[1], -1)
        return grouped, scale.reshape(group, 1, -1, 1)


class Im2col(Sliding, Rearranging):
    def shapes(self, bottoms: Bottoms) -> Shapes:
        (bottom,) = bottoms
        axis = canonical_axis(self.settings.axis, bottom)
        windows = self.windows(len(bottom), axis)
        return self.slid(bottom, axis, windows, bottom[axis] * math.prod(w.kernel for w in windows))

    def emit(self, site: Site) -> Tops:
        """A convolution whose filters each pick one place in the window."""
        (x,) = site.bottoms
        axis = canonical_axis(self.settings.axis, x.shape)
        kernel, channels = [w.kernel for w in self.windows(len(x.shape), axis)], x.shape[axis]
        if channels is None:
            raise NotConvertibleError("its number of channels varies")
        site.graph.make_room(channels * math.prod(kernel) ** 2)
        picks = np.tile(np.eye(math.prod(kernel), dtype=np.float32), (channels, 1))
        return self.slide(x, "Conv", [site.graph.constant(picks.reshape(-1, 1, *kernel))], channels)
