"""Ops that work along some axes: sums, extremes and ranks."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.tensorflow.onnx.ops.registry import axes_of, reduced, translates
from outboard_workers.tensorflow.onnx.sizes import Tensor
from outboard_workers.tensorflow.onnx.values import Computed, Value


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """TensorFlow's own has an op that TFLite lacks."""
    top = tf.maximum(tf.reduce_max(x, axes, keepdims=True), x.dtype.min)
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
def reduction(node: Node, x: Value, given: Value | None = None) -> Value:
    axes = axes_of(node, x, given)
    if not axes and not node.attributes.get("noop_with_empty_axes"):
        axes = list(range(x.rank))
    return reduced(_FUNCTIONS[node.op], x, axes, bool(node.attributes["keepdims"]))


@translates("ArgMax", "ArgMin")
def extreme_place(node: Node, x: Value) -> Value:
    find, axis = tf.argmax if node.op == "ArgMax" else tf.argmin, x.axis(node.attributes["axis"])

    def search(tensor: Tensor, places: Sequence[int], keepdims: bool) -> Tensor:
        if node.attributes["select_last_index"]:
            found = tf.cast(x.size(axis) - 1, tf.int64) - find(tf.reverse(tensor, places), *places)
        else:
            found = find(tensor, *places)
        return tf.expand_dims(found, *places) if keepdims else found

    return reduced(search, x, [axis], bool(node.attributes["keepdims"]))


@translates("TopK")
def top_k(node: Node, x: Value, k: Value) -> list[Value]:
    order, largest = x.ending_with(node.attributes["axis"]), node.attributes["largest"]
    numbers, places = tf.math.top_k(x.held(order) if largest else -x.held(order), *k.integers())
    results = (numbers if largest else -numbers, tf.cast(places, tf.int64))
    return [Computed(each, order) for each in results]


@translates("CumSum")
def cumulative_sum(node: Node, x: Value, axis: Value) -> Value:
    exclusive, reverse = (bool(node.attributes[name]) for name in ("exclusive", "reverse"))
    return x.like(tf.cumsum(x.tensor, x.place(axis.array.item()), exclusive, reverse))
