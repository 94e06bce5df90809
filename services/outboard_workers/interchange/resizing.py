"""Where Resize takes its samples, and how it weighs the pixels around each, along one axis.

It computes in float32, as onnxruntime does, so that a sample on a boundary falls on the same side.
``xp`` is NumPy, or a framework's functions of the same names for sizes that are not known yet.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np

from outboard_workers.interchange.translation import Ints, TranslationError
from outboard_workers.interchange.windows import Size

#: An antialiasing filter that shrinks an axis by more has too many taps to write one by one.
_MAX_SHRINKING = 1024
#: A place this near to halfway between two pixels is a tie that rounding has moved.
_TIE = 1e-6


class Sampling(TypedDict, total=False):
    """Resize's attributes."""

    antialias: Literal[0, 1]
    axes: Ints
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ]
    cubic_coeff_a: float
    exclude_outside: int
    extrapolation_value: float
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"]
    mode: Literal["nearest", "linear", "cubic"]
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@dataclass(frozen=True)
class Stretch:
    """Of one axis."""

    old: Size
    new: Size
    #: None: it follows from the sizes.
    scale: Any = None
    #: For tf_crop_and_resize, the part of the axis to take, from 0 to 1.
    region: tuple[Any, Any] = (0.0, 1.0)

    @property
    def is_known(self) -> bool:
        numbers = (self.old, self.new, self.scale, *self.region)
        return all(isinstance(each, int | float | None) for each in numbers)


@dataclass(frozen=True)
class Taps:
    """Each is a vector, with an element for each place in the result."""

    #: Where to read, inside the axis, as floats.
    places: list[Any]
    #: Of each of those. Nearest has none.
    weights: list[Any]
    #: For tf_crop_and_resize, which places get the extrapolation value.
    outside: Any = None


def stretches(
    old: Sequence[Size],
    region: Sequence[Any],
    scales: Sequence[Any],
    sizes: Sequence[Size],
    sampling: Sampling,
    xp: Any = np,
) -> dict[int, Stretch]:
    """Of the axes that may change."""
    axes = [axis % len(old) for axis in sampling.get("axes") or range(len(old))]
    crops = sampling["coordinate_transformation_mode"] == "tf_crop_and_resize"
    if len(sizes or scales) != len(axes) or (crops and len(region) != 2 * len(axes)):
        raise TranslationError(f"it needs scales or sizes, and any region, for {len(axes)} axes")
    olds, policy = [old[axis] for axis in axes], sampling.get("keep_aspect_ratio_policy", "stretch")
    if all(isinstance(each, int | float) for each in (*olds, *(sizes or scales))):
        xp = np
    if sizes and policy != "stretch":
        ratios = [xp.float32(n) / xp.float32(o) for n, o in zip(sizes, olds, strict=True)]
        scale = xp.min(ratios) if policy == "not_larger" else xp.max(ratios)
        scales = [float(scale) if xp is np else scale] * len(axes)
        sizes = [_whole(xp.float32(size) * scale + 0.5, xp) for size in olds]
    elif sizes:
        scales = [None] * len(axes)
    else:
        sizes = [_scaled(size, scale, xp) for size, scale in zip(olds, scales, strict=True)]
    found = {}
    for at, (axis, size, new, scale) in enumerate(zip(axes, olds, sizes, scales, strict=True)):
        part = (region[at], region[at + len(axes)]) if crops else (0.0, 1.0)
        is_whole = all(isinstance(each, float) for each in part) and part == (0, 1)
        is_same = new is size or (isinstance(new, int) and isinstance(size, int) and new == size)
        is_unscaled = scale is None or (isinstance(scale, float) and scale == 1)
        if not (is_whole and is_same and is_unscaled):
            found[axis] = Stretch(size, new, scale, part)
    return found


