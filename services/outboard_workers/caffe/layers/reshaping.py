"""Layers that join, cut, reorder or reduce blobs."""

import math
from collections.abc import Sequence
from itertools import pairwise

from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard_workers.caffe.layers.registry import (
    Shape,
    Shapes,
    at_least,
    canonical_axis,
    layer_type,
    require,
)


@layer_type("Concat", bottoms=at_least(1))
def concat(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings, first = layer.concat_param, bottoms[0]
    axis = settings.concat_dim if settings.HasField("concat_dim") else settings.axis
    axis = canonical_axis(axis, first)
    require(
        len({(len(shape), _with(shape, axis, 0)) for shape in bottoms}) == 1,
        f"its bottoms {[list(shape) for shape in bottoms]} may differ only on axis {axis}",
    )
    return Shapes([_with(first, axis, sum(shape[axis] for shape in bottoms))])


@layer_type("Slice", tops=at_least(1))
def slice_blob(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings, (bottom,), tops = layer.slice_param, bottoms, len(layer.top)
    axis = settings.slice_dim if settings.HasField("slice_dim") else settings.axis
    axis = canonical_axis(axis, bottom)
    size = bottom[axis]
    if not settings.slice_point:
        require(size % tops == 0, f"its {tops} tops do not divide an axis of {size}")
        return Shapes([_with(bottom, axis, size // tops)] * tops)
    lengths = [end - start for start, end in pairwise([0, *settings.slice_point, size])]
    require(len(lengths) == tops, f"its {tops} tops need {tops - 1} slice points")
    require(all(lengths[:-1]) and min(lengths) >= 0, f"its slice points must rise within {size}")
    return Shapes([_with(bottom, axis, length) for length in lengths])


@layer_type("Split", tops=at_least(1))
def split(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    return Shapes([bottoms[0]] * len(layer.top))


@layer_type("Silence", "HDF5Output", bottoms=at_least(1), tops=0)
def sink(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    return Shapes([])


@layer_type("Flatten")
def flatten(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    (bottom,) = bottoms
    start = canonical_axis(layer.flatten_param.axis, bottom)
    end = canonical_axis(layer.flatten_param.end_axis, bottom) + 1
    require(start <= end, "end_axis comes before axis")
    return Shapes([(*bottom[:start], math.prod(bottom[start:end]), *bottom[end:])])


@layer_type("Reshape")
def reshape(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    """In the new shape, 0 copies the bottom's size at that place, and -1 takes what is left."""
    settings, (bottom,) = layer.reshape_param, bottoms
    start = settings.axis if settings.axis >= 0 else len(bottom) + settings.axis + 1
    end = len(bottom) if settings.num_axes == -1 else start + settings.num_axes
    require(0 <= start <= end <= len(bottom), f"its axes are out of range for {list(bottom)}")
    top = [*bottom[:start], *settings.shape.dim, *bottom[end:]]
    for axis, size in enumerate(settings.shape.dim, start):
        if size == 0:
            top[axis] = bottom[canonical_axis(axis, bottom)]
    known = math.prod(size for size in top if size != -1)
    if top.count(-1) == 1 and known:
        top[top.index(-1)] = math.prod(bottom) // known
    require(math.prod(top) == math.prod(bottom), f"{list(bottom)} does not reshape to {top}")
    return Shapes([tuple(top)])


@layer_type("Crop", bottoms=2)
def crop(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    (bottom, reference), offsets = bottoms, list(layer.crop_param.offset) or [0]
    require(len(bottom) == len(reference), "its bottoms must have the same number of axes")
    start = canonical_axis(layer.crop_param.axis, bottom)
    axes = range(start, len(bottom))
    require(len(offsets) in (1, len(axes)), f"it has {len(offsets)} offsets for {len(axes)} axes")
    require(
        all(offsets[i % len(offsets)] + reference[a] <= bottom[a] for i, a in enumerate(axes)),
        f"{list(reference)} at offset {offsets} does not fit in {list(bottom)}",
    )
    return Shapes([(*bottom[:start], *reference[start:])])


@layer_type("Tile")
def tile(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    (bottom,), tiles = bottoms, layer.tile_param.tiles
    axis = canonical_axis(layer.tile_param.axis, bottom)
    require(tiles > 0, "tiles must be positive")
    return Shapes([_with(bottom, axis, bottom[axis] * tiles)])


@layer_type("Reduction")
def reduction(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    return Shapes([bottoms[0][: canonical_axis(layer.reduction_param.axis, bottoms[0])]])


@layer_type("ArgMax")
def arg_max(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings, (bottom,) = layer.argmax_param, bottoms
    if settings.HasField("axis"):
        axis = canonical_axis(settings.axis, bottom)
        candidates, top = bottom[axis], _with(bottom, axis, settings.top_k)
    else:
        require(bottom, "its bottom is a scalar")
        candidates = math.prod(bottom[1:])
        top = (bottom[0], 1 + settings.out_max_val, settings.top_k, *[1] * (len(bottom) - 3))
    require(0 < settings.top_k <= candidates, f"top_k must be from 1 to {candidates}")
    return Shapes([top])


@layer_type("BatchReindex", bottoms=2)
def batch_reindex(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    require(len(bottoms[1]) == 1, "its second bottom must have one axis")
    return Shapes([(*bottoms[1], *bottoms[0][1:])])


@layer_type("Filter", bottoms=at_least(2), tops=at_least(1))
def filter_items(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    """Until a forward pass has read the selector, the tops have their bottoms' shapes."""
    require(len(layer.top) == len(bottoms) - 1, "it needs one top for each bottom but the last")
    return Shapes(list(bottoms[:-1]))


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
