"""Pooling layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outboard.caffe.v1.schema_pb2 import PoolingParameter
from outboard_workers.caffe.layers.base import (
    LOWEST,
    Bottoms,
    LayerType,
    NotConvertibleError,
    Shape,
    Shapes,
    Site,
    Tops,
    as_image,
    require,
    require_image,
)
from outboard_workers.caffe.layers.onnx_builder import Value, as_float, concat, product
from outboard_workers.caffe.layers.windows import Window, per_axis

_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Pool:
    """Caffe's pooling in ONNX's terms, which round down: rounding up is padding at the end."""

    windows: Sequence[Window]
    round_up: bool = True

    def __post_init__(self) -> None:
        require(
            all(w.pad < w.kernel for w in self.windows), "its pad must be below its kernel size"
        )

    def extra(self, window: Window, size: int | None = None) -> int:
        """The padding beyond ``pad`` that gives Caffe's size: at any size, or the least at one."""
        most = (window.stride - 1) * self.round_up
        if any(each.pad for each in self.windows):  # Then no window may start in the padding.
            most = min(most, window.kernel - 1 - window.pad)
        if size is None:
            return most
        reach = (window.places(size, most) - 1) * window.stride + window.kernel
        return max(reach - size - 2 * window.pad, 0)

    def top(self, bottom: Shape) -> Shape:
        sizes = (w.places(n, self.extra(w)) for w, n in zip(self.windows, bottom[2:], strict=True))
        return (*bottom[:2], *sizes)

    def emit(self, x: Value, method: int, with_mask: bool = False) -> list[Value]:
        pads = [window.pad for window in self.windows]
        extras = list(map(self.extra, self.windows, x.shape[2:]))
        ends = [pad + extra for pad, extra in zip(pads, extras, strict=True)]
        # With a stride above the kernel size, the last window may lie wholly outside.
        outside = any(end >= w.kernel for end, w in zip(ends, self.windows, strict=True))
        if method == PoolingParameter.STOCHASTIC:  # In TEST, each number is its own weight.
            squares, sums = (self._mean(_padded(v, [0, 0], ends)) for v in (x * x, x))
            return [squares / (sums + _TINY)]
        if method == PoolingParameter.AVE:
            return [self._average(x, pads, extras, outside)]
        if outside and with_mask:
            raise NotConvertibleError("it has a mask, and a window that lies outside its bottom")
        if outside:
            return [_padded(x, pads, ends, LOWEST).op("MaxPool", **self._geometry)]
        dtypes = [np.float32, np.int64][: 1 + with_mask]
        y, *indices = x.ops("MaxPool", dtypes, pads=pads + ends, **self._geometry)
        # ONNX counts places through the whole blob, and Caffe within one channel.
        return [y, *(i.op("Mod", product(x.sizes(2))).cast(np.float32) for i in indices)]

    @property
    def _geometry(self) -> dict[str, Any]:
        return {
            "kernel_shape": [window.kernel for window in self.windows],
            "strides": [window.stride for window in self.windows],
        }

    def _mean(self, x: Value, **attributes: Any) -> Value:
        return x.op("AveragePool", **self._geometry, **attributes)

    def _average(self, x: Value, pads: list[int], extras: list[int], outside: bool) -> Value:
        """The divisor counts ``pad``, and not what rounding up adds."""
        if not any(extras):
            return self._mean(x, pads=pads + pads, count_include_pad=int(any(pads)))
        if not outside:
            return self._mean(_padded(x, pads, pads), pads=[0, 0, *extras])
        y = self._mean(_padded(x, [0, 0], extras))
        for window, size, extra, shape in zip(
            self.windows, x.sizes(2), extras, [(-1, 1), (-1,)], strict=True
        ):
            count = (size + extra - window.kernel) // window.stride + 1
            starts = x.graph.constant(x.graph.count_to(count)) * window.stride
            inside = (as_float(size) - starts).op("Min", window.kernel)
            y = y / (inside / window.kernel).reshape(*shape)
        return y


def _padded(x: Value, before: list[int], after: list[int], number: float = 0) -> Value:
    if not any(before + after):
        return x
    return x.op("Pad", x.graph.sizes([0, 0, *before, 0, 0, *after]), number or None)


