"""Pools. Those that TFLite has no kernel for are taken one axis at a time, from slices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal, Unpack

import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.windows import PoolGeometry, Window, has_one_divisor, sliding
from outboard_workers.tensorflow.onnx.ops.picking import bordered
from outboard_workers.tensorflow.onnx.ops.registry import padded, reduced, translates
from outboard_workers.tensorflow.onnx.ops.windows import image_pads, padding_of
from outboard_workers.tensorflow.onnx.sizes import Tensor, along, is_known, same, vector
from outboard_workers.tensorflow.onnx.values import Computed, Value, channels_last


@translates("GlobalAveragePool", "GlobalMaxPool")
def global_pool(x: Value, *, node: Node) -> Value:
    function = tf.reduce_max if node.op == "GlobalMaxPool" else tf.reduce_mean
    return reduced(function, x, range(2, x.rank))


@translates("MaxPool")
def max_pool(
    x: Value, *, storage_order: Literal[0, 1], node: Node, **geometry: Unpack[PoolGeometry]
) -> list[Value]:
    windows = sliding(x.shape, geometry, size_of=x.size)
    if any(node.outputs[1:]):
        return _largest_with_places(x, windows, storage_order)
    order = channels_last(x.rank)
    image, padding = x.held(order), padding_of(windows) if _has_kernel(windows) else None
    if not padding:
        image = _padded_for_max(image, windows, x.never_negative)
    if _has_kernel(windows):
        image = _pool(tf.nn.max_pool2d, image, windows, padding or "VALID")
    else:
        for axis, window in enumerate(windows, 1):
            image = reduce(tf.maximum, _taps(image, axis, window))
    y = x.like(image, order)
    y.never_negative = x.never_negative
    return [y]


@translates("AveragePool", check=has_one_divisor)
def average_pool(x: Value, *, count_include_pad: int, **geometry: Unpack[PoolGeometry]) -> Value:
    windows = sliding(x.shape, geometry, size_of=x.size)
    if (
        all(w.kernel == w.size and w.dilation == 1 for w in windows)
        and padding_of(windows) == "VALID"
    ):
        # XNNPACK takes this in int8, and no other average.
        return reduced(tf.reduce_mean, x, range(2, x.rank))
    order = channels_last(x.rank)
    image = x.held(order)
    if count_include_pad:  # Then the pads are part of the image.
        image = padded(image, image_pads([replace(window, overhang=0) for window in windows]))
        windows = [
            Window(size, w.kernel, w.stride, w.dilation, overhang=w.overhang)
            for size, w in zip(image.shape[1:], windows, strict=False)
        ]
    if _has_kernel(windows) and (padding := padding_of(windows)):
        return x.like(_pool(tf.nn.avg_pool2d, image, windows, padding), order)
    share = _share_inside(image, windows)
    image = padded(image, image_pads(windows))
    if _has_kernel(windows):
        return x.like(_pool(tf.nn.avg_pool2d, image, windows, "VALID") * (1 / share), order)
    for axis, window in enumerate(windows, 1):
        image = reduce(tf.add, _taps(image, axis, window)) / window.kernel
    return x.like(image / share, order)


def _has_kernel(windows: Sequence[Window]) -> bool:
    return len(windows) <= 2 and all(window.dilation == 1 for window in windows)


def _pool(
    function: Callable[..., Tensor], image: Tensor, windows: Sequence[Window], padding: str
) -> Tensor:
    if len(windows) == 1:
        row = Computed(image).unsqueezed([1]).tensor
        return Computed(_pool(function, row, [Window(), *windows], padding)).squeezed([1]).tensor
    return function(image, [w.kernel for w in windows], [w.stride for w in windows], padding)


def _padded_for_max(image: Tensor, windows: Sequence[Window], never_negative: bool) -> Tensor:
    """XNNPACK pads only with zeros, and the lowest number would ruin a range for int8."""
    pads = image_pads(windows)
    if never_negative:
        return padded(image, pads)
    # A window that reaches past the edge also holds the edge, which can be repeated.
    if all(
        w.dilation == 1 and is_known(*w.pads) and 0 <= min(w.pads) <= max(w.pads) < w.kernel
        for w in windows
    ):
        for axis, window in enumerate(windows, 1):
            image = bordered(image, axis, [0] * window.pads[0], [-1] * window.pads[1])
        return image
    return padded(image, pads, image.dtype.min)


def _taps(tensor: Tensor, axis: int, window: Window) -> list[Tensor]:
    """For each place in the kernel, what it sees along one axis, which is padded already."""
    offsets = range(0, window.extent, window.dilation)
    cuts = (slice(start, start + 1 - window.extent or None, window.stride) for start in offsets)
    return [tensor[(*[slice(None)] * axis, cut)] for cut in cuts]


def _share_inside(image: Tensor, windows: Sequence[Window]) -> Tensor:
    """How much of each window lies in the image."""
    share = tf.ones([], image.dtype)
    for axis, window in enumerate(windows, 1):
        if not all(same(pad, 0) for pad in window.pads):
            inside = padded(tf.ones([Computed(image).size(axis)], image.dtype), [window.pads])
            count = reduce(tf.add, _taps(inside, 0, window))
            share *= along(count / window.kernel, axis, image.shape.rank)
    return share


def _largest_with_places(x: Value, windows: Sequence[Window], column_major: int) -> list[Value]:
    """The last axis goes first, so that of equal numbers the earliest wins."""
    pads = [(0, 0), (0, 0), *(window.pads for window in windows)]
    order = [0, 1, *range(2, x.rank)[:: -1 if column_major else 1]]
    places = tf.reshape(tf.range(math.prod(x.sizes())), vector([*map(x.size, order)]))
    places = padded(Computed(places, tuple(order)).plain, pads)
    numbers = padded(x.plain, pads, x.tensor.dtype.min)
    for axis, window in reversed(list(enumerate(windows, 2))):
        taps = zip(_taps(numbers, axis, window), _taps(places, axis, window), strict=True)
        numbers, places = next(taps)
        for number, place in taps:
            numbers, places = tf.maximum(numbers, number), tf.where(number > numbers, place, places)
    return [Computed(numbers), Computed(tf.cast(places, tf.int64))]
