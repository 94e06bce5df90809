"""Ops that read an image between its pixels, at places that the model computes."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Literal, TypeAlias

from outboard_workers.interchange.decompositions.symbols import INT64, Symbol, decomposes
from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.resizing import cubic_weights
from outboard_workers.interchange.translation import Ints, Specs, TranslationError
from outboard_workers.interchange.windows import sliding

#: Along one axis, the pixels that a sample reads: each one's place, as a float, and its weight.
_Taps: TypeAlias = list[tuple[Symbol, Symbol]]


@decomposes("GridSample", ranks=(4, 4))
def grid_sample(
    x: Symbol,
    grid: Symbol,
    *,
    align_corners: int,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Symbol:
    if x.rank != grid.rank or x.rank < 3:
        raise TranslationError(f"its input has rank {x.rank}, and its grid {grid.rank}")

    def taps(axis: int) -> _Taps:
        size, unit = x.size(axis).cast(grid.dtype), grid.pick(x.rank - 1 - axis, -1) + 1
        at = unit * (size - 1) * 0.5 if align_corners else (unit * size - 1) * 0.5

        def padded(place: Symbol) -> Symbol:
            if padding_mode == "reflection":
                place = (
                    _reflected(place, size - 1)
                    if align_corners
                    else _reflected(place + 0.5, size) - 0.5
                )
            return place if padding_mode == "zeros" else _clamped(place, size)

        if mode.endswith("cubic"):
            floor = at.apply("Floor")
            weights = cubic_weights(at - floor, -0.75)
            found = [(padded(floor + step), weight) for step, weight in enumerate(weights, -1)]
        elif mode == "nearest":
            found = [(padded(at).apply("Round"), at.like(1))]
        else:
            found = _linear(padded(at))
        return _zero_outside(found, size)

    images = x.counting(x.size(0), 0, x.rank - 1)
    y = _sampled(x, images, [taps(axis) for axis in range(2, x.rank)])
    return y.transposed(0, x.rank - 1, *range(1, x.rank - 1))


@decomposes("RoiAlign", ranks=(4, 2, 1))
def roi_align(
    x: Symbol,
    regions: Symbol,
    images: Symbol,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"],
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Symbol:
    """The samples' axes are the region, then a bin and a place in it, down and then across."""
    centred, taps, masks, counts = coordinate_transformation_mode == "half_pixel", [], [], []
    corners = regions * spatial_scale - 0.5 * centred
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (corners.pick(column - axis, 1).along(0, 5) for column in (1, 3))
        length = (end - start if centred else (end - start).at_least(1)) / bins
        count, most = length.like(sampling_ratio), x.constant(sampling_ratio)
        if sampling_ratio <= 0:  # Each region has a number of its own, and the rest are masked.
            count = length.apply("Ceil")
            some = count.reshaped(-1).apply("Concat", count.filled(1, 1), axis=0)
            most = some.reduced("ReduceMax", [0]).cast(INT64)
        step, size = x.counting(most, 2 + 2 * axis, 5).cast(x.dtype), x.size(2 + axis).cast(x.dtype)
        at = start + x.counting(bins, 1 + 2 * axis, 5).cast(x.dtype) * length
        at += (step + 0.5) * length / count.at_least(1)
        inside = ((at >= -1) & (at <= size) & (step < count)).cast(x.dtype)
        taps.append([(p.at_most(size - 1), w * inside) for p, w in _linear(_clamped(at, size))])
        masks.append(step < count.at_least(1))
        counts.append(count.at_least(1))
    if mode == "max":  # ONNX takes the largest of a sample's weighted pixels, and not their sum.
        y = _sampled(x, images.along(0, 5), taps, Symbol.at_least)
        y = y.where((masks[0] & masks[1]).unsqueezed(-1), -math.inf).reduced("ReduceMax", [2, 4])
    else:
        y = _sampled(x, images.along(0, 5), taps).reduced("ReduceSum", [2, 4])
        y /= (counts[0] * counts[1]).reshaped(-1, 1, 1, 1)
    return y.transposed(0, 3, 1, 2)


