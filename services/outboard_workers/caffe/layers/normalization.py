"""Layers that rescale numbers by statistics of their neighbours."""

import math
from collections.abc import Sequence

import numpy as np

from outboard.caffe.v1.schema_pb2 import FillerParameter
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import (
    Affine,
    Bottoms,
    LayerType,
    Shape,
    Shapes,
    Site,
    Tops,
    aligned,
    as_image,
    canonical_axis,
    filler_or,
    require,
    require_image,
)
from outboard_workers.caffe.layers.onnx_builder import Value

_NVCAFFE_MIN_EPS = float(np.float32(1e-5))


class BatchNorm(LayerType):
    """Its blobs are the mean, the variance, and a factor by which both are to be divided.

    NVCaffe's may have a scale and a bias as well. That layer ignores the factor and
    use_global_stats, and has a floor under eps.
    """

    settings_field = "batch_norm_param"
    in_place = "safe"

    @property
    def fused(self) -> bool:
        fillers = map(self.settings.HasField, ("scale_filler", "bias_filler"))
        return bool(self.settings.scale_bias or any(fillers))

    @property
    def use_global_stats(self) -> bool:
        explicit = self.settings.HasField("use_global_stats") and not self.fused
        return bool(self.settings.use_global_stats if explicit else self.testing)

    @property
    def eps(self) -> float:
        return float(max(self.settings.eps, _NVCAFFE_MIN_EPS) if self.fused else self.settings.eps)

    @property
    def momentum(self) -> float:
        """What training leaves of the statistics at each step. 1: it applies them as they are."""
        frozen = self.settings.use_global_stats and not self.fused
        return 1.0 if frozen else float(self.settings.moving_average_fraction)

    def statistics(self, arrays: Sequence[Array]) -> tuple[Array, Array]:
        """The mean and the variance that it applies. A factor of 0 makes both 0."""
        factor = np.float32(1) if self.fused else arrays[2][0]
        with np.errstate(all="ignore"):
            inverse = 1 / factor if factor else factor
            return arrays[0] * inverse, arrays[1] * inverse

    def shapes(self, bottoms: Bottoms) -> Shapes:
        (bottom,) = bottoms
        require(
            self.fused or not any(spec.lr_mult for spec in self.layer.param[:3]),
            "its statistics are not learned, so each param needs lr_mult: 0",
        )
        channels = (bottom[canonical_axis(1, bottom)],)
        params: list[Shape] = [channels, channels, (1,), *[channels] * (2 * self.fused)]
        return Shapes([bottom], params, mixes_items=not self.use_global_stats)

    def fillers(self) -> list[FillerParameter]:
        zero, settings = FillerParameter(), self.settings
        return [zero, zero, zero, filler_or(settings, "scale_filler", 1), settings.bias_filler]

    def emit(self, site: Site) -> Tops:
        (x,), arrays = site.bottoms, site.arrays
        rank = len(x.shape)
        if not self.use_global_stats:
            axes = [axis for axis in range(rank) if axis != 1]
            centred = x - x.mean(axes)
            y = centred / ((centred * centred).mean(axes) + self.eps).op("Sqrt")
            if not self.fused:
                return y
            scale, bias = (site.param(i, aligned(arrays[i], 1, rank)) for i in (3, 4))
            return y * scale + bias
        if self.fused:
            scale, bias = site.param(3), site.param(4)
        else:
            scale, bias = (site.graph.constant(np.full_like(arrays[0], n)) for n in (1, 0))
        mean, variance = (site.param(*each) for each in enumerate(self.statistics(arrays)))
        return x.op(
            "BatchNormalization",
            scale,
            bias,
            mean,
            variance,
            epsilon=self.eps,
            momentum=self.momentum,
        )

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return math.prod(bottoms[0]) * (2 if self.use_global_stats else 5)

    def as_affine(self, arrays: Sequence[Array], bottom: Shape) -> Affine | str:
        if not self.use_global_stats:
            return "it uses each batch's own statistics"
        mean, variance = (each.astype(float) for each in self.statistics(arrays))
        gain, bias = arrays[3:] if self.fused else (1, 0)
        scale = gain / np.sqrt(variance + self.eps)
        return Affine(1, scale, bias - mean * scale)


class LRN(LayerType):
    settings_field = "lrn_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        require(self.settings.local_size % 2, "local_size must be odd")
        return Shapes([require_image(bottoms[0])])

    def emit(self, site: Site) -> Tops:
        (x,), settings = site.bottoms, self.settings
        size, alpha, beta = settings.local_size, float(settings.alpha), float(settings.beta)

        def local_mean(squares: Value, *kernel: int) -> Value:
            pads = [length // 2 for length in kernel] * 2
            return squares.op("AveragePool", kernel_shape=kernel, pads=pads, count_include_pad=1)

        if settings.norm_region == settings.WITHIN_CHANNEL:  # Caffe ignores k here.
            return x * (local_mean(x * x, size, size) * alpha + 1) ** -beta
        if alpha > 0 and beta > 0:  # onnxruntime takes no others.
            return x.op("LRN", size=size, alpha=alpha, beta=beta, bias=settings.k)
        means = local_mean((x * x).unsqueeze(1), size, 1, 1).squeeze(1)
        return x * (means * alpha + float(settings.k)) ** -beta

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        within = self.settings.norm_region == self.settings.WITHIN_CHANNEL
        return math.prod(bottoms[0]) * int(self.settings.local_size ** (1 + within) + 4)


class MVN(LayerType):
    settings_field = "mvn_param"
    in_place = "safe"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        return Shapes([as_image(bottoms[0])])

    def emit(self, site: Site) -> Tops:
        (x,), settings = site.bottoms, self.settings
        x = x.unsqueeze(*range(len(x.shape), 4))
        axes = range(1 if settings.across_channels else 2, 4)
        centred = x - x.mean(axes)
        if not settings.normalize_variance:
            return centred
        return centred / ((centred * centred).mean(axes).op("Sqrt") + float(settings.eps))

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return math.prod(bottoms[0]) * (5 if self.settings.normalize_variance else 2)


class Normalize(LayerType):
    """SSD's: to unit length, and then by a learned scale."""

    settings_field = "norm_param"
    in_place = "safe"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        channels = as_image(bottoms[0])[canonical_axis(1, bottoms[0])]
        return Shapes([bottoms[0]], [() if self.settings.channel_shared else (channels,)])

    def fillers(self) -> list[FillerParameter]:
        return [filler_or(self.settings, "scale_filler", 1)]

    def emit(self, site: Site) -> Tops:
        (x,), rank = site.bottoms, len(site.bottoms[0].shape)
        squares = (x * x).sum(range(1, rank) if self.settings.across_spatial else [1])
        length = (squares + float(self.settings.eps)).op("Sqrt")
        return x / length * site.param(0, aligned(site.arrays[0], 1, rank))

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return 4 * math.prod(bottoms[0])


class Softmax(LayerType):
    settings_field = "softmax_param"
    in_place = "safe"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        return Shapes([bottoms[0]], mixes_items=not canonical_axis(self.settings.axis, bottoms[0]))

    def emit(self, site: Site) -> Tops:
        (x,) = site.bottoms
        return x.op("Softmax", axis=canonical_axis(self.settings.axis, x.shape))

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return 3 * math.prod(bottoms[0])
