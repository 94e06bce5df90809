"""Layers that join, cut or reorder blobs."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from outboard.wire.tensors import MAX_RANK
from outboard_workers.caffe.layers.base import (
    Bottoms,
    LayerError,
    Rearranging,
    Shapes,
    Site,
    Tops,
    at_least,
    canonical_axis,
    require,
    resized,
)
from outboard_workers.caffe.layers.onnx_builder import concat


class Joining(Rearranging, names=()):
    #: The older name of its axis.
    old_axis: ClassVar[str]

    def axis(self, shape: Sequence[int | None]) -> int:
        settings, old = self.settings, self.settings.HasField(self.old_axis)
        require(not (old and settings.HasField("axis")), f"it has both axis and {self.old_axis}")
        return canonical_axis(getattr(settings, self.old_axis if old else "axis"), tuple(shape))

    @property
    def shares_memory(self) -> bool:
        return len(self.layer.bottom) == len(self.layer.top) == 1


class Concat(Joining):
    settings_field, old_axis = "concat_param", "concat_dim"
    bottoms = at_least(1)

    def shapes(self, bottoms: Bottoms) -> Shapes:
        axis = self.axis(bottoms[0])
        if len({(len(shape), resized(shape, axis, 0)) for shape in bottoms}) > 1:
            raise LayerError(
                f"its bottoms {[list(shape) for shape in bottoms]} may differ only on axis {axis}"
            )
        top = resized(bottoms[0], axis, sum(shape[axis] for shape in bottoms))
        return Shapes([top], mixes_items=axis == 0)

    def emit(self, site: Site) -> Tops:
        return concat(site.bottoms, self.axis(site.bottoms[0].shape))


class Slice(Joining):
    settings_field, old_axis = "slice_param", "slice_dim"
    tops = at_least(1)

    def shapes(self, bottoms: Bottoms) -> Shapes:
        (bottom,), points, tops = bottoms, self.settings.slice_point, len(self.layer.top)
        axis = self.axis(bottom)
        size = bottom[axis]
        if points:
            lengths = [end - start for start, end in pairwise([0, *points, size])]
            require(len(lengths) == tops, f"its {tops} tops need {tops - 1} slice points")
            require(all(lengths[:-1]) and min(lengths) >= 0, f"its points must rise within {size}")
        else:
            require(size % tops == 0, f"its {tops} tops do not divide an axis of {size}")
            lengths = [size // tops] * tops
        return Shapes([resized(bottom, axis, length) for length in lengths], mixes_items=axis == 0)

    def emit(self, site: Site) -> Tops:
        (x,), points = site.bottoms, list(self.settings.slice_point)
        axis = self.axis(x.shape)
        bounds: list[Any] = [0, *points, x.size(axis)] if points else []
        lengths = [site.graph.sizes(b - a for a, b in pairwise(bounds))] if points else []
        return x.ops("Split", [np.float32] * len(self.layer.top), *lengths, axis=axis)


class Viewing(Rearranging, names=()):
    in_place = "refused"
    shares_memory = True


class Split(Viewing):
    tops = at_least(1)

    def shapes(self, bottoms: Bottoms) -> Shapes:
        return Shapes([bottoms[0]] * len(self.layer.top))

    def emit(self, site: Site) -> Tops:
        return [site.bottoms[0]] * len(self.layer.top)


class Flatten(Viewing):
    settings_field = "flatten_param"

    def span(self, shape: Sequence[int | None]) -> tuple[int, int]:
        start, last = (
            canonical_axis(a, tuple(shape)) for a in (self.settings.axis, self.settings.end_axis)
        )
        require(start <= last + 1, "end_axis comes before axis")
        return start, last + 1

    def shapes(self, bottoms: Bottoms) -> Shapes:
        (bottom,) = bottoms
        start, end = self.span(bottom)
        return Shapes([(*bottom[:start], math.prod(bottom[start:end]), *bottom[end:])])

    def emit(self, site: Site) -> Tops:
        (x,) = site.bottoms
        start, end = self.span(x.shape)
        if (start, end) == (1, len(x.shape)):
            return x.op("Flatten")
        return x.reshape(*[0] * start, site.top_shapes[0][start] or -1, *x.sizes(end))


class Reshape(Viewing):
    """In the new shape, 0 copies the bottom's size at that place, and -1 takes what is left."""

    settings_field = "reshape_param"

    def span(self, rank: int) -> tuple[int, int]:
        axis, count = self.settings.axis, self.settings.num_axes
        start = axis if axis >= 0 else rank + axis + 1
        end = rank if count == -1 else start + count
        require(0 <= start <= end <= rank, f"its axes are out of range for a blob of {rank} axes")
        return start, end

    def shapes(self, bottoms: Bottoms) -> Shapes:
        (bottom,), sizes = bottoms, self.settings.shape.dim
        require(len(sizes) <= MAX_RANK, f"its shape has more than {MAX_RANK} axes")
        start, end = self.span(len(bottom))
        top = [*bottom[:start], *sizes, *bottom[end:]]
        for axis, size in enumerate(sizes, start):
            if size == 0:
                top[axis] = bottom[canonical_axis(axis, bottom)]
        require(top.count(-1) <= 1, "only one size of its shape may be -1")
        known = math.prod(size for size in top if size != -1)
        if -1 in top and known > 0 and math.prod(bottom) % known == 0:
            top[top.index(-1)] = math.prod(bottom) // known
        require(math.prod(top) == math.prod(bottom), f"{list(bottom)} does not reshape to {top}")
        return Shapes([tuple(top)])

    def emit(self, site: Site) -> Tops:
        (x,) = site.bottoms
        start, end = self.span(len(x.shape))
        return x.reshape(*[0] * start, *self.settings.shape.dim, *x.sizes(end))