def _has_known_kernel(node: Node, specs: Specs) -> str | None:
    is_known = min(specs[node.inputs[1]].shape[2:], default=0) > 0
    return None if is_known else "with a kernel of unknown size"


@decomposes("DeformConv", ranks=(4, 4, 4, 1, 4), check=_has_known_kernel)
def deformable_convolution(
    x: Symbol,
    weights: Symbol,
    offsets: Symbol,
    bias: Symbol | None = None,
    mask: Symbol | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Ints = (),
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Symbol:
    """Samples what each place of the kernel sees, as channels, and convolves those 1 by 1."""
    windows = sliding(
        x.shape,
        {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides},
        weights.shape[2:],
    )
    if offsets.rank != x.rank or min(group, offset_group) < 1:
        raise TranslationError("its offsets or groups do not fit its input")
    count, area, sizes = len(windows), math.prod(weights.shape[2:]), offsets.sizes(2)
    items = x.size(0) * offset_group  # Each group of channels is sampled as an image of its own.
    shifts, taps = offsets.reshaped(items, area, count, *sizes), []
    for axis, w in enumerate(windows):
        cells = product(*(range(each.kernel) for each in windows))
        inside = x.constant([cell[axis] * w.dilation - w.before for cell in cells]).along(1, x.rank)
        at = (x.counting(sizes[axis], 2 + axis, x.rank) * w.stride + inside).cast(x.dtype)
        size = x.size(2 + axis).cast(x.dtype)
        taps.append(_zero_outside(_linear(at + shifts.pick(axis, 2)), size))
    parts = x.reshaped(items, x.size(1) / offset_group, *x.sizes(2))
    seen = _sampled(parts, x.counting(items, 0, x.rank), taps)
    if mask:
        seen *= mask.reshaped(items, area, *sizes, 1)
    seen = seen.transposed(0, x.rank, *range(1, x.rank))
    kernel = weights.apply("Flatten", axis=1).unsqueezed(*range(2, x.rank))
    columns = seen.reshaped(x.size(0), x.size(1) * area, *sizes)
    return columns.apply("Conv", kernel, *[bias] if bias else [], group=group)


def _sampled(
    x: Symbol,
    images: Symbol,
    taps: Sequence[_Taps],
    combine: Callable[[Symbol, Symbol], Symbol] = Symbol.__add__,
) -> Symbol:
    """The samples, with their channels last. ``images`` says which one each is from."""
    pixels = x.transposed(0, *range(2, 2 + len(taps)), 1).reshaped(-1, x.size(1))
    sizes = [x.size(2 + axis) for axis in range(len(taps))]
    indexed = [[(place.cast(INT64), weight) for place, weight in each] for each in taps]
    terms = []
    for corner in product(*indexed):
        row = images
        for size, (place, _) in zip(sizes, corner, strict=True):
            row = row * size + place
        weight = reduce(Symbol.__mul__, (each for _, each in corner))
        terms.append(pixels.pick(row) * weight.cast(x.dtype).unsqueezed(-1))
    return reduce(combine, terms)


def _linear(at: Symbol) -> _Taps:
    floor = at.apply("Floor")
    return [(floor, 1 - (at - floor)), (floor + 1, at - floor)]


def _zero_outside(taps: _Taps, size: Symbol) -> _Taps:
    """A place that is NaN is outside too."""
    tests = [(place >= 0) & (place < size) for place, _ in taps]
    return [(p.where(ok, 0), w.where(ok, 0)) for (p, w), ok in zip(taps, tests, strict=True)]


def _clamped(place: Symbol, size: Symbol) -> Symbol:
    return place.at_least(0).at_most(size - 1)


def _reflected(place: Symbol, span: Symbol) -> Symbol:
    """Back and forth between 0 and ``span``."""
    period = (span * 2).at_least(1)
    return abs(place - (place / period).apply("Round") * period)