class Pooling(LayerType):
    settings_field = "pooling_param"
    tops = range(1, 3)

    def pool(self, sizes: Sequence[int | None]) -> Pool:
        settings = self.settings
        kernels, strides, pads = per_axis(settings, 2, kernel_size=0, stride=1, pad=0)
        require(settings.HasField("pad_h") == settings.HasField("pad_w"), "pad_h needs pad_w too")
        if settings.global_pooling:
            sized = any(map(settings.HasField, ("kernel_size", "kernel_h", "kernel_w")))
            require(
                not (sized or any(pads)) and strides == [1, 1],
                "global pooling takes no kernel size, pad or stride",
            )
            kernels = [size or 0 for size in sizes]
        require(settings.pool != settings.STOCHASTIC or not any(pads), "STOCHASTIC takes no pad")
        rounds_up = (settings.round_mode == settings.CEIL, settings.ceil_mode)
        if settings.HasField("round_mode") and settings.HasField("ceil_mode"):
            require(len(set(rounds_up)) == 1, "its round_mode and ceil_mode disagree")
        return Pool(list(map(Window, kernels, strides, pads)), all(rounds_up))

    def shapes(self, bottoms: Bottoms) -> Shapes:
        settings, bottom = self.settings, require_image(bottoms[0])
        masked = len(self.layer.top) == 2
        require(not masked or settings.pool == settings.MAX, "only MAX has a second top")
        fixed_size = settings.global_pooling and (masked or settings.pool == settings.STOCHASTIC)
        return Shapes([self.pool(bottom[2:]).top(bottom)] * 2, fixed_size=fixed_size)

    def emit(self, site: Site) -> Tops:
        (x,), settings, masked = site.bottoms, self.settings, len(self.layer.top) == 2
        if settings.pool == settings.STOCHASTIC:
            self.require_testing()
        elif settings.global_pooling and not masked:
            return x.op("GlobalMaxPool" if settings.pool == settings.MAX else "GlobalAveragePool")
        return self.pool(x.shape[2:]).emit(x, settings.pool, masked)

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        windows = self.pool(bottoms[0][2:]).windows
        return math.prod(shapes.tops[0]) * math.prod(window.kernel for window in windows)


class SPP(LayerType):
    """Pools into 1, 4, 16 and more bins, so its kernels follow from its bottom's size."""

    settings_field = "spp_param"

    def pools(self, sizes: Sequence[int | None]) -> list[Pool]:
        def window(size: int, bins: int) -> Window:
            kernel = -(-size // bins)
            return Window(kernel, kernel, (kernel * bins - size + 1) // 2)

        levels = range(self.settings.pyramid_height)
        return [Pool([window(size or 0, 1 << level) for size in sizes]) for level in levels]

    def shapes(self, bottoms: Bottoms) -> Shapes:
        bottom = require_image(bottoms[0])
        require(0 < self.settings.pyramid_height < 32, "pyramid_height must be from 1 to 31")
        tops = [pool.top(bottom) for pool in self.pools(bottom[2:])]
        flat = (bottom[0], sum(math.prod(top[1:]) for top in tops))
        return Shapes([flat if tops[1:] else tops[0]], fixed_size=True)

    def emit(self, site: Site) -> Tops:
        (x,) = site.bottoms
        levels = [pool.emit(x, self.settings.pool)[0] for pool in self.pools(x.shape[2:])]
        return concat([level.op("Flatten") for level in levels], axis=1) if levels[1:] else levels

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return math.prod(bottoms[0]) * int(self.settings.pyramid_height)


class ROIPooling(LayerType):
    """Fast R-CNN's. A region is an item's number, and then two corners."""

    settings_field = "roi_pooling_param"
    bottoms = 2

    def shapes(self, bottoms: Bottoms) -> Shapes:
        regions = as_image(bottoms[1])
        sizes = self.settings.pooled_h, self.settings.pooled_w
        require(all(sizes), "pooled_h and pooled_w must be positive")
        require(self.settings.spatial_scale > 0, "spatial_scale must be positive")
        require(math.prod(regions[1:]) == 5, "its second bottom needs five numbers for each region")
        return Shapes([(regions[0], require_image(bottoms[0])[1], *sizes)], mixes_items=True)

    def emit(self, site: Site) -> Tops:
        (x, regions), settings = site.bottoms, self.settings
        return x.op(
            "MaxRoiPool",
            regions if len(regions.shape) == 2 else regions.reshape(-1, 5),
            pooled_shape=[settings.pooled_h, settings.pooled_w],
            spatial_scale=settings.spatial_scale,
        )
