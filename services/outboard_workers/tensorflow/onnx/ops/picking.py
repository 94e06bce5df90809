"""Moves elements about with the few ops that XNNPACK and the GPU delegate both take.

Those are a slice with no stride, a reshape, a concatenation and a transpose, of four axes at most.
A gather, a stride or a mirrored pad would go to the CPU, and split the model there.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from outboard_workers.tensorflow.onnx.sizes import Size, Tensor, reshape
from outboard_workers.tensorflow.onnx.values import Computed

_MAX_RANK = 4
#: A last axis up to this long is moved forward to be cut, as a slice would copy number by number.
_MAX_INTERLEAVED = 4


def picked(tensor: Tensor, axis: int, places: range) -> Tensor:
    """The elements at these places, which ascend, along an axis of a known size."""
    shape, count = tensor.shape.as_list(), len(places)
    size, step = shape[axis], places.step if count > 1 else 1
    if count == size:
        return tensor
    if count == 1 and axis == len(shape) - 1 >= _MAX_RANK and size <= _MAX_INTERLEAVED:
        step = size
    if not count or None in shape[1:] or (step == 1 and len(shape) <= _MAX_RANK):
        return _sliced(tensor, axis, places.start, places.stop, step)
    sizes = Computed(tensor).sizes()
    lead, before, inner = sizes[0] if axis else 1, shape[1:axis], math.prod(shape[axis + 1 :])
    view = reshape(tensor, [lead, math.prod(before), size, inner])
    if step == 1:
        view = _sliced(view, 2, places.start, places.start + count)
    else:
        # A run of whole steps that holds them all.
        start = max(min(places.start, size - count * step), places.start - step + 1, 0)
        if (missing := start + count * step - size) > 0:
            view = tf.pad(view, [(0, 0), (0, 0), (0, missing), (0, 0)])
        view, offset = _sliced(view, 2, start, start + count * step), places.start - start
        if inner == 1:
            view = reshape(
                view, [lead, math.prod(before[:-1]), math.prod(before[-1:]) * count, step]
            )
            view = _sliced(tf.transpose(view, [0, 3, 1, 2]), 1, offset, offset + 1)
        else:
            view = reshape(view, [lead, math.prod(before) * count, step, inner])
            view = _sliced(view, 2, offset, offset + 1)
    return reshape(view, [*sizes[:axis], count, *sizes[axis + 1 :]])


def bordered(tensor: Tensor, axis: int, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """With copies of the rows at these places on each side. A negative place is from the end."""
    rows = {place: _sliced(tensor, axis, place, place + 1 or None) for place in {*before, *after}}
    parts = [*map(rows.get, before), tensor, *map(rows.get, after)]
    return tf.concat(parts, axis) if rows else tensor


def regrouped(image: Tensor, groups: Size) -> Tensor:
    """Its channels, the last axis, with the first of each group first, and so on."""
    batch, *area, channels = sizes = Computed(image).sizes()
    grouped = reshape(image, [batch, math.prod(area), groups, channels // groups])
    return reshape(tf.transpose(grouped, [0, 1, 3, 2]), sizes)


def _sliced(tensor: Tensor, axis: int, start: int, stop: int | None, step: int = 1) -> Tensor:
    if (start, stop, step) == (0, tensor.shape[axis], 1) and stop is not None:
        return tensor
    return tensor[(*[slice(None)] * axis, slice(start, stop, step))]
