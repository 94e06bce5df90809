"""Layers that pick numbers or items."""

import math

import numpy as np

from outboard_workers.caffe.layers.base import (
    Bottoms,
    LayerType,
    Rearranging,
    Shapes,
    Site,
    Tops,
    at_least,
    canonical_axis,
    require,
    resized,
)
from outboard_workers.caffe.layers.onnx_builder import concat, product


class ArgMax(LayerType):
    settings_field = "argmax_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        settings, (bottom,) = self.settings, bottoms
        require(bottom, "its bottom is a scalar")
        if settings.HasField("axis"):
            axis = canonical_axis(settings.axis, bottom)
            candidates = bottom[axis]
            top = resized(bottom, axis, settings.top_k)
        else:
            candidates = math.prod(bottom[1:])
            top = (bottom[0], 1 + settings.out_max_val, settings.top_k, *[1] * (len(bottom) - 3))
        require(0 < settings.top_k <= candidates, f"top_k must be from 1 to {candidates}")
        return Shapes([top])

    def emit(self, site: Site) -> Tops:
        (x,), settings = site.bottoms, self.settings
        along_axis = settings.HasField("axis")
        axis = canonical_axis(settings.axis, x.shape) if along_axis else 1
        count = x.size(axis) if along_axis else product(x.sizes(1))
        candidates = x if along_axis else x.op("Flatten")
        # Of equal numbers Caffe takes the last, and ONNX the first.
        backwards = map(site.graph.sizes, ([-1], [np.iinfo(np.int64).min], [axis], [-1]))
        values, places = candidates.op("Slice", *backwards).top_k(settings.top_k, axis)
        if along_axis and settings.out_max_val:
            return values
        indices = (count - 1 - places).cast(np.float32)
        if along_axis:
            return indices
        rows = concat([indices, values] if settings.out_max_val else [indices], axis=1)
        return rows.reshape(0, *(size or 0 for size in site.top_shapes[0][1:]))

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return math.prod(bottoms[0])


class BatchReindex(Rearranging):
    bottoms = 2

    def shapes(self, bottoms: Bottoms) -> Shapes:
        require(bottoms[0], "its first bottom is a scalar")
        require(len(bottoms[1]) == 1, "its second bottom must have one axis")
        return Shapes([(*bottoms[1], *bottoms[0][1:])], mixes_items=True)

    def emit(self, site: Site) -> Tops:
        x, indices = site.bottoms
        return x.op("Gather", indices.cast(np.int64))


class Filter(Rearranging):
    """Keeps the items whose number in the last bottom is not 0. Until it has run, that is all."""

    bottoms = at_least(2)
    tops = at_least(1)

    def shapes(self, bottoms: Bottoms) -> Shapes:
        *blobs, selector = bottoms
        require(len(self.layer.top) == len(blobs), "it needs one top for each bottom but the last")
        require(
            selector and math.prod(selector[1:]) == 1 and all(b[:1] == selector[:1] for b in blobs),
            "its last bottom needs one number for each item of the others",
        )
        return Shapes(blobs, counted_axis=0, mixes_items=True)

    def emit(self, site: Site) -> Tops:
        *blobs, selector = site.bottoms
        wanted = selector.reshape(-1).cast(bool)
        return [x.op("Compress", wanted, axis=0) for x in blobs]