class Overwritten(Rearranging, names=()):
    """No layer of Caffe's: its second bottom, after work in place on memory that it shares."""

    bottoms = 2

    def shapes(self, bottoms: Bottoms) -> Shapes:
        return Shapes([bottoms[1]])

    def emit(self, site: Site) -> Tops:
        content, before = site.bottoms
        return content.reshape(*before.sizes())


class Permute(Rearranging):
    """SSD's."""

    settings_field = "permute_param"

    def order(self, rank: int) -> list[int]:
        order = list(self.settings.order)
        order += [axis for axis in range(rank) if axis not in order]
        require(sorted(order) == list(range(rank)), f"{order} is no order for {rank} axes")
        return order

    def shapes(self, bottoms: Bottoms) -> Shapes:
        order = self.order(len(bottoms[0]))
        return Shapes([tuple(bottoms[0][axis] for axis in order)], mixes_items=order[:1] != [0])

    def emit(self, site: Site) -> Tops:
        (x,) = site.bottoms
        return x.op("Transpose", perm=self.order(len(x.shape))) if x.shape else x


class ShuffleChannel(Rearranging):
    """ShuffleNet's: deals the channels out from its groups in turn."""

    settings_field = "shuffle_channel_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        group, channels = self.settings.group, bottoms[0][canonical_axis(1, bottoms[0])]
        require(group and channels % group == 0, f"group must divide its {channels} channels")
        return Shapes([bottoms[0]])

    def emit(self, site: Site) -> Tops:
        (x,), group = site.bottoms, int(self.settings.group)
        channels, *rest = x.sizes(1)
        grouped = x.reshape(0, group, channels // group, *rest)
        dealt = grouped.op("Transpose", perm=[0, 2, 1, *range(3, 3 + len(rest))])
        return dealt.reshape(0, channels, *rest)


class Crop(Rearranging):
    settings_field = "crop_param"
    bottoms = 2

    def offsets(self, shape: Sequence[int | None]) -> dict[int, int]:
        axes = range(canonical_axis(self.settings.axis, tuple(shape)), len(shape))
        given = list(self.settings.offset) or [0]
        require(len(given) in (1, len(axes)), f"it has {len(given)} offsets for {len(axes)} axes")
        return {axis: given[index % len(given)] for index, axis in enumerate(axes)}

    def shapes(self, bottoms: Bottoms) -> Shapes:
        bottom, reference = bottoms
        require(len(bottom) == len(reference), "its bottoms must have the same number of axes")
        offsets = self.offsets(bottom)
        require(
            all(offset + reference[axis] <= bottom[axis] for axis, offset in offsets.items()),
            f"{list(reference)} at offsets {list(offsets.values())} does not fit in {list(bottom)}",
        )
        start = min(offsets)
        return Shapes([(*bottom[:start], *reference[start:])], mixes_items=start == 0)

    def emit(self, site: Site) -> Tops:
        x, reference = site.bottoms
        offsets = self.offsets(x.shape)
        ends = [reference.size(axis) + offset for axis, offset in offsets.items()]
        return x.slice(offsets, offsets.values(), ends)


class Tile(Rearranging):
    settings_field = "tile_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        (bottom,), tiles = bottoms, self.settings.tiles
        axis = canonical_axis(self.settings.axis, bottom)
        require(tiles > 0, "tiles must be positive")
        return Shapes([resized(bottom, axis, bottom[axis] * tiles)], mixes_items=axis == 0)

    def emit(self, site: Site) -> Tops:
        (x,) = site.bottoms
        axis = canonical_axis(self.settings.axis, x.shape)
        return x.op(
            "Tile", site.graph.sizes(resized((1,) * len(x.shape), axis, self.settings.tiles))
        )


class Silence(Rearranging, names=("Silence", "HDF5Output")):
    bottoms = at_least(1)
    tops = 0

    def shapes(self, bottoms: Bottoms) -> Shapes:
        return Shapes([])