def taps(stretch: Stretch, sampling: Sampling, xp: Any = np) -> Taps:
    old, new = xp.float32(stretch.old), xp.float32(stretch.new)
    scale = new / old if stretch.scale is None else xp.float32(stretch.scale)
    placing = sampling["coordinate_transformation_mode"]
    at = _coordinates(placing, xp.float32(xp.arange(stretch.new)), old, new, scale, stretch, xp)
    outside = (at < 0) | (at > old - 1) if placing == "tf_crop_and_resize" else None
    if sampling["mode"] == "nearest":
        return Taps([xp.clip(_rounded(at, sampling["nearest_mode"], xp), 0, old - 1)], [], outside)
    floor, is_cubic = xp.floor(at), sampling["mode"] == "cubic"
    if is_filtered := bool(sampling.get("antialias")) and (squeeze := _squeeze(stretch)) < 1:
        first = math.floor(-(1 + is_cubic) / squeeze) + 1
        gaps = [abs(floor + step - at) * squeeze for step in range(first, 2 - first)]
        weights = [
            _cubic(gap, sampling["cubic_coeff_a"], xp) if is_cubic else xp.clip(1 - gap, 0, 1)
            for gap in gaps
        ]
    elif is_cubic:
        first, weights = -1, cubic_weights(at - floor, sampling["cubic_coeff_a"])
    else:
        first, weights = 0, [1 - (at - floor), at - floor]
    places = [floor + step for step in range(first, first + len(weights))]
    if sampling["exclude_outside"]:
        inside = (xp.float32((place >= 0) & (place < old)) for place in places)
        weights = [weight * each for weight, each in zip(weights, inside, strict=True)]
    if is_filtered or sampling["exclude_outside"]:
        total = sum(weights)
        weights = [weight / (total + xp.float32(abs(total) <= 0)) for weight in weights]
    return Taps([xp.clip(place, 0, old - 1) for place in places], weights, outside)


def cubic_weights(past: Any, a: float) -> list[Any]:
    """Of the four pixels around a place that lies so far past the second."""
    return [_far(past + 1, a), _near(past, a), _near(1 - past, a), _far(2 - past, a)]


def _near(gap: Any, a: float) -> Any:
    return ((a + 2) * gap - (a + 3)) * gap * gap + 1


def _far(gap: Any, a: float) -> Any:
    return a * (((gap - 5) * gap + 8) * gap - 4)


def _cubic(gap: Any, a: float, xp: Any) -> Any:
    return xp.where(gap <= 1, _near(gap, a), _far(xp.clip(gap, 1, 2), a))


def _coordinates(
    placing: str, at: Any, old: Any, new: Any, scale: Any, stretch: Stretch, xp: Any
) -> Any:
    """Where in the input each place of the result lies."""
    if placing in ("align_corners", "tf_crop_and_resize"):
        steps = xp.where(new > 1, new - 1, xp.float32(1))
        start, end = map(xp.float32, stretch.region)
        # TFLite's converter would turn a product with a constant 0 into an empty tensor.
        span = xp.where(new > 0, (end - start) * (old - 1), xp.float32(1))
        if placing == "align_corners":
            return at * span / steps
        return start * (old - 1) + xp.where(new > 1, at, at + 0.5) * span / steps
    # A framework would turn a constant divisor into a factor, whose rounding moves places that tie.
    scale = xp.where(old > 0, scale, xp.float32(1))
    if placing == "asymmetric":
        return at / scale
    centred = (at + 0.5) / scale - 0.5
    if placing == "half_pixel_symmetric":
        return old / 2 * (1 - new / (scale * old)) + centred
    return centred * xp.float32(new > 1) if placing == "pytorch_half_pixel" else centred


def _rounded(at: Any, mode: str, xp: Any) -> Any:
    if mode in ("floor", "ceil"):
        return xp.floor(at) if mode == "floor" else -xp.floor(-at)
    half = 0.5 + _TIE if mode == "round_prefer_floor" else 0.5 - _TIE
    return xp.floor(at) + xp.float32(at - xp.floor(at) > half)


def _squeeze(stretch: Stretch) -> float:
    """The scale, which decides how many pixels an antialiasing filter spans."""
    if not (stretch.is_known or isinstance(stretch.scale, float)):
        raise TranslationError("antialias needs a constant scale; give input_shapes")
    scale = float(stretch.new / stretch.old if stretch.scale is None else stretch.scale)
    if scale * _MAX_SHRINKING < 1:
        raise TranslationError(f"antialias shrinks an axis at most {_MAX_SHRINKING} times")
    return scale


def _scaled(size: Size, scale: Any, xp: Any) -> Size:
    if isinstance(scale, float):
        if not 0 < scale < math.inf:
            raise TranslationError("its scales must be positive")
        if scale == 1:
            return size
        xp = np if isinstance(size, int) else xp
    return _whole(xp.float32(size) * xp.float32(scale), xp)


def _whole(number: Any, xp: Any) -> Size:
    return int(number) if xp is np else xp.int32(number)
