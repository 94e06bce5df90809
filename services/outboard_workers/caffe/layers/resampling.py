"""The forks' layers that change an image's size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from outboard_workers.caffe.layers.base import (
    Bottoms,
    LayerType,
    NotInferableError,
    Rearranging,
    Shapes,
    Site,
    Tops,
    require,
    require_image,
)
from outboard_workers.caffe.layers.onnx_builder import product


class Interp(LayerType):
    """DeepLab's and PSPNet's: bilinear, with the corners aligned. A negative pad crops."""

    settings_field = "interp_param"
    bottoms = range(1, 3)

    def top_sizes(self, cropped: Sequence[Any], reference: Sequence[Any]) -> Sequence[Any]:
        """As in DeepLab 2, one factor comes before height and width, those before both factors,
        and all before a second bottom. Other forks refuse to be given several.
        """
        settings, has = self.settings, self.settings.HasField
        factors = has("zoom_factor") + has("shrink_factor")
        if has("height") and has("width") and factors != 1:
            return settings.height, settings.width
        if not factors:
            require(
                reference,
                "it needs zoom_factor or shrink_factor, height with width, or a second bottom",
            )
            return reference
        zoom, shrink = settings.zoom_factor, settings.shrink_factor
        require(min(zoom, shrink) >= 1, "zoom_factor and shrink_factor must be positive")
        return [(size - 1) // shrink * zoom + 1 for size in cropped]

    def shapes(self, bottoms: Bottoms) -> Shapes:
        bottom, settings = require_image(bottoms[0]), self.settings
        require(max(settings.pad_beg, settings.pad_end) <= 0, "its pads must not be positive")
        cropped = [size + settings.pad_beg + settings.pad_end for size in bottom[2:]]
        sizes = self.top_sizes(cropped, require_image(bottoms[1])[2:] if bottoms[1:] else ())
        require(min(*cropped, *sizes) > 0, "its heights and widths must be positive")
        return Shapes([(*bottom[:2], *sizes)])

    def emit(self, site: Site) -> Tops:
        (x, *reference), start, end = site.bottoms, -self.settings.pad_beg, -self.settings.pad_end
        ends: list[Any] = [size - end for size in x.sizes(2)]
        cropped = [size - start for size in ends]
        sizes = self.top_sizes(cropped, reference[0].sizes(2) if reference else ())
        return (x.slice([2, 3], [start, start], ends) if start or end else x).op(
            "Resize",
            None,
            None,
            site.graph.sizes([*x.sizes(0, 2), *sizes]),
            mode="linear",
            coordinate_transformation_mode="align_corners",
        )

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return 8 * math.prod(shapes.tops[0])


class Upsample(Rearranging):
    """With one bottom, YOLO's, which repeats numbers. With two, SegNet's, which undoes a MAX
    pooling by its mask.
    """

    settings_field = "upsample_param"
    bottoms = range(1, 3)

    def scale(self, default: int) -> int:
        scale = self.settings.scale if self.settings.HasField("scale") else float(default)
        require(scale >= 1 and scale.is_integer(), "scale must be a positive integer")
        return int(scale)

    def unpooled(self, sizes: Sequence[Any]) -> Sequence[Any]:
        settings, has = self.settings, self.settings.HasField
        if has("upsample_h") and has("upsample_w"):
            return settings.upsample_h, settings.upsample_w
        scales = [self.scale(default=2)] * 2
        if has("scale_h") or has("scale_w"):
            require(not has("scale"), "it has both scale and scale_h or scale_w")
            scales = [settings.scale_h, settings.scale_w]
        trims = [int(settings.pad_out_h), int(settings.pad_out_w)]
        require(min(scales) > 1, "its scales must be above 1")
        require(
            all(s == 2 for s, t in zip(scales, trims, strict=True) if t), "pad_out needs scale 2"
        )
        return [n * scale - trim for n, scale, trim in zip(sizes, scales, trims, strict=True)]

    def shapes(self, bottoms: Bottoms) -> Shapes:
        bottom = require_image(bottoms[0])
        if bottoms[1:]:
            require(bottom == bottoms[1], "its mask must have the shape of its first bottom")
            return Shapes([(*bottom[:2], *self.unpooled(bottom[2:]))])
        others = [field.name for field, _ in self.settings.ListFields() if field.name != "scale"]
        if others or not self.settings.HasField("scale"):  # The forks have no common default.
            raise NotInferableError("with one bottom it takes a scale, and nothing else")
        return Shapes([(*bottom[:2], *(size * self.scale(default=1) for size in bottom[2:]))])

    def emit(self, site: Site) -> Tops:
        x, *mask = site.bottoms
        if not mask:
            scales = np.array([1, 1, *[self.scale(default=1)] * 2])
            corner = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return x.op("Resize", None, scales, mode="nearest", **corner)
        sizes = self.unpooled(x.sizes(2))
        canvas = site.graph.full([*x.sizes(0, 2), product(sizes)], 0)
        places = mask[0].reshape(0, 0, -1).cast(np.int64)
        return canvas.op("ScatterElements", places, x.reshape(0, 0, -1), axis=2).reshape(
            0, 0, *sizes
        )
