"""Ops that read shapes, change them, or make tensors of them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

from outboard.wire.tensors import Array
from outboard_workers.interchange.registry import Ints
from outboard_workers.interchange.translation import TranslationError
from outboard_workers.tensorflow.onnx.ops.picking import regrouped
from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.sizes import Size, is_known, reshape, same, vector
from outboard_workers.tensorflow.onnx.values import (
    Computed,
    Constant,
    Sizes,
    Value,
    channels_last,
    with_units,
)

_FIRST = slice(1)


@translates("Shape")
def shape(x: Value, *, start: int, end: int | None = None) -> Value:
    sizes = x.sizes(start, end)
    return Sizes.of(sizes, (len(sizes),))


@translates("Size")
def size(x: Value) -> Value:
    return Sizes.of([math.prod(x.sizes())], ())


@translates("Transpose", moves=_FIRST)
def transpose(x: Value, *, perm: Ints = ()) -> Value:
    axes = list(perm or reversed(range(x.rank)))
    if sorted(axes) != list(range(x.rank)):
        raise TranslationError(f"{axes} is no order for {x.rank} axes")
    y = x.permuted(axes)
    y.never_negative = x.never_negative
    return y


@translates("Squeeze", moves=_FIRST)
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    units = [axis for axis, size in enumerate(x.shape) if size == 1]
    return x.squeezed(units if axes is None else [*map(x.axis, axes)])


@translates("Unsqueeze", moves=_FIRST)
def unsqueeze(x: Value, axes: Ints) -> Value:
    return x.unsqueezed([axis % (x.rank + len(axes)) for axis in axes])


@translates("Flatten", moves=_FIRST)
def flatten(x: Value, *, axis: int) -> Value:
    before, after = x.sizes(0, axis), x.sizes(axis)
    return reshaped(x, [each[0] if len(each) == 1 else math.prod(each) for each in (before, after)])


@translates("Reshape", moves=_FIRST)
def reshape_op(x: Value, target: Value, *, allowzero: int) -> Value:
    sizes = target.integers()
    for axis, size in enumerate(sizes[: 0 if allowzero else x.rank]):
        if same(size, 0):
            sizes[axis] = x.size(axis)
        elif isinstance(target, Computed):
            sizes[axis] = tf.where(tf.equal(size, 0), x.size(axis), size)
    return reshaped(x, sizes)


@translates("Expand", moves=_FIRST)
def expand(x: Value, target: Value) -> Value:
    def broadcast(own: Size, wanted: Size) -> Size:
        if same(own, 1) or (is_known(wanted) and wanted != 1):
            return wanted
        if is_known(own) or same(wanted, 1) or same(own, wanted):
            return own
        return tf.where(tf.equal(own, 1), wanted, own)

    wanted = [1] * (x.rank - len(target.integers())) + target.integers()
    x = x.unsqueezed(range(len(wanted) - x.rank))
    sizes = list(map(broadcast, x.sizes(), wanted))
    return Computed(tf.broadcast_to(x.tensor, vector([sizes[axis] for axis in x.order])), x.order)


@translates("ConstantOfShape")
def constant_of_shape(target: Value, *, value: Array | None = None) -> Value:
    number = np.float32(0) if value is None else value.reshape(())
    return Computed(tf.fill(vector(target.integers()), tf.constant(number)))


@translates("Range")
def range_op(*numbers: Value) -> Value:
    dtype = numbers[0].dtype
    wide = tf.float32 if dtype.is_floating and dtype.size < 4 else dtype
    start, limit, delta = (tf.cast(tf.reshape(each.plain, []), wide) for each in numbers)
    # TensorFlow refuses a limit that lies behind the start, where ONNX gives no numbers.
    if isinstance(numbers[2], Constant):
        limit = (tf.maximum if numbers[2].array.item() > 0 else tf.minimum)(start, limit)
    else:
        limit = tf.where(delta > 0, tf.maximum(start, limit), tf.minimum(start, limit))
    return Computed(tf.cast(tf.range(start, limit, delta), dtype))


@translates("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    order, block = channels_last(x.rank), blocksize
    image = tf.nn.space_to_depth(x.held(order), block)
    if mode == "CRD":
        image = regrouped(image, block * block)
    return x.like(image, order)


@translates("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"]) -> Value:
    order, block = channels_last(x.rank), blocksize
    image = x.held(order)
    if mode == "CRD":
        image = regrouped(image, x.size(1) // (block * block))
    return x.like(tf.nn.depth_to_space(image, block), order)


def reshaped(x: Value, sizes: Sequence[Size]) -> Value:
    """Moves only the axes that it must: those that merge, and lie apart or out of order."""
    if isinstance(x, Constant) and is_known(*sizes):
        return Constant(x.array.reshape(sizes), x.store)
    sizes = _resolved(x.sizes(), sizes)
    runs = sorted(_runs(x.sizes(), sizes), key=lambda run: max(map(x.place, run[0]), default=0))
    old, new = ([axis for run in runs for axis in run[side]] for side in (0, 1))
    old_order = with_units(old, set(range(x.rank)) - set(old))
    order = with_units(new, set(range(len(sizes))) - set(new))
    tensor = x.tensor if isinstance(x, Computed) and x.lies_as(old_order) else x.held(old_order)
    shared = {
        axis: x.measure(source)
        for axis, size in enumerate(sizes)
        for source in range(x.rank)
        if x.shape[source] is None and size is x.size(source)
    }
    y = Computed(reshape(tensor, [sizes[axis] for axis in order]), order, shared)
    y.reshaped_from, y.never_negative = x.reshaped_from or x, x.never_negative
    return y


def _resolved(old: Sequence[Size], new: Sequence[Size]) -> list[Size]:
    """Works out the one size that follows from the others, where the dynamic sizes cancel."""
    spare = [size for size in old if not is_known(size)]
    open_axes = []
    for axis, size in enumerate(new):
        if any(size is each for each in spare):
            del spare[next(index for index, each in enumerate(spare) if size is each)]
        elif not is_known(size) or size < 0:
            open_axes.append(axis)
    have, used = (math.prod(n for n in side if is_known(n) and n >= 0) for side in (old, new))
    sizes = list(new)
    if len(open_axes) == 1 and used:
        if not spare and have % used == 0:
            sizes[open_axes[0]] = have // used
        elif len(spare) == 1 and have == used:
            sizes[open_axes[0]] = spare[0]
    return sizes


def _runs(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes that hold the same elements. Axes of size 1 are in none."""

    def count(sizes: Sequence[Size], axes: Sequence[int]) -> tuple[int, Counter[int]]:
        known = math.prod(sizes[axis] for axis in axes if is_known(sizes[axis]))
        return known, Counter(id(sizes[axis]) for axis in axes if not is_known(sizes[axis]))

    left, right = ([a for a, size in enumerate(side) if not same(size, 1)] for side in (old, new))
    runs = []
    while left or right:
        ends = ((i + 1, j + 1) for i in range(len(left)) for j in range(len(right)))
        matches = ((i, j) for i, j in ends if count(old, left[:i]) == count(new, right[:j]))
        i, j = next(matches, (len(left), len(right)))
        runs.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return runs
