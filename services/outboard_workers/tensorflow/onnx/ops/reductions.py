"""Ops that work along some axes: sums, extremes and ranks."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.registry import Ints
from outboard_workers.tensorflow.onnx.ops.registry import combined, reduced, translates
from outboard_workers.tensorflow.onnx.sizes import Tensor
from outboard_workers.tensorflow.onnx.values import Computed, Value


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """TensorFlow's own has an op that TFLite lacks."""
    top = tf.minimum(tf.maximum(tf.reduce_max(x, axes, keepdims=True), x.dtype.min), x.dtype.max)
    y = tf.math.log(tf.reduce_sum(tf.exp(x - top), axes, keepdims=True)) + top
    return y if keepdims or not axes else tf.squeeze(y, axes)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, *axes, **keep: tf.reduce_sum(tf.abs(x), *axes, **keep),
    "ReduceL2": lambda x, *axes, **keep: tf.sqrt(tf.reduce_sum(x * x, *axes, **keep)),
    "ReduceLogSum": lambda x, *axes, **keep: tf.math.log(tf.reduce_sum(x, *axes, **keep)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": tf.reduce_max,
    "ReduceMean": tf.reduce_mean,
    "ReduceMin": tf.reduce_min,
    "ReduceProd": tf.reduce_prod,
    "ReduceSum": tf.reduce_sum,
    "ReduceSumSquare": lambda x, *axes, **keep: tf.reduce_sum(x * x, *axes, **keep),
}


@translates(*_FUNCTIONS)
def reduction(
    x: Value, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0, node: Node
) -> Value:
    axes = sorted({*map(x.axis, axes or range(0 if noop_with_empty_axes else x.rank))})
    function = _FUNCTIONS[node.op]
    if x.dtype == tf.bool:
        function = tf.reduce_any if node.op == "ReduceMax" else tf.reduce_all
    elif x.dtype.is_integer and node.op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        y = reduced(function, combined(lambda t: tf.cast(t, tf.float64), x), axes, bool(keepdims))
        return combined(lambda tensor: tf.cast(tensor, x.dtype), y)
    return reduced(function, x, axes, bool(keepdims))


@translates("ArgMax", "ArgMin")
def extreme_place(
    x: Value, *, axis: int, keepdims: int, select_last_index: int, node: Node
) -> Value:
    find, axis = tf.argmax if node.op == "ArgMax" else tf.argmin, x.axis(axis)

    def search(tensor: Tensor, places: Sequence[int], keepdims: bool) -> Tensor:
        if select_last_index:
            found = tf.cast(x.size(axis) - 1, tf.int64) - find(tf.reverse(tensor, places), *places)
        else:
            found = find(tensor, *places)
        return tf.expand_dims(found, *places) if keepdims else found

    return reduced(search, x, [axis], bool(keepdims))


@translates("TopK", ignores=["sorted"])
def top_k(x: Value, k: Value, *, axis: int, largest: int) -> list[Value]:
    order = x.ending_with(axis)

    def mirrored(numbers: Tensor) -> Tensor:
        """The lowest integer has no negative."""
        return numbers if largest else -1 - numbers if x.dtype.is_integer else -numbers

    numbers, places = tf.math.top_k(mirrored(x.held(order)), *k.integers())
    results = (mirrored(numbers), tf.cast(places, tf.int64))
    return [Computed(each, order) for each in results]


@translates("CumSum", "CumProd")
def accumulate(x: Value, axis: int, *, exclusive: int, reverse: int, node: Node) -> Value:
    function = tf.math.cumprod if node.op == "CumProd" else tf.cumsum
    return x.like(function(x.tensor, x.place(axis), bool(exclusive), bool(reverse)))
