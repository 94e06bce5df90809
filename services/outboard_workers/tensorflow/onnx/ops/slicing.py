"""Ops that join, cut or pad tensors. Each leaves the axes in the order that it finds."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import Literal

import tensorflow as tf

from outboard_workers.interchange.registry import Ints
from outboard_workers.tensorflow.onnx.ops.picking import bordered, picked
from outboard_workers.tensorflow.onnx.ops.registry import (
    common_order,
    cropped,
    growth,
    padded,
    translates,
)
from outboard_workers.tensorflow.onnx.sizes import (
    LARGEST,
    Size,
    divided_up,
    is_known,
    larger,
    same,
    smaller,
    vector,
)
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Value

#: Up to this many rows on a side are copied one by one.
_MAX_BORDER = 4
#: From the distances of the new rows before and after the edges, the rows that they copy.
_BORDERS: dict[str, Callable[[range, range], tuple[list[int], list[int]]]] = {
    "edge": lambda before, after: ([0] * len(before), [-1] * len(after)),
    "reflect": lambda before, after: ([*before], [-1 - n for n in after]),
    "wrap": lambda before, after: ([-n for n in before], [n - 1 for n in after]),
}


@translates("Concat", moves=slice(None))
def concat(*parts: Value, axis: int) -> Value:
    order, axis = common_order(parts), parts[0].axis(axis)
    shared = {each: parts[0].measure(each) for each in order if each != axis}
    y = Computed(tf.concat([each.held(order) for each in parts], order.index(axis)), order, shared)
    y.never_negative = all(each.never_negative for each in parts)
    return y


@translates("Split", moves=slice(1), ignores=["num_outputs"])
def split(x: Value, lengths: Value | None = None, *, axis: int, outputs: int) -> list[Value]:
    axis, count = x.axis(axis), outputs
    if lengths:
        sizes = lengths.integers()
    else:
        length = divided_up(x.size(axis), count)
        sizes = [*[length] * (count - 1), x.size(axis) - length * (count - 1)]
    shared = {each: x.measure(each) for each in x.order if each != axis}
    if is_known(x.size(axis), *sizes) and min(sizes) > 0 and sum(sizes) == x.shape[axis]:
        runs = pairwise(accumulate(sizes, initial=0))
        parts = [picked(x.tensor, x.place(axis), range(*run)) for run in runs]
    else:
        parts = tf.split(x.tensor, vector(sizes), x.place(axis), count)
    return [Computed(part, x.order, shared) for part in parts]


@translates("Slice", moves=slice(1))
def slice_op(
    x: Value,
    starts: Value,
    ends: Value,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    firsts, cuts = starts.integers(), {}
    for axis, start, end, step in zip(
        map(x.axis, axes or range(len(firsts))),
        firsts,
        ends.integers(),
        steps or [1] * len(firsts),
        strict=True,
    ):
        if step < 0 and not (
            is_known(start) and start >= -1
        ):  # ONNX starts at the first, at least.
            start = larger(start, -x.size(axis))
        cuts[axis] = slice(
            start, None if same(end, LARGEST if step > 0 else -LARGEST) else end, step
        )
    shared = {axis: x.measure(axis) for axis in x.order if axis not in cuts}
    tensor = x.tensor
    for axis, cut in list(cuts.items()):
        size = x.shape[axis]
        if size is not None and cut.step > 0 and not any(map(tf.is_tensor, (cut.start, cut.stop))):
            tensor = picked(tensor, x.place(axis), range(size)[cuts.pop(axis)])
        elif same(cut.start, 0) and cut.stop is None and cut.step == 1:
            shared[axis] = x.measure(axis)
            del cuts[axis]
    if cuts:
        tensor = tensor[tuple(cuts.get(axis, slice(None)) for axis in x.order)]
    return Computed(tensor, x.order, shared)


@translates("Tile", moves=slice(1))
def tile(x: Value, repeats: Value) -> Value:
    counts = repeats.integers()
    return Computed(tf.tile(x.tensor, vector([counts[axis] for axis in x.order])), x.order)


@translates("Pad")
def pad(
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Value:
    numbers, named = pads.integers(), [*map(x.axis, axes or range(x.rank))]
    pairs: dict[int, tuple[Size, Size]] = {
        axis: pair
        for axis, pair in zip(named, zip(numbers, numbers[len(named) :], strict=False), strict=True)
        if not all(same(each, 0) for each in pair)
    }
    tensor = x.tensor
    in_order = [pairs.get(axis, (0, 0)) for axis in x.order]
    if mode == "constant":
        number = 0 if not fill else fill.array.item() if isinstance(fill, Constant) else fill.plain
        number = (
            tf.cast(tf.reshape(number, []), x.dtype)
            if x.dtype == tf.bool or tf.is_tensor(number)
            else number
        )
        tensor = cropped(padded(tensor, growth(in_order), number), in_order)
    elif all(is_known(n) and 0 <= n <= _MAX_BORDER for n in numbers) and _fit(x, pairs):
        for axis, (before, after) in pairs.items():
            places = _BORDERS[mode](range(before, 0, -1), range(1, after + 1))
            tensor = bordered(tensor, x.place(axis), *places)
    elif mode == "reflect":
        tensor = padded(cropped(tensor, in_order), growth(in_order), mode="REFLECT")
    else:
        for axis, (before, after) in pairs.items():
            size = x.size(axis)
            places = tf.range(-before, size + after)
            first, end = larger(-before, 0), size + smaller(after, 0)  # A negative pad crops first.
            if mode == "wrap":
                places = (places - first) % (end - first) + first
            else:
                places = tf.clip_by_value(places, first, end - 1)
            tensor = tf.gather(tensor, places, axis=x.place(axis))
    return Computed(tensor, x.order, {a: x.measure(a) for a in x.order if a not in pairs})


def _fit(x: Value, pairs: Mapping[int, tuple[int, int]]) -> bool:
    """Whether each axis is sure to be longer than its pads."""
    return all((x.shape[axis] or 0) > max(pair) for axis, pair in pairs.items())
