"""Resize, by TFLite's own kernels where they agree with ONNX, and otherwise one axis at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.registry import Ints
from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor, along, is_known, same, vector
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Value

#: The place in the input for each place ``at`` in the output, from the scale and the two sizes.
_COORDINATES: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda at, scale, old, new: (
        old / 2 * (1 - new / (scale * old)) + (at + 0.5) / scale - 0.5
    ),
    "pytorch_half_pixel": lambda at, scale, old, new: (
        ((at + 0.5) / scale - 0.5) * tf.minimum(new - 1, 1)
    ),
    "align_corners": lambda at, scale, old, new: at * (old - 1) / tf.maximum(new - 1, 1),
    "asymmetric": lambda at, scale, old, new: at / scale,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: -tf.floor(0.5 - at),
    "round_prefer_ceil": lambda at: tf.floor(at + 0.5),
    "floor": tf.floor,
    "ceil": tf.math.ceil,
}


@dataclass(frozen=True)
class _Stretch:
    """Of one axis."""

    old: Size
    new: Size
    #: None: it follows from the sizes.
    scale: Any = None

    @property
    def is_whole(self) -> bool:
        """Whether it is known to be by a whole factor."""
        if self.scale is None:
            return is_known(self.old, self.new) and self.new % self.old == 0
        return isinstance(self.scale, float) and self.scale.is_integer()

    @property
    def is_exact(self) -> bool:
        """Whether the scale is the ratio of the sizes."""
        if self.scale is None or self.is_whole:
            return True
        return is_known(self.new) and self.old * self.scale == self.new


@translates("Resize")
def resize(
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Literal[
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    ],
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    cubic_coeff_a: float,
    exclude_outside: int,
    axes: Ints = (),
    node: Node,
) -> Value:
    stretches = _stretches(x, [*map(x.axis, axes or range(x.rank))], scales, sizes)
    for pair, channels in (((2, 3), 1), ((1, 2), 3)):
        if x.rank == 4 and stretches and stretches.keys() <= set(pair):
            both = [stretches.get(axis) or _Stretch(n := x.size(axis), n, 1.0) for axis in pair]
            if kernel := _kernel(node.attributes, both):
                order = (0, *pair, channels)
                return x.like(kernel(x.held(order), vector([each.new for each in both])), order)
    tensor = x.tensor
    for axis, stretch in stretches.items():
        tensor = _interpolated(tensor, x.place(axis), stretch, node.attributes)
    return Computed(tensor, x.order, {a: x.measure(a) for a in x.order if a not in stretches})


def _stretches(
    x: Value, axes: list[int], scales: Value | None, sizes: Value | None
) -> dict[int, _Stretch]:
    """Of the axes that may change."""
    if sizes and sizes.shape != (0,):
        wanted = zip(axes, sizes.integers(), strict=True)
        return {a: _Stretch(x.size(a), new) for a, new in wanted if not same(x.size(a), new)}
    if not scales:
        raise ValueError("it has neither scales nor sizes")
    factors = scales.array.tolist() if isinstance(scales, Constant) else tf.unstack(scales.plain)
    stretches = {}
    for axis, scale in zip(axes, factors, strict=True):
        old, fixed = x.size(axis), isinstance(scale, float)
        if fixed and is_known(old):
            new = int(np.float32(old) * np.float32(scale))
        else:
            new = tf.cast(tf.cast(old, tf.float32) * scale, tf.int32)
        if not (fixed and scale == 1):
            stretches[axis] = _Stretch(old, new, scale)
    return stretches


def _kernel(
    attributes: Mapping[str, Any], stretches: list[_Stretch]
) -> Callable[[Tensor, Tensor], Tensor] | None:
    coordinates, images = attributes["coordinate_transformation_mode"], tf.compat.v1.image
    centred, corners = "half_pixel" in coordinates, coordinates == "align_corners"
    if attributes["mode"] == "nearest":
        rounding = attributes["nearest_mode"]
        repeats = rounding.startswith("round") if centred else not corners and rounding == "floor"
        whole = all(each.is_whole for each in stretches)
        return images.resize_nearest_neighbor if repeats and whole else None
    if attributes["mode"] != "linear" or not (corners or all(s.is_exact for s in stretches)):
        return None
    if coordinates == "pytorch_half_pixel" and any(same(each.new, 1) for each in stretches):
        return None
    return lambda image, sizes: tf.cast(
        images.resize_bilinear(image, sizes, corners, half_pixel_centers=centred), image.dtype
    )


def _interpolated(
    tensor: Tensor, place: int, stretch: _Stretch, attributes: Mapping[str, Any]
) -> Tensor:
    def at_places(places: Tensor) -> Tensor:
        inside = tf.minimum(tf.maximum(tf.cast(places, tf.int32), 0), stretch.old - 1)
        return tf.gather(tensor, inside, axis=place)

    old, new = (tf.cast(size, tf.float32) for size in (stretch.old, stretch.new))
    scale = new / old if stretch.scale is None else stretch.scale
    # A constant divisor would be turned into a factor, whose rounding moves places that tie.
    scale, new = (tf.where(old > 0, divisor, 1.0) for divisor in (scale, new))
    outputs = tf.cast(tf.range(stretch.new), tf.float32)
    at = _COORDINATES[attributes["coordinate_transformation_mode"]](outputs, scale, old, new)
    if attributes["mode"] == "nearest":
        return at_places(_ROUNDINGS[attributes["nearest_mode"]](at))
    if attributes["mode"] == "linear":
        taps = [tf.floor(at) + step for step in (0, 1)]
        weights = [1 - tf.abs(at - tap) for tap in taps]
    else:
        taps = [tf.floor(at) + step for step in (-1, 0, 1, 2)]
        weights = [_cubic(tf.abs(at - tap), attributes["cubic_coeff_a"]) for tap in taps]
        if attributes["exclude_outside"]:
            inside = (tf.cast((tap >= 0) & (tap < old), tf.float32) for tap in taps)
            weights = list(map(tf.multiply, weights, inside))
            weights = [weight / sum(weights) for weight in weights]
    return sum(
        at_places(tap) * along(tf.cast(weight, tensor.dtype), place, tensor.shape.rank)
        for tap, weight in zip(taps, weights, strict=True)
    )


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return tf.where(distance <= 1, near, far)
