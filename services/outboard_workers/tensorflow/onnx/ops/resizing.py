"""Resize, by TFLite's own kernels where they agree with ONNX, and otherwise one axis at a time."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any, Unpack

import numpy as np
import tensorflow as tf

from outboard_workers.interchange.resizing import Sampling, Stretch, stretches, taps
from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.sizes import Tensor, along, is_known, same, vector
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Value

#: What the shared geometry needs of NumPy, for sizes that are not known until the model runs.
_TENSORS = SimpleNamespace(
    arange=tf.range,
    clip=lambda x, low, high: tf.minimum(tf.maximum(x, low), high),
    float32=partial(tf.cast, dtype=tf.float32),
    floor=tf.floor,
    int32=partial(tf.cast, dtype=tf.int32),
    max=partial(reduce, tf.maximum),
    min=partial(reduce, tf.minimum),
    where=tf.where,
)


@translates("Resize")
def resize(
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **sampling: Unpack[Sampling],
) -> Value:
    wanted = sizes.integers() if sizes else []
    changes = stretches(x.sizes(), _numbers(region), _numbers(scales), wanted, sampling, _TENSORS)
    for pair, channels in (((2, 3), 1), ((1, 2), 3)):
        if x.rank == 4 and changes and changes.keys() <= set(pair):
            both = [changes.get(axis) or Stretch(n := x.size(axis), n, 1.0) for axis in pair]
            if kernel := _kernel(sampling, both, x.tensor.dtype):
                order = (0, *pair, channels)
                return x.like(kernel(x.held(order), vector([each.new for each in both])), order)
    tensor = _interpolated(x.tensor, {x.place(a): each for a, each in changes.items()}, sampling)
    return Computed(tensor, x.order, {a: x.measure(a) for a in x.order if a not in changes})


def _numbers(value: Value | None) -> list[Any]:
    if isinstance(value, Constant):
        return list(map(float, value.array.ravel()))
    return list(tf.unstack(value.plain)) if value else []


def _is_whole(stretch: Stretch) -> bool:
    """Whether it is known to be by a whole factor."""
    if stretch.scale is None:
        return is_known(stretch.old, stretch.new) and stretch.new % stretch.old == 0
    return isinstance(stretch.scale, float) and stretch.scale.is_integer()


def _is_exact(stretch: Stretch) -> bool:
    """Whether the scale is the ratio of the sizes."""
    if stretch.scale is None or _is_whole(stretch):
        return True
    return stretch.is_known and stretch.old * stretch.scale == stretch.new


def _kernel(
    sampling: Sampling, changes: Sequence[Stretch], dtype: tf.DType
) -> Callable[[Tensor, Tensor], Tensor] | None:
    coordinates, images = sampling["coordinate_transformation_mode"], tf.compat.v1.image
    if coordinates == "tf_crop_and_resize" or not (dtype.is_floating or dtype == tf.uint8):
        return None
    centred, corners = "half_pixel" in coordinates, coordinates == "align_corners"
    if sampling["mode"] == "nearest":
        rounding = sampling["nearest_mode"]
        repeats = rounding.startswith("round") if centred else not corners and rounding == "floor"
        return images.resize_nearest_neighbor if repeats and all(map(_is_whole, changes)) else None
    if sampling["mode"] != "linear" or sampling.get("antialias") or dtype in (tf.float64, tf.uint8):
        return None
    if not (corners or all(map(_is_exact, changes))):
        return None
    if coordinates == "pytorch_half_pixel" and any(same(each.new, 1) for each in changes):
        return None
    return lambda image, sizes: tf.cast(
        images.resize_bilinear(image, sizes, corners, half_pixel_centers=centred), image.dtype
    )


def _interpolated(x: Tensor, changes: dict[int, Stretch], sampling: Sampling) -> Tensor:
    y = x if x.dtype.is_floating or sampling["mode"] == "nearest" else tf.cast(x, tf.float32)
    masks = []
    for place, stretch in changes.items():
        xp = np if stretch.is_known else _TENSORS
        found = taps(stretch, sampling, xp)
        terms = [tf.gather(y, xp.int32(each), axis=place) for each in found.places]
        if found.weights:
            shares = (along(tf.cast(each, y.dtype), place, y.shape.rank) for each in found.weights)
            terms = [term * share for term, share in zip(terms, shares, strict=True)]
        y = reduce(tf.add, terms)
        if found.outside is not None:
            masks.append(along(found.outside, place, y.shape.rank))
    for outside in masks:
        y = tf.where(outside, tf.cast(sampling["extrapolation_value"], y.dtype), y)
    if y.dtype != x.dtype:  # As in onnxruntime, only a filtered result is rounded.
        y = _TENSORS.clip(tf.round(y) if sampling.get("antialias") else y, x.dtype.min, x.dtype.max)
    return tf.cast(y, x.dtype)
