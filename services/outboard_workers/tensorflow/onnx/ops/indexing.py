"""Ops that read or write elements by their indices."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal, TypeAlias

import tensorflow as tf

from outboard_workers.tensorflow.onnx.ops.picking import picked
from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor, counting, reshape
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Value

_Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min"]
#: For each reduction, how the updates of one place combine, and then how they meet its old value.
_REDUCTIONS = {
    "add": (tf.math.unsorted_segment_sum, tf.add),
    "mul": (tf.math.unsorted_segment_prod, tf.multiply),
    "max": (tf.math.unsorted_segment_max, tf.maximum),
    "min": (tf.math.unsorted_segment_min, tf.minimum),
}


@translates("Gather", moves=slice(1))
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    axis = x.axis(axis)
    shared = {each: x.measure(each) for each in x.order if each != axis}
    if run := _run_of(indices, x.shape[axis]):
        y = Computed(picked(x.tensor, x.place(axis), run), x.order, shared)
        return y if indices.rank else y.squeezed([axis])
    if isinstance(indices, Constant) and (indices.array >= 0).all():
        places = tf.cast(indices.plain, tf.int32)
    else:
        places = _from_the_start(indices.plain, x.size(axis))
    if indices.rank > 1:
        return Computed(tf.gather(x.plain, places, axis=axis))
    y = Computed(tf.gather(x.tensor, tf.reshape(places, [-1]), axis=x.place(axis)), x.order, shared)
    return y if indices.rank else y.squeezed([axis])


@translates("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    return _gather(x, _element_coordinates(x, indices, x.axis(axis)))


@translates("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int) -> Value:
    return _gather(x, _row_coordinates(x, indices, batch_dims))


@translates("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: _Reduction
) -> Value:
    coordinates = _element_coordinates(x, indices, x.axis(axis))
    return _scatter(x, coordinates, updates, reduction)


@translates("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: _Reduction) -> Value:
    return _scatter(x, _row_coordinates(x, indices, 0), updates, reduction)


@translates("NonZero")
def non_zero(x: Value) -> Value:
    return Computed(tf.where(tf.cast(x.plain, tf.bool)), (1, 0))


@translates("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    places = tf.reshape(tf.where(condition.plain), [-1])
    if axis is None:
        return Computed(tf.gather(tf.reshape(x.plain, [-1]), places))
    return Computed(tf.gather(x.tensor, places, axis=x.place(axis)), x.order)


@translates("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    above = counting(x.size(-1), 1, 2) - counting(x.size(-2), 0, 2)
    diagonal = k.integers()[0] if k else 0
    kept = above >= diagonal if upper else above <= diagonal
    return Computed(tf.where(kept, x.plain, tf.zeros([], x.plain.dtype)))


@translates("Unique")
def unique(x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    """TensorFlow's gives them in the order of their first places."""
    if axis is None:
        x, axis = Computed(tf.reshape(x.plain, [-1])), 0
    axis = x.axis(axis)
    rows = x.held((axis, *(each for each in range(x.rank) if each != axis)))
    rows = reshape(rows, [x.size(axis), width := math.prod(x.sizes(0, axis) + x.sizes(axis + 1))])
    distinct, inverse = tf.raw_ops.UniqueV2(x=rows, axis=[0])
    count = tf.shape(distinct)[0]
    firsts = tf.math.unsorted_segment_min(tf.range(x.size(axis)), inverse, count)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(inverse), inverse, count)
    if sorted:  # By each column in turn, from the last. TopK keeps the order of equal numbers.

        def by_column(left: Size, order: Tensor) -> list[Tensor]:
            keys = tf.gather(distinct[:, left - 1], order[::-1])
            return [left - 1, tf.gather(order[::-1], tf.math.top_k(keys, count).indices)[::-1]]

        _, order = tf.while_loop(
            lambda left, _: left > 0,
            by_column,
            [width, tf.range(count)],
            [tf.TensorShape([]), tf.TensorShape([None])],
        )
        firsts, counts = tf.gather(firsts, order), tf.gather(counts, order)
        inverse = tf.gather(tf.math.invert_permutation(order), inverse)
    numbers = [tf.cast(tf.reshape(each, [-1]), tf.int64) for each in (firsts, inverse, counts)]
    return [*map(Computed, (tf.gather(x.plain, numbers[0], axis=axis), *numbers))]


def _run_of(indices: Value, size: int | None) -> range | None:
    """The indices as a range, if they are one."""
    if not (isinstance(indices, Constant) and indices.rank < 2 and indices.array.size and size):
        return None
    places = [place + size * (place < 0) for place in indices.array.ravel().tolist()]
    step = max(places[1] - places[0], 1) if places[1:] else 1
    run = range(size)[places[0] : places[-1] + 1 : step]
    return run if list(run) == places else None


def _from_the_start(indices: Tensor, size: Size) -> Tensor:
    """ONNX counts a negative index from the end."""
    indices = tf.cast(indices, tf.int32)
    return tf.where(indices < 0, indices + size, indices)


def _element_coordinates(x: Value, indices: Value, axis: int) -> list[Tensor]:
    given = _from_the_start(indices.plain, x.size(axis))
    return [
        given if each == axis else tf.zeros_like(given) + counting(size, each, x.rank)
        for each, size in enumerate(indices.sizes())
    ]


def _row_coordinates(x: Value, indices: Value, batch_axes: int) -> list[Tensor]:
    columns = (indices.plain[..., column] for column in range(indices.size(-1)))
    given = [_from_the_start(each, x.size(axis)) for axis, each in enumerate(columns, batch_axes)]
    batch = enumerate(x.sizes(0, batch_axes))
    return [
        *(tf.zeros_like(given[0]) + counting(n, axis, indices.rank - 1) for axis, n in batch),
        *given,
    ]


def _gather(x: Value, coordinates: Sequence[Tensor]) -> Value:
    return Computed(tf.gather_nd(x.plain, tf.stack(coordinates, -1)))


def _scatter(x: Value, coordinates: Sequence[Tensor], updates: Value, reduction: str) -> Value:
    """By segments, since TFLite has no op that updates a tensor."""
    sizes, rank = x.sizes(), len(coordinates)
    count, width = math.prod(sizes[:rank]), math.prod(sizes[rank:])
    steps = zip(sizes[1:], coordinates[1:], strict=False)
    places = tf.reshape(
        reduce(lambda at, step: at * step[0] + step[1], steps, coordinates[0]), [-1]
    )
    old, new = (tf.reshape(each.plain, [-1, width]) for each in (x, updates))
    if reduction == "none":  # The last update of a place wins, as in onnxruntime.
        turns = tf.math.unsorted_segment_max(count + tf.range(tf.size(places)), places, count)
        rows = tf.gather(tf.concat([old, new], 0), tf.maximum(turns, tf.range(count)))
    else:
        by_place, combine = _REDUCTIONS[reduction]
        rows = combine(old, by_place(new, places, count))
    return Computed(reshape(rows, sizes))
